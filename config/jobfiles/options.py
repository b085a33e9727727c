"""The options of a job. Each is a comment beside the job's name, such as `-- timeout: 2h`."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Literal, NamedTuple

from config.characters import plain
from config.errors import nearest
from config.textfile import unquote
from config.times import exact_duration, parse_duration, retry_delay


@dataclass(frozen=True, kw_only=True)
class Options:
    """A field is None where the file says nothing."""

    batches: bool | None = None
    catch_up: bool | None = None
    deletes_held: bool | None = None
    tables: tuple[str, ...] | None = None  # case-folded, and without their schemas
    timeout: timedelta | None = None
    retries: int | None = None
    retry_wait: tuple[timedelta, ...] | None = None  # of which the last repeats
    transaction: bool | None = None
    replicas: Literal["one", "each"] | None = None

    def as_written(self) -> dict[str, str]:
        """The options that are set, as a file would have them."""
        values = {name.replace("_", "-"): value for name, value in vars(self).items() if value is not None}
        return {name: _text(value) for name, value in values.items()}

    def has_a_try_left(self, tries: int) -> bool:
        return tries <= (self.retries or 0)

    def wait_after(self, tries: int) -> float:
        """The seconds from a try that has failed to the next."""
        waits = self.retry_wait
        return waits[min(tries, len(waits)) - 1].total_seconds() if waits else retry_delay(tries)

    def with_option(self, option: "Option") -> "Options":
        if getattr(self, option.field) not in (None, option.value):
            raise ValueError("this job has this option already, with another value. Keep one.")
        return replace(self, **{option.field: option.value})  # type: ignore[arg-type]


FOR_SQL = ("batches", "catch_up", "deletes_held", "retries", "retry_wait", "tables", "timeout", "transaction")
FOR_COMMANDS = ("catch_up", "replicas", "retries", "retry_wait", "timeout")


class Option(NamedTuple):
    field: str  # of Options
    value: object


_COMMENT = re.compile(r"(?:--+|#+)\s*(?P<name>[A-Za-z][A-Za-z _-]*?)\s*[:=](?P<value>.*?)(?:\s(?:--|#).*)?")
_SWITCH = {"on": True, "true": True, "yes": True, "off": False, "false": False, "no": False}
_NAME_PART = r'(?:[\w$]+|"[^"]+"|`[^`]+`)'
# Other tools have these, so people try them here.
_NO_OPTIONS = ("timezone", "tz", "crontz", "enabled", "disabled", "database", "batchsize", "after", "dependson")


def _switch(text: str) -> bool:
    if text.lower() not in _SWITCH:
        raise ValueError("Write `on` or `off`.")
    return _SWITCH[text.lower()]


def _tables(text: str) -> tuple[str, ...]:
    names = [re.fullmatch(rf"(?:{_NAME_PART}\.)?({_NAME_PART})", name.strip()) for name in text.rstrip(",").split(",")]
    if not all(names):
        raise ValueError("Write the names of tables, with commas between them.")
    return tuple(name[1].strip('"`').casefold() for name in names if name)


def _retries(text: str) -> int:
    if not re.fullmatch("[0-9]{1,4}", text):
        raise ValueError("Write a whole number, such as 3.")
    return int(text)


def _waits(text: str) -> tuple[timedelta, ...]:
    return tuple(parse_duration(wait.strip()) for wait in text.rstrip(",").split(","))


def _replicas(text: str) -> str:
    if text.lower() not in ("one", "1", "each", "all"):
        raise ValueError("Write `one` or `each`.")
    return "one" if text.lower() in ("one", "1") else "each"


def _text(value: object) -> str:
    match value:
        case bool():
            return "on" if value else "off"
        case timedelta():
            return exact_duration(value)
        case tuple():
            return ", ".join(map(_text, value))
    return str(value)


_PARSERS: dict[str, Callable[[str], object]] = {
    "batches": _switch,
    "catch_up": _switch,
    "deletes_held": _switch,
    "replicas": _replicas,
    "retries": _retries,
    "retry_wait": _waits,
    "tables": _tables,
    "timeout": parse_duration,
    "transaction": _switch,
}
_SINGULARS = {
    "batch": "batches",
    "deleteheld": "deletes_held",
    "replica": "replicas",
    "retry": "retries",
    "table": "tables",
}
_FIELDS = {field.replace("_", ""): field for field in _PARSERS} | _SINGULARS


def parse_option(comment: str, fields: Sequence[str]) -> Option | None:
    """None for an ordinary comment. Raises ValueError for one that looks like an option, and is none."""
    if not (match := _COMMENT.fullmatch(plain(comment).strip())):
        return None
    name, text = re.sub("[ _-]", "", match["name"]).lower(), match["value"].strip().removesuffix(";")
    if (field := _FIELDS.get(name, "")) not in fields:
        is_a_slip = " " not in text and (name.startswith("retr") or nearest(name, _FIELDS, cutoff=0.85))
        if not (field or is_a_slip or name in _NO_OPTIONS):
            return None
        *first, last = (field.replace("_", "-") for field in fields)
        raise ValueError(f"`{match['name']}` is only a comment here. The options are {', '.join(first)} and {last}.")
    try:
        return Option(field, _PARSERS[field](text if field == "tables" else unquote(text)))
    except ValueError as error:
        raise ValueError(
            f"this is only a comment, because it has no value that `{match['name']}` takes. {error}"
        ) from None
