"""The options of a job. Each is a comment beside the job's name, such as `-- timeout: 2h`."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

from config.characters import plain
from config.textfile import unquote
from config.times import parse_duration


@dataclass(frozen=True, kw_only=True)
class Options:
    """A field is None where the file says nothing."""

    batches: bool | None = None
    catch_up: bool | None = None
    tables: tuple[str, ...] | None = None  # case-folded, and without their schemas
    timeout: timedelta | None = None


class Option(NamedTuple):
    field: str  # of Options
    value: object


_COMMENT = re.compile(r"(?:--+|#+)\s*(?P<name>[A-Za-z][A-Za-z _-]*?)\s*[:=](?P<value>.*?)(?:\s(?:--|#).*)?")
_SWITCH = {"on": True, "true": True, "yes": True, "off": False, "false": False, "no": False}
_NAME_PART = r'(?:[\w$]+|"[^"]+"|`[^`]+`)'
# Other tools have these, so people try them here.
_NO_OPTIONS = ("timezone", "tz", "crontz", "enabled", "disabled", "database", "batchsize", "retries", "replicas")


def _switch(text: str) -> bool:
    if text.lower() not in _SWITCH:
        raise ValueError("Write `on` or `off`.")
    return _SWITCH[text.lower()]


def _tables(text: str) -> tuple[str, ...]:
    names = [re.fullmatch(rf"(?:{_NAME_PART}\.)?({_NAME_PART})", name.strip()) for name in text.rstrip(",").split(",")]
    if not all(names):
        raise ValueError("Write the names of tables, with commas between them.")
    return tuple(name[1].strip('"`').casefold() for name in names if name)


_OPTIONS: dict[str, tuple[str, Callable[[str], object]]] = {
    "batches": ("batches", _switch),
    "batch": ("batches", _switch),
    "catchup": ("catch_up", _switch),
    "tables": ("tables", _tables),
    "table": ("tables", _tables),
    "timeout": ("timeout", parse_duration),
}


def parse_option(comment: str) -> Option | None:
    """None for an ordinary comment. Raises ValueError for one that looks like an option, and is none."""
    if not (match := _COMMENT.fullmatch(plain(comment).strip())):
        return None
    name = re.sub("[ _-]", "", match["name"]).lower()
    if name in _NO_OPTIONS:
        raise ValueError(
            f"`{match['name']}` is only a comment here. The options are batches, catch-up, tables and timeout."
        )
    if name not in _OPTIONS:
        return None
    field, parse = _OPTIONS[name]
    text = match["value"].strip().removesuffix(";")
    try:
        return Option(field, parse(text if field == "tables" else unquote(text)))
    except ValueError as error:
        raise ValueError(
            f"this is only a comment, because it has no value that `{match['name']}` takes. {error}"
        ) from None
