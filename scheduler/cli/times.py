"""Times as people read them: exact, with "2 hours ago" beside them."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, tzinfo

from rich.text import Text

from config.errors import UsageError
from config.times import format_instant, parse_duration, parse_instant
from config.wording import counted
from scheduler.cli.terminal import FAINT, has_screen, joined, styled

_UNITS = (("year", 365 * 86400), ("day", 86400), ("hour", 3600), ("minute", 60))


def relative(moment: datetime, now: datetime) -> str:
    seconds = abs((moment - now).total_seconds())
    if seconds < 1:
        return "now"
    unit, size = next(((unit, size) for unit, size in _UNITS if seconds >= 0.99 * size), ("second", 1))
    span = counted(round(seconds / size), unit)
    return f"in {span}" if moment > now else f"{span} ago"


def past_time(text: str, zone: tzinfo, now: datetime) -> datetime:
    """The value of `--since`."""
    with suppress(ValueError):
        return now - parse_duration(text)
    try:
        return parse_instant(text, zone)
    except ValueError as error:
        raise UsageError(f"--since: {error} A duration such as 3d works too.") from None


@dataclass(frozen=True)
class Times:
    """A pipe gets ISO 8601, as JSON does. A terminal gets a shorter form."""

    zone: tzinfo
    now: datetime

    def in_sentence(self, moment: datetime) -> str:
        local = moment.astimezone(self.zone)
        exact = f"{self._short(moment)} {local:%Z}" if has_screen() else format_instant(moment, self.zone)
        return f"{exact} ({relative(moment, self.now)})"

    def cell(self, moment: datetime | None, *, separator: str = "\n") -> Text:
        """Write a time for a table, which `footnote` should follow."""
        if moment is None or not has_screen():
            return styled(format_instant(moment, self.zone))
        return joined(separator, self._short(moment), styled(relative(moment, self.now), FAINT))

    def footnote(self) -> list[Text]:
        return [styled(f"Times are in {self.zone}.", FAINT)] if has_screen() else []

    def _short(self, moment: datetime) -> str:
        return f"{moment.astimezone(self.zone):%Y-%m-%d %H:%M}"
