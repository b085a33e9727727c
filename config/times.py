"""Durations, time zones and instants, as people write them."""

import re
import warnings
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import pairwise
from zoneinfo import ZoneInfo, available_timezones

import tzlocal

from config.characters import ascii_only, plain
from config.errors import nearest

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_UNITS = {
    spelling: seconds
    for seconds, spellings in {
        604800: "w wk wks week weeks",
        86400: "d day days",
        3600: "h hr hrs hour hours",
        60: "m min mins minute minutes",
        1: "s sec secs second seconds",
    }.items()
    for spelling in spellings.split()
}
# A number and its unit, such as `15m` or `1 day`.
DURATION_PART = rf"([0-9]{{1,10}}(?:\.[0-9]{{1,3}})?)[ \t]*((?i:{'|'.join(_UNITS)}))(?![A-Za-z])"


def utc_now() -> datetime:
    return datetime.now(UTC)


def to_ms(moment: datetime) -> int:
    """Milliseconds since the epoch, which is how our tables store a time."""
    return (moment - EPOCH) // timedelta(milliseconds=1)


def from_ms(ms: int) -> datetime:
    return EPOCH + timedelta(milliseconds=ms)


def parse_duration(text: str) -> timedelta:
    parts = _parts(text)
    units = [unit for _, unit in parts]
    if len(set(units)) < len(units):
        raise ValueError(f"`{text}` has the same unit twice. Write one duration, such as 90s, 1h30m or 1d.")
    seconds = sum(number * unit for number, unit in parts)
    if not 0 < seconds <= 36500 * 86400:
        raise ValueError(f"`{text}` is out of range. Use more than 0s and at most 36500d.")
    return timedelta(seconds=seconds)


def parse_spaced_durations(text: str) -> list[timedelta]:
    """`1h 30m` is one duration, because its units get smaller. `1d 2d 4d` and `6h 1d` are lists."""
    words = re.split(r"(?<=[A-Za-z])\s+", ascii_only(text).strip())
    continues = {_parts(left)[-1][1] > _parts(right)[0][1] for left, right in pairwise(words)}
    if len(continues) > 1:
        raise ValueError(f"`{text}` can be read in two ways. Put commas between the waits, such as 1h30m,6h,1d.")
    return [parse_duration(word) for word in (words if continues == {False} else [text])]


def _parts(text: str) -> list[tuple[float, int]]:
    """Split a duration into numbers, each with its unit in seconds."""
    text = ascii_only(text).strip()
    if not re.fullmatch(rf"(?:{DURATION_PART}\s*)+", text):
        raise ValueError(f"`{text}` is not a duration. Write a number and a unit, such as 90s, 15m, 2h or 1d.")
    parts = re.findall(DURATION_PART, text)
    if [unit for _, unit in parts] == ["M"]:
        raise ValueError(f"`{text}` could be minutes or months. Write `m` for minutes, or days such as 30d.")
    return [(float(number), _UNITS[unit.lower()]) for number, unit in parts]


def exact_duration(duration: timedelta) -> str:
    """Write a duration as in a setting, with nothing rounded: `1d4h30s`."""
    rest, text = duration, ""
    for unit in "dhm":
        count, rest = divmod(rest, timedelta(seconds=_SECONDS[unit]))
        text += f"{count}{unit}" if count else ""
    return f"{text}{rest.total_seconds():g}s" if rest or not text else text


def format_duration(duration: timedelta) -> str:
    """The two largest units, such as `1d 4h`."""
    rest = round(abs(duration.total_seconds()))
    parts: list[str] = []
    for unit, size in _SECONDS.items():
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return " ".join(parts[:2]).strip() or "0s"


def parse_zone(text: str) -> tzinfo:
    name = plain(text).removeprefix(":").rpartition("/zoneinfo/")[2]
    try:
        if name.startswith("/"):  # TZ=:/etc/localtime
            with open(name, "rb") as file:
                return ZoneInfo.from_file(file, key=name)
        return ZoneInfo("UTC" if name.upper() in ("UTC", "UTC0", "Z") else name)
    except (KeyError, ValueError, OSError):
        names = available_timezones()
        if same := next((zone for zone in names if zone.lower() == name.lower().replace(" ", "_")), None):
            return ZoneInfo(same)
        ascii_only(name)
        cities = {zone.rpartition("/")[2]: zone for zone in sorted(names) if not zone.startswith("Etc/")}
        match = nearest(name, names, 0.85) or cities.get(nearest(name, cities, 0.85) or "")
        remedy = f"Did you mean `{match}`?" if match else "Use a name such as UTC or Asia/Tokyo."
        raise ValueError(f"`{text}` is not a time zone. {remedy}") from None


def system_zone() -> tzinfo:
    try:
        with warnings.catch_warnings(action="ignore"):  # a system with no zone set runs on UTC
            return tzlocal.get_localzone()
    except (KeyError, ValueError, OSError):
        return parse_zone("/etc/localtime")


def parse_instant(text: str, zone: tzinfo) -> datetime:
    """An ISO 8601 time; one without an offset is read in `zone`."""
    try:
        moment = datetime.fromisoformat(plain(text))
    except ValueError:
        raise ValueError(f"`{text}` is not an ISO 8601 time. Write it like 2027-01-31T05:00 or 2027-01-31.") from None
    if not 1970 <= moment.year < 9000:
        raise ValueError(f"`{text}` is out of range. Use a year from 1970 to 8999.")
    return moment.replace(tzinfo=moment.tzinfo or zone).astimezone(UTC)


def format_instant(moment: datetime | None, zone: tzinfo) -> str | None:
    return moment.astimezone(zone).isoformat(timespec="seconds") if moment else None


def retry_delay(tries: int) -> float:
    """Seconds to wait before trying again: 1, 2, 4 ... 300."""
    return float(min(2 ** min(tries - 1, 10), 300))
