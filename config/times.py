"""Durations, time zones and instants, as people write them."""

import re
import warnings
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo, available_timezones

import tzlocal

from config.errors import nearest

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"([0-9]{1,10}(?:\.[0-9]{1,3})?) ?([dhms]) ?"


def utc_now() -> datetime:
    return datetime.now(UTC)


def parse_duration(text: str) -> timedelta:
    if not re.fullmatch(f"(?:{_PART})+", text):
        raise ValueError(f"`{text}` is not a duration. Write a number and a unit, such as 90s, 15m, 2h or 1d.")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, text))
    if not 0 < seconds <= 36500 * 86400:
        raise ValueError(f"`{text}` is out of range. Use more than 0s and at most 36500d.")
    return timedelta(seconds=seconds)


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
    name = text.removeprefix(":").rpartition("/zoneinfo/")[2]
    try:
        if name.startswith("/"):  # TZ=:/etc/localtime
            with open(name, "rb") as file:
                return ZoneInfo.from_file(file, key=name)
        return ZoneInfo("UTC" if name.upper() in ("UTC", "UTC0", "Z") else name)
    except (KeyError, ValueError, OSError):
        names = available_timezones()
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
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"`{text}` is not an ISO 8601 time. Write it like 2027-01-31T05:00 or 2027-01-31.") from None
    if not 1970 <= moment.year < 9000:
        raise ValueError(f"`{text}` is out of range. Use a year from 1970 to 8999.")
    return moment.replace(tzinfo=moment.tzinfo or zone).astimezone(UTC)


def format_instant(moment: datetime | None, zone: tzinfo) -> str | None:
    return moment.astimezone(zone).isoformat(timespec="seconds") if moment else None
