"""When a skipped URL is released at the latest, if nothing changes and the crawler goes on failing its host's URLs."""

from bisect import bisect_left
from datetime import datetime, timedelta
from functools import cached_property

from config.schedule import Schedule
from config.times import from_ms, to_ms
from jobs.queue.policy.records import HostState
from jobs.queue.policy.rules import next_slot, slot_period

_GAPS_SAMPLED = 200
NEVER = to_ms(datetime.fromisoformat("9000-01-01T00:00Z"))


class RunTimes:
    """A schedule's coming times in milliseconds. It remembers them, because a listing asks for each URL."""

    def __init__(self, schedule: Schedule, now: int) -> None:
        self._schedule, self._now = schedule, now
        self._runs: list[int] = []  # in order
        self._earliest: list[int] = []  # for each, the earliest moment that is known to lead to it

    def first_from(self, moment: int) -> int:
        """Find the first run at or after a moment. It is NEVER if there is none."""
        moment = max(moment, self._now)
        place = bisect_left(self._runs, moment)
        if place < len(self._runs) and self._earliest[place] <= moment:
            return self._runs[place]
        found = self._schedule.next_after(from_ms(moment - 1)) if moment < NEVER else None
        if found is None:
            return NEVER
        run = to_ms(found)
        if self._runs[place : place + 1] == [run]:
            self._earliest[place] = moment
        elif self._schedule.fields:  # An interval is quick to work out, and may have millions of runs.
            self._runs.insert(place, run)
            self._earliest.insert(place, moment)
        return run

    def later(self, run: int, count: int) -> int:
        """Find a run by which `count` more have followed this one."""
        return self.first_from(run + count * self._longest_gap) if count else run

    @cached_property
    def _longest_gap(self) -> int:
        gaps = self._schedule.gaps(from_ms(self._now), _GAPS_SAMPLED)
        return max(gaps, default=timedelta()) // timedelta(milliseconds=1)


def run_of_its_slot(resets: RunTimes, crc: int, host: HostState, *, after: int, not_before: int, delay: int) -> int:
    """Find the reset that releases a URL by its first slot after `after`. A cap may `delay` it by so many resets.

    The host stays silent meanwhile, so its slots grow rarer. The slot must still be one when that reset comes.
    """
    period = slot_period(host, max(after, not_before))
    while True:
        run = resets.later(resets.first_from(max(next_slot(crc, period, after), not_before)), delay)
        assumed, period = period, slot_period(host, run)
        if period == assumed:
            return run
