"""Whether the daemon itself works, for /healthz, systemd's watchdog and the heartbeat."""

import os
import socket
from contextlib import suppress

import structlog

from jobs.db.liveness import Liveness
from scheduler.daemon.timetable import Timetable

log = structlog.get_logger()

_REMEDY = (
    "It has made no progress for longer than its time-outs allow. Restart recrawl. "
    "If it happens again, look for a file or a mount that blocks whoever reads it."
)


def notify_systemd(message: str) -> None:
    """sd_notify(3), which is one datagram."""
    if path := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.sendto(message.encode(), socket.MSG_DONTWAIT, "\0" + path[1:] if path.startswith("@") else path)


def tick_seconds() -> float:
    """A second, or less if the watchdog is that strict."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    return min(1, max(0.05, int(microseconds) / 3e6)) if microseconds.isdecimal() else 1


class SelfCheck:
    def __init__(self, timetable: Timetable, liveness: Liveness) -> None:
        self._timetable, self._liveness = timetable, liveness
        self._logged: set[str] = set()

    def is_alive(self) -> bool:
        return not self._stuck()

    def log_changes(self) -> None:
        stuck = self._stuck()
        for name in sorted(stuck - self._logged):
            log.error("task stuck", task=name, error=_REMEDY)
        for name in sorted(self._logged - stuck):
            log.info("task working again", task=name)
        self._logged = stuck

    def _stuck(self) -> set[str]:
        return {*self._liveness.stuck(), *([] if self._timetable.is_alive else ["the scheduler"])}
