"""Whether the daemon itself works, for /healthz, systemd's watchdog and the heartbeat."""

import structlog

from jobs.db.liveness import Liveness
from scheduler.daemon.timetable import Timetable

log = structlog.get_logger()

_REMEDY = (
    "It has made no progress for longer than its time-outs allow. Restart recrawl. "
    "If it happens again, look for a file or a mount that blocks whoever reads it."
)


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
