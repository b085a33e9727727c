"""What a job is, as far as the order of runs depends on it. It is stored, so that other processes know it too."""

from dataclasses import dataclass, field
from functools import lru_cache

from config.schedule import Schedule
from config.times import parse_zone
from jobs.db.footprint import Footprint


@dataclass(frozen=True, kw_only=True)
class Definition:
    """It is stored as JSON, so a new field needs only a default."""

    when: str = "off"  # the text of its schedule
    zone: str = "UTC"
    rank: int = 0  # its place in the list of jobs, which settles a tie
    catch_up: bool | None = None  # None if its file does not say
    is_command: bool = False
    is_local: bool = False
    has_timeout: bool = False
    footprint: Footprint = field(default_factory=Footprint)

    @property
    def schedule(self) -> Schedule:
        return _parsed(self.when, self.zone)

    @property
    def catches_up(self) -> bool:
        """Whether a time gets its run however late."""
        if self.catch_up is not None:
            return self.catch_up
        return self.schedule.after is not None and not self.footprint.is_cleanup


@lru_cache(maxsize=4096)
def _parsed(when: str, zone: str) -> Schedule:
    return Schedule.parse(when, parse_zone(zone))
