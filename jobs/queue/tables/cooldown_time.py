"""Between the value in the cooldown table's time column and the instant at which the cooldown ends."""

import math
import re
from collections.abc import Collection
from datetime import UTC, datetime, timedelta, tzinfo

import sqlalchemy as sa

from config.settings import CooldownSettings
from config.times import EPOCH
from jobs.db.dialect import Column, Condition, SqlType, Value
from jobs.db.table import Table
from jobs.errors import MappingError

_PER_SECOND = {"epoch": 1, "epoch_ms": 1000, "epoch_us": 1_000_000}
_EPOCH_RANGE = (10**9, 10**12)  # seconds: from 2001, up to where the same digits are 2001 in the next unit
FOR_EVER = datetime(9000, 1, 1, tzinfo=UTC)
_CLOCK_CHANGE = timedelta(hours=3)
_YEAR_2100 = 4_102_444_800
_GO_ZONE_NAME = re.compile(r"(?<= [-+][0-9]{4}) \S+( m=\S+)?$")  # as in `2027-01-01 05:00:00 +0000 UTC m=+0.5`


class UnreadableTime(MappingError):
    """One row's time cannot be read as the settings say."""

    def __init__(self, message: str, *, suggests_other_settings: bool) -> None:
        super().__init__(message)
        self.suggests_other_settings = suggests_other_settings  # rather than a row that is simply broken


class CooldownTime:
    def __init__(self, table: Table, column: Column, settings: CooldownSettings) -> None:
        self.column = column
        self._format, self._zone = settings.cooldown_time_format, settings.cooldown_timezone
        self._duration = settings.cooldown_duration or timedelta()
        self._per_second = _PER_SECOND.get(self._format)
        kind, strict = table.type_of(column), table.dialect.enforces_types
        self._has_zone = strict and bool(getattr(kind, "timezone", False))
        self._is_text = isinstance(kind, sa.String) or (not strict and not self._per_second)
        self._sorts_in_sql = not (self._is_text or isinstance(kind, sa.types.NullType))
        self._check_type(kind, strict)

    def end_of(self, stored: Value) -> datetime:
        """Raises UnreadableTime."""
        if self._per_second:
            return self._from_number(stored, self._per_second) + self._duration
        moment = self._from_text(stored) if isinstance(stored, str) else stored
        if not isinstance(moment, datetime):
            raise self._unreadable(stored, _other_unit(stored))
        if not 1970 < moment.year < FOR_EVER.year:
            return EPOCH if moment.year <= 1970 else FOR_EVER
        if moment.tzinfo is None:  # of the two readings near a clock change, the later releases nothing early
            moment = max(moment.replace(tzinfo=self._needed_zone(), fold=fold).astimezone(UTC) for fold in (0, 1))
        return moment.astimezone(UTC) + self._duration

    def stored_for(self, end: datetime) -> Value:
        moment = end - self._duration
        if self._per_second:
            number = math.ceil(moment.timestamp() * self._per_second)
            return str(number) if self._is_text else number
        if self._is_text and self._zone is None:
            return moment.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%S.000Z")
        if self._has_zone:
            return moment
        wall = moment.astimezone(self._needed_zone()).replace(tzinfo=None)
        return wall.isoformat(" ", "seconds") if self._is_text else wall

    def may_end_after(self, moment: datetime) -> Condition:
        """These two only spare us reading rows. `end_of` decides, since text and wall times do not sort as instants."""
        return self.column > self.stored_for(moment - _CLOCK_CHANGE) if self._sorts_in_sql else sa.true()

    def may_end_by(self, moment: datetime) -> Condition:
        return self.column <= self.stored_for(moment + _CLOCK_CHANGE) if self._sorts_in_sql else sa.true()

    def may_be_unreadable(self) -> Condition:
        """Such rows could hide from the two conditions above."""
        if not self._sorts_in_sql:
            return sa.true()
        if self._per_second:
            low, high = (seconds * self._per_second for seconds in _EPOCH_RANGE)
            return (self.column > 0) & ((self.column < low) | (self.column >= high))
        return (sa.extract("day", self.column) == 0) | (sa.extract("month", self.column) == 0)  # MySQL allows them

    def is_among(self, stored: Collection[Value]) -> Condition:
        """For values that were read from the column. MySQL returns a date such as 0000-00-00 as text, and refuses to
        compare the column with it."""
        odd = {value for value in stored if isinstance(value, str) and self._sorts_in_sql}
        is_usual = self.column.in_(set(stored) - odd)
        return is_usual | sa.cast(self.column, sa.String).in_(odd) if odd else is_usual

    def _check_type(self, kind: SqlType, strict: bool) -> None:
        name = type(kind).__name__
        if not strict or isinstance(kind, sa.String):
            return  # any value can be there, and each is checked as it is read
        if not self._per_second:
            if not isinstance(kind, sa.DateTime):
                raise self._contradiction(
                    f"is {name}", "Use epoch, epoch_ms or epoch_us for numbers, or another column."
                )
            if not self._has_zone:
                self._needed_zone()
        elif isinstance(kind, sa.DateTime | sa.Date):
            raise self._contradiction(f"is {name}", "Use datetime.")
        elif name in ("FLOAT", "REAL") or not isinstance(kind, sa.Integer | sa.Numeric | sa.Float):
            raise self._contradiction(f"is {name}", "Such a column cannot hold an exact time; map another.")
        elif isinstance(kind, sa.Integer) and name != "BIGINT" and self._per_second > 1:
            raise self._contradiction(f"is {name}", "That is too small for anything but epoch.")

    def _from_number(self, stored: Value, per_second: int) -> datetime:
        try:
            seconds = float(stored or 0) / per_second
        except (TypeError, ValueError):
            is_date = isinstance(self._from_text(str(stored)), datetime)
            raise self._unreadable(stored, "datetime" if is_date else None) from None
        if seconds <= 0:
            return EPOCH  # a common way to say "no cooldown"
        if seconds >= _EPOCH_RANGE[1] and not _other_unit(stored):
            return FOR_EVER  # such as JavaScript's largest safe integer
        if not _EPOCH_RANGE[0] <= seconds < _EPOCH_RANGE[1]:
            raise self._unreadable(stored, _other_unit(stored))
        return EPOCH + timedelta(seconds=min(seconds, FOR_EVER.timestamp()))

    def _from_text(self, stored: str) -> datetime | str:
        if not stored or stored.startswith("0000-00-00") or stored == "-infinity" or stored.endswith(" BC"):
            return EPOCH
        if stored == "infinity" or re.match("[0-9]{5,6}-[0-9]{2}-", stored):  # as PostgreSQL writes them
            return FOR_EVER
        try:  # Sequelize puts a space before the offset. A run of digits would pass as a compact ISO date.
            text = re.sub(" (UTC|GMT)$", "Z", _GO_ZONE_NAME.sub("", stored.strip()))
            return datetime.fromisoformat(re.sub(" (?=[-+Z])", "", text)) if text[4:5] == "-" else stored
        except ValueError:
            return stored

    def _needed_zone(self) -> tzinfo:
        if self._zone is None:
            raise UnreadableTime(
                f"RECRAWL_COOLDOWN_TIMEZONE: the times in `{self.column.name}` carry no zone. "
                "Set it to the zone that the crawler writes them in, such as UTC or Asia/Tokyo.",
                suggests_other_settings=True,
            )
        return self._zone

    def _contradiction(self, fact: str, remedy: str) -> MappingError:
        return MappingError(
            f"RECRAWL_COOLDOWN_TIME_FORMAT: it is {self._format}, but column `{self.column.name}` {fact}. {remedy}"
        )

    def _unreadable(self, stored: Value, other_format: str | None) -> UnreadableTime:
        if other_format:
            remedy = f"That looks like {other_format}. Use {other_format}, or correct the row."
        else:
            remedy = "That is no time in a known format: correct the row, or RECRAWL_COOLDOWN_TIME_COLUMN."
        error = self._contradiction(f"holds `{str(stored)[:80]}`", remedy)
        return UnreadableTime(str(error), suggests_other_settings=other_format is not None)


def _other_unit(stored: Value) -> str | None:
    """The format in which a number would be a time in this century."""
    if str(stored).replace(".", "", 1).isdecimal():
        for name, per_second in _PER_SECOND.items():
            if _EPOCH_RANGE[0] <= float(str(stored)) / per_second < _YEAR_2100:
                return name
    return None
