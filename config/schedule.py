"""Schedules with cron's own meaning. Instants go in and come out in UTC."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import pairwise

from cronsim import CronSim, CronSimError

from config.characters import ascii_only
from config.errors import suggest
from config.times import DURATION_PART, EPOCH, exact_duration, parse_duration, parse_zone

_MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
    "@minutely": "* * * * *",
    "@every_minute": "* * * * *",
}
_FIELDS = {
    "minute": "0-59",
    "hour": "0-23",
    "day-of-month": "1-31",
    "month": "1-12 or jan-dec",
    "day-of-week": "0-7 or sun-sat",
}
_TIMES_COMPARED, _GAPS_SAMPLED = 50, 3
_TERM = r"(\*|([0-9]{1,2}|[a-z]{3})(-([0-9]{1,2}|[a-z]{3}))?)(/[0-9]{1,4})?"
_WEEKDAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NUMBERS = dict(zip(_WEEKDAYS, range(7), strict=True)) | dict(zip(_MONTHS, range(1, 13), strict=True))


class NeverFires(ValueError):
    """Valid fields that name a date such as the 30th of February."""


@dataclass(frozen=True)
class Schedule:
    """Cron fields, an interval counted from the Unix epoch, or a job to follow. With none of them, it never fires."""

    text: str
    zone: tzinfo
    fields: str | None = None
    every: timedelta | None = None
    after: str | None = None  # the job whose every success gives this one a run

    @classmethod
    def parse(cls, text: str, zone: tzinfo) -> "Schedule":
        written = ascii_only(text).split()
        words = [word.lower() for word in written]
        text = " ".join(words)
        if words[:1] == ["@after"]:
            if len(words) != 2:
                raise ValueError("`@after` takes the name of one job, as in `@after reset`.")
            return cls(f"@after {written[1]}", zone, after=written[1])
        if text == "off":
            return cls(text, zone)
        if words[:1] == ["@every"]:
            every = parse_duration(" ".join(words[1:]))
            if every.microseconds:
                raise ValueError(f"`{text}` is not a whole number of seconds. The shortest is `@every 1s`.")
            return cls(text, zone, every=every)
        if text.startswith("@") and words[0] not in _MACROS:
            raise ValueError(f"`{words[0]}` is not a schedule. {suggest(words[0], [*_MACROS, '@every', '@after'])}")
        if re.fullmatch(rf"(every )?({DURATION_PART} ?)+", text):
            every = parse_duration(text.removeprefix("every "))
            raise ValueError(f"`{text}` is not a schedule. For an interval, write `@every {exact_duration(every)}`.")
        schedule = cls(text, zone, fields=_checked_fields(_MACROS.get(text, text).split()))
        if schedule.next_after(EPOCH) is None:
            raise NeverFires(f"`{text}` never fires: that month has no such day. Correct the day or the month.")
        return schedule

    @classmethod
    def of_identity(cls, identity: str) -> "Schedule":
        """The schedule that has this `identity`. It is off if this machine does not know its zone."""
        if interval := re.fullmatch(r"(?:(\d+) days?, )?(\d+):(\d+):(\d+)", identity):
            days, hours, minutes, seconds = (int(part or 0) for part in interval.groups())
            every = timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
            return cls.parse(f"@every {exact_duration(every)}", UTC)
        *fields, zone = identity.split(maxsplit=len(_FIELDS))
        try:
            return cls.parse(" ".join(fields), parse_zone(zone)) if fields[2:] else cls.parse(identity, UTC)
        except ValueError:
            return cls.parse("off", UTC)

    @property
    def is_off(self) -> bool:
        return not (self.fields or self.every or self.after)

    @property
    def identity(self) -> str:
        """Equal for two schedules that are known to fire at the same times."""
        if self.after:
            return self.text
        return f"{self.fields} {self.zone}" if self.fields else str(self.every or "off")

    def is_respelling_of(self, identity: str, *, since: datetime, now: datetime) -> bool:
        """Whether the schedule with that identity has the same times, as under another name of the same zone."""
        if identity == self.identity:
            return True
        other = Schedule.of_identity(identity)
        if not other.fields:
            return False
        had_the_same_time = other.latest(after=since, until=now) == self.latest(after=since, until=now)
        return had_the_same_time and other.upcoming(now, _TIMES_COMPARED) == self.upcoming(now, _TIMES_COMPARED)

    @property
    def canonical(self) -> str:
        """One spelling for macros, names and units: `@weekly` and `00 00 * * SUN` are both `0 0 * * 0`."""
        if not self.fields:
            return f"@every {exact_duration(self.every)}" if self.every else "off"
        numeric = re.sub(
            r"\w+", lambda word: str(_NUMBERS[word[0]] if word[0] in _NUMBERS else int(word[0])), self.fields
        )
        return re.sub(r" 7$", " 0", numeric)

    def next_after(self, moment: datetime) -> datetime | None:
        if self.every:
            return EPOCH + ((moment - EPOCH) // self.every + 1) * self.every
        if not self.fields:
            return None
        try:
            times = (time.astimezone(UTC) for time in CronSim(self.fields, moment.astimezone(self.zone)))
        except CronSimError:  # the fields are valid one by one, so this is a 30th of February
            return None
        # Inside a repeated hour cronsim offers the first occurrence, which is already past.
        return next((time for time in times if time > moment), None)

    def upcoming(self, moment: datetime, count: int) -> list[datetime]:
        times: list[datetime] = []
        while len(times) < count and (time := self.next_after(times[-1] if times else moment)):
            times.append(time)
        return times

    def gaps(self, moment: datetime, count: int) -> list[timedelta]:
        """The next `count` intervals from one run to the following, starting at the first run after `moment`."""
        return [later - earlier for earlier, later in pairwise(self.upcoming(moment, count + 1))]

    def is_frequent(self, moment: datetime) -> bool:
        """Whether it runs hourly or more often."""
        return max(self.gaps(moment, _GAPS_SAMPLED), default=timedelta.max) <= timedelta(hours=1)

    def latest(self, *, after: datetime, until: datetime) -> datetime | None:
        """The last time in (after, until]. Found going forwards, as cronsim skips a run going backwards."""
        window, start, found = timedelta(seconds=1), until, None
        while found is None and start > after:
            start = max(after, until - window)
            window *= 8
            while (time := self.next_after(found or start)) and time <= until:
                found = time
        return found


def _checked_fields(fields: list[str]) -> str:
    if len(fields) == 6 and re.fullmatch(r"[-0-9*?/,]+|(sun|mon|tue|wed|thu|fri|sat)\S*", fields[5]):
        raise ValueError("it has six fields, but cron has five, without seconds or years. Drop one, or use @every 30s.")
    if len(fields) > 5 or (len(fields) > 1 and fields[0] in _MACROS):
        raise ValueError("it looks like a whole crontab line. Keep the five time fields and drop the command.")
    if len(fields) < 5:
        raise ValueError(f"a schedule has five fields ({', '.join(_FIELDS)}), such as `0 5 * * *`; not {len(fields)}.")
    if any("~" in field for field in fields):
        raise ValueError("cronie's `~`, for a random time, is not supported. Choose a fixed time.")
    # Sunday ends a range as 7; cronsim would take `fri-sun` as running backwards.
    weekdays = re.sub(r"\b(?!sun|0)(\w+)-(sun|0)\b", r"\1-7", fields[4])
    fields = [*fields[:4], weekdays]
    for index, (name, allowed) in enumerate(_FIELDS.items()):
        alone = " ".join(field if position == index else "*" for position, field in enumerate(fields))
        try:
            CronSim(alone, EPOCH)
            valid = re.fullmatch(f"{_TERM}(,{_TERM})*", fields[index]) is not None
        except (CronSimError, ValueError):
            valid = False
        if not valid:
            raise ValueError(
                f"`{fields[index][:40]}` is not a valid {name} field. Use {allowed}, `*`, a-b, steps or lists."
            )
    return " ".join(fields)
