"""Which processes are alive on this host. A zombie is not."""

import os
from pathlib import Path


def session_of(pid: int) -> int | None:
    """None if there is no such process."""
    try:
        state, _, _, session, *_ = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
    except (OSError, ValueError):
        return None
    return None if state == b"Z" else int(session)


def in_session(session: int) -> list[int]:
    return [pid for pid in map(int, filter(str.isdigit, os.listdir("/proc"))) if session_of(pid) == session]
