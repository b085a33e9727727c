"""The types of settings: each reads a variable's text, or says how to write it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, timedelta, tzinfo
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, TypeVar
from urllib.parse import urlsplit

from pydantic import BeforeValidator, PlainValidator, SecretStr, ValidationInfo

from config.characters import ascii_only, plain
from config.database.url import DatabaseUrl
from config.schedule import Schedule
from config.textfile import unquote
from config.times import parse_duration, parse_spaced_durations, parse_zone

T = TypeVar("T")


@dataclass(frozen=True)
class NoneMeans:
    """Marks a type in which None is a value of its own, written with this word."""

    word: str


class Address(NamedTuple):
    host: str
    port: int


def parse_address(text: str) -> Address:
    match = re.fullmatch(r"(?:(\[[0-9a-fA-F:.]+\]|[\w.-]*):)?([0-9]{1,5})", text, re.ASCII)
    if not match or int(match[2]) > 65535:
        raise ValueError(f"`{text}` is not an address. Write HOST:PORT, such as 127.0.0.1:9753, or `off`.")
    host = "127.0.0.1" if match[1] is None else match[1].strip("[]") or "0.0.0.0"
    return Address(host, int(match[2]))


def _list(text: str) -> tuple[str, ...]:
    items = tuple(item.strip() for item in text.split(","))
    if not all(map(unquote, items)):
        raise ValueError(f"`{text}` has an empty item. Separate the values with single commas.")
    return items


def _status(text: str) -> str | None:
    """The bare word NULL is SQL's NULL. In quotes it is the four letters."""
    if re.fullmatch("-?[0-9]+", plain(text)):
        return plain(text)
    return None if text == "NULL" else unquote(text)


def _statuses(text: str) -> tuple[str | None, ...]:
    """A label may hold a space, but between numbers a space can only separate them."""
    if re.fullmatch(r"-?[0-9]+(?:(?:\s*[,;]\s*|\s+)-?[0-9]+)*", plain(text)):
        return tuple(re.findall("-?[0-9]+", plain(text)))
    return tuple(map(_status, _list(text)))


class Ordered(tuple[str | None, ...]):
    """Statuses whose order matters."""


def durations(text: str) -> tuple[timedelta, ...]:
    items = _list(text.replace(";", ","))
    return tuple(duration for item in items for duration in parse_spaced_durations(unquote(item)))


def _probe_waits(text: str) -> tuple[timedelta, ...] | Literal["auto"]:
    return "auto" if text.lower() == "auto" else durations(text)


def _secret_file(text: str) -> Path:
    if "://" in text:  # messages name the path, so they would show the secret
        raise ValueError("it holds a URL, not the path of a file. Use the variable without _FILE.")
    return Path(text)


def _connections(text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text) or int(text) < 2:
        raise ValueError(f"`{text}` is not a number of connections. Use a whole number from 2 up.")
    return int(text)


def checked_http_url(text: str) -> str:
    """The URL is a secret, so the message does not quote it."""
    try:
        parts = urlsplit(text)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or " " in text or not text.isprintable():
        raise ValueError("it is not one http:// or https:// URL. Copy the whole URL from the monitoring service.")
    return text


def _count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text) or int(text) == 0:
        raise ValueError(f"`{text}` is not a count. Use a whole number from 1 up, or leave it unset.")
    return int(text)


def _share(text: str) -> float:
    match = re.fullmatch(r"([0-9]*\.?[0-9]+) ?(%?)", text)
    if not match or (share := float(match[1]) / (100 if match[2] else 1)) > 0.99:
        raise ValueError(f"`{text}` is not a share. Use 0 to 0.99, or 0% to 99%.")
    return share


def _timeout(text: str) -> timedelta:
    duration = parse_duration(text)
    if not timedelta(seconds=1) <= duration <= timedelta(days=1):
        raise ValueError(f"`{text}` is out of range. Use 1s to 1d.")
    return duration


def _stays_in_parentheses(text: str) -> bool:
    """The text is put in parentheses inside our own statements, and must not be able to leave them."""
    code = re.sub(r"""'[^']*'|"[^"]*"|`[^`]*`|--[^\n]*|/\*.*?\*/""", " ", text, flags=re.DOTALL)
    while (reduced := re.sub(r"\([^();]*\)", " ", code)) != code:
        code = reduced
    return not re.search("[();]", code)


def _condition(text: str) -> str:
    if not _stays_in_parentheses(text) or re.match(r"(?i)where\b", text):
        raise ValueError("write one condition, such as `deleted_at IS NULL`: no WHERE, no `;`, balanced parentheses.")
    return text


def _expression(text: str) -> str:
    if not _stays_in_parentheses(text):
        raise ValueError("write one expression, such as `data->>'url'`: no `;`, and balanced parentheses.")
    return text


def _schedule(text: str, info: ValidationInfo) -> Schedule:
    schedule = Schedule.parse(text, info.data.get("timezone", UTC))
    if schedule.after:
        raise ValueError("`@after` is for SQL jobs and crontab lines. Give this job times of its own.")
    return schedule


def _or_off(parse: Callable[[str], T]) -> PlainValidator:
    def validate(text: str) -> T | None:
        text = ascii_only(text)
        return None if text.lower() == "off" else parse(text)

    return PlainValidator(validate)


def _from_ascii(parse: Callable[[str], T]) -> PlainValidator:
    return PlainValidator(lambda text: parse(ascii_only(text)))


Lower = BeforeValidator(lambda text: ascii_only(text).lower())
Switch = Annotated[bool, Lower]
Count = Annotated[int, _from_ascii(_count)]
Connections = Annotated[int, _from_ascii(_connections)]
Duration = Annotated[timedelta, _from_ascii(parse_duration)]
Timeout = Annotated[timedelta, _from_ascii(_timeout)]
Share = Annotated[float, _from_ascii(_share)]
Status = Annotated[str | None, PlainValidator(_status), NoneMeans("NULL")]
Statuses = Annotated[tuple[str | None, ...], PlainValidator(_statuses)]
OrderedStatuses = Annotated[tuple[str | None, ...], PlainValidator(lambda text: Ordered(_statuses(text)))]
When = Annotated[Schedule, PlainValidator(_schedule)]
Zone = Annotated[tzinfo, PlainValidator(parse_zone)]
Url = Annotated[DatabaseUrl, PlainValidator(DatabaseUrl.parse)]
HeartbeatUrl = Annotated[SecretStr, PlainValidator(lambda text: SecretStr(checked_http_url(text)))]
SecretFile = Annotated[Path, PlainValidator(_secret_file)]
Condition = Annotated[str, PlainValidator(_condition)]
Expression = Annotated[str, PlainValidator(_expression)]
CountOrOff = Annotated[int | None, _or_off(_count), NoneMeans("off")]
DurationOrOff = Annotated[timedelta | None, _or_off(parse_duration), NoneMeans("off")]
DurationsOrOff = Annotated[tuple[timedelta, ...] | None, _or_off(durations), NoneMeans("off")]
ProbeWaits = Annotated[tuple[timedelta, ...] | Literal["auto"] | None, _or_off(_probe_waits), NoneMeans("off")]
AddressOrOff = Annotated[Address | None, _or_off(parse_address), NoneMeans("off")]
