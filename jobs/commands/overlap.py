"""Keeps a crontab line from running twice at once on this host.

Each copy holds a listening socket in Linux's abstract namespace. Unlike a lock file, nobody can delete that.
"""

import hashlib
import os
import re
import socket
import struct
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from jobs.commands.processes import session_of
from jobs.errors import Busy

_PEER = struct.Struct("3i")  # the process, user and group that SO_PEERCRED gives


@contextmanager
def running_here(crontab: Path | None, job: str, *, is_manual: bool) -> Iterator[int | None]:
    """Raises Busy if a run by hand and a daemon's would overlap, or if a process that was killed has left a copy.

    It gives a descriptor for the command to inherit, which outlasts us for as long as the command does.
    """
    with ExitStack() as stack:
        inherited = None
        with suppress(OSError):  # A lack of descriptors must not stop the clean-up script.
            line = f"{os.readlink('/proc/self/ns/pid')} {os.path.realpath(crontab or '')} {job}"
            prefix = f"recrawl-{hashlib.sha256(os.fsencode(line)).hexdigest()[:32]}"
            name = f"{prefix}-{uuid.uuid4().hex}-{'manual' if is_manual else 'daemon'}"
            ours = stack.enter_context(socket.socket(socket.AF_UNIX))
            ours.bind(f"\0{name}")
            ours.listen()
            stack.callback(ours.shutdown, socket.SHUT_RDWR)  # also for what the command has left in the background
            inherited = ours.fileno()
            listed = Path("/proc/net/unix").read_text(errors="replace")
            if any(_is_in_the_way(other, is_manual) for other in {*re.findall(rf"@({prefix}\S+)", listed)} - {name}):
                raise Busy(f"Job {job} is already running on this host. Try again when it has finished.")
        yield inherited


def _is_in_the_way(name: str, is_manual: bool) -> bool:
    """Two daemons may each run the line, as two hosts would."""
    with socket.socket(socket.AF_UNIX) as other:
        other.setblocking(False)
        try:
            other.connect(f"\0{name}")
        except ConnectionRefusedError:
            return False
        except BlockingIOError:  # So many have asked that its backlog is full.
            return True
        starter, user, _ = _PEER.unpack(other.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size))
    return user in (os.getuid(), 0) and (is_manual or name.endswith("manual") or session_of(starter) is None)
