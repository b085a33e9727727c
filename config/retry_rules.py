"""The file of exceptions to the retry settings, which RECRAWL_RETRY_RULES names."""

import fnmatch
import hashlib
import re
import tomllib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import ada_url
import ahocorasick

from config.characters import ascii_only
from config.errors import SettingsError, suggest
from config.textfile import is_utf8, read_text, split_lines
from config.values import durations

MOST_RULES = 1000
_MOST_DOTS = 200  # in a line. tomllib's time grows with the square of a dotted key's length.
_VARIABLE = "RECRAWL_RETRY_RULES"
_HEADER = re.compile(r"""\s*\[\[\s*["']?rule["']?\s*\]\]""")
_WITH_A_PORT = re.compile(r"[^:]*:[0-9*]+|\[.*\]:.*")


@dataclass(frozen=True, kw_only=True)
class Rule:
    """A limit that it does not set is None. One that it turns off is 0, or an empty list."""

    line: int
    needle: str  # case-folded text that every URL which it matches has in its host or its error
    host: re.Pattern[str] | None = None
    error: re.Pattern[str] | None = None
    backoff: tuple[timedelta, ...] | None = None
    max_attempts: int | None = None
    max_per_host: int | None = None
    release: bool | None = None

    def matches(self, host: str, error: str) -> bool:
        return bool((not self.host or self.host.match(host)) and (not self.error or self.error.match(error)))


class Rules(tuple[Rule, ...]):
    """The rules, in the order of their file."""

    @property
    def digest(self) -> str:
        """It is equal for two files with the same rules, whatever their comments and layout."""
        parts = (value for rule in self for name, value in vars(rule).items() if name != "line")
        texts = [part.pattern if isinstance(part, re.Pattern) else part for part in parts]
        return hashlib.sha256(repr(texts).encode()).hexdigest()[:12]

    def matching(self, host: str, error: str) -> tuple[int, ...]:
        """The places of those that match. One pass over the text finds the few that are worth trying."""
        if not self:
            return ()
        found = {place for _, places in self._needles.iter(f"\0{host}\0{error}".casefold()) for place in places}
        return tuple(place for place in sorted(found) if self[place].matches(host, error))

    @cached_property
    def _needles(self) -> ahocorasick.Automaton:
        needles = ahocorasick.Automaton()
        for place, rule in enumerate(self):
            needles.add_word(rule.needle, [*needles.get(rule.needle, []), place])
        needles.make_automaton()
        return needles


def read_rules(path: Path) -> Rules:
    """Raises SettingsError, with a line for each problem."""
    try:
        lines = split_lines(read_text(path))
        tables, starts = _tables(path, lines)
    except ValueError as error:
        raise SettingsError(f"{_VARIABLE}: {error}") from None
    rules, problems = [], []
    for table, start in zip(tables, starts, strict=True):
        fields: dict[str, Any] = {}
        for key, value in table.items():
            try:
                if key not in _READERS:
                    raise ValueError(f"there is no such key. {suggest(key, _READERS)}")
                fields[key] = _READERS[key](value)
            except ValueError as error:
                problems.append((_line_of(key, lines, start), f"`{key}`: {error}"))
        if table.keys() <= _READERS.keys():
            problems += [(start, problem) for problem in _what_is_missing(set(table))]
        patterns = {key: fields.pop(key) for key in ("host", "error") if key in fields}
        needle = max("*".join(patterns.values()).casefold().split("*"), key=len) or "\0"
        fields |= {key: _compiled(text) for key, text in patterns.items()}
        rules.append(Rule(line=start, needle=needle, **fields))
    if problems:
        raise SettingsError("\n".join(f"{_VARIABLE}: {path}, line {line}: {problem}" for line, problem in problems))
    return Rules(rules)


def _tables(path: Path, lines: list[str]) -> tuple[list[dict[str, Any]], list[int]]:
    """The rules, and the line at which each starts. tomllib tells no lines, so each rule needs a header of its own."""
    if number := next((n for n, line in enumerate(lines, 1) if not is_utf8(line) and line.lstrip()[0] != "#"), None):
        raise ValueError(f"{path}, line {number}: it is not UTF-8. Save the file as UTF-8.")
    if number := next((n for n, line in enumerate(lines, 1) if line.count(".") > _MOST_DOTS), None):
        raise ValueError(f"{path}, line {number}: it has over {_MOST_DOTS} dots. Check that it is the right file.")
    try:
        document = tomllib.loads("\n".join(lines) + "\n")
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        example = 'host = "*.shop.example"'
        raise ValueError(
            f"{path} is not valid TOML: {error}. Write each line like {example}, with plain quotes."
        ) from None
    starts = [number for number, line in enumerate(lines, 1) if _HEADER.match(line)]
    tables = document.pop("rule", [])
    if document or not isinstance(tables, list) or len(tables) != len(starts):
        line = _line_of(next(iter(document), "rule"), lines, 1)
        raise ValueError(f"{path}, line {line}: this is not part of a rule. Start each rule with the line [[rule]].")
    if len(tables) > MOST_RULES:
        raise ValueError(f"{path} has over {MOST_RULES:,} rules. Join some of them with `*`.")
    return tables, starts


def _line_of(key: str, lines: list[str], start: int) -> int:
    wanted = re.compile(rf"""[\s\["']*{re.escape(key)}\b""")
    return next((number for number, line in enumerate(lines[start - 1 :], start) if wanted.match(line)), start)


def _what_is_missing(keys: set[str]) -> Iterator[str]:
    if not keys & {"host", "error"}:
        yield 'the rule does not say which URLs it is for. Add `host` or `error`. For all URLs, write host = "*".'
    if not keys - {"host", "error"}:
        yield "the rule sets nothing. Add `backoff`, `max_attempts`, `max_per_host` or `release`."


def _pattern(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or not (text := str(value).strip()):
        raise ValueError(
            "write one pattern in quotes, in which `*` stands for any text. For several, write a rule each."
        )
    return text


def _compiled(text: str) -> re.Pattern[str]:
    """Compile a pattern in which only `*` is special."""
    return re.compile(fnmatch.translate(re.sub(r"[?\[]", r"[\g<0>]", text)), re.IGNORECASE)


def _host_pattern(value: object) -> str:
    """It is compared with WHATWG host names, so it is spelt like one."""
    if not isinstance(value, str) or not (text := value.strip()):
        return _pattern(value)
    name = ada_url.idna.encode(text).decode().removesuffix(".")
    has_split_label = any("*" in label and not label.isascii() for label in text.split("."))
    if (
        not name
        or name[0] == "."
        or has_split_label
        or re.search(r"[/\\\s,;?#@|^]", name)
        or _WITH_A_PORT.fullmatch(name)
    ):
        raise ValueError(
            f"`{text}` is not a host pattern. Write one name with no scheme, port or path: *.shop.example."
        )
    name = f"[{name}]" if ":" in name and "[" not in name else name
    with suppress(ValueError):  # An address has many spellings.
        return name if "*" in name else ada_url.URL(f"http://{name}").hostname
    return name


def _backoff(value: object) -> tuple[timedelta, ...]:
    text = ascii_only(",".join(map(str, value)) if isinstance(value, list) else str(value))
    return () if text.lower() == "off" else durations(text)


def _count_or_off(value: object) -> int:
    if str(value).lower() == "off":
        return 0
    if not re.fullmatch("[1-9][0-9]{0,8}", str(value)):
        raise ValueError('write a whole number from 1 up, or "off". To release nothing, write release = false.')
    return int(str(value))


def _switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("write true or false, without quotes.")
    return value


_READERS: dict[str, Callable[[object], Any]] = {
    "host": _host_pattern,
    "error": _pattern,
    "backoff": _backoff,
    "max_attempts": _count_or_off,
    "max_per_host": _count_or_off,
    "release": _switch,
}
