"""Status values, bound by the column's type. Against an ENUM, `= 1` means a position; against text, `= 0` is 'done'."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TypeAlias

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from config.errors import nearest, suggest
from config.settings import UrlTableSettings, variable
from jobs.db.dialect import Column, Condition
from jobs.db.key import is_binary
from jobs.db.table import Table
from jobs.errors import MappingError
from jobs.sweep.change import users_condition

Status: TypeAlias = int | str | None  # None is SQL NULL, and a boolean is an int

_BITS = {"TINYINT": 8, "SMALLINT": 16, "MEDIUMINT": 24, "INTEGER": 32}
_BOOLEANS = {"0": False, "false": False, "1": True, "true": True}
_INTEGER = re.compile(r"[-+]?[0-9]{1,20}")
_LITERAL_DEFAULT = re.compile(r"\(*(?:'((?:[^']|'')*)'|([-+]?[0-9]+|true|false))\)*(?:::.*)?", re.IGNORECASE)
_SAMPLE_ROWS = 50_000


class Statuses:
    def __init__(self, table: Table, column: Column, settings: UrlTableSettings) -> None:
        self._table, self.column, self._visited_texts = table, column, settings.urls_status_visited
        self._has_filter = bool(settings.urls_where)
        self._settings_given = settings.model_fields_set
        self.pending = _bind(table, column, settings.urls_status_pending, "urls_status_pending")
        self.skipped = tuple(_bind(table, column, text, "urls_status_skipped") for text in settings.urls_status_skipped)
        if _folded(self.pending) in map(_folded, self.skipped):
            raise MappingError("RECRAWL_URLS_STATUS_SKIPPED: it includes the pending value. Give each its own value.")
        self._labels = dict.fromkeys(self.skipped, "urls_status_skipped") | {self.pending: "urls_status_pending"}
        # The plain reset does not need the finished value, so a default that does not fit the column is no error.
        self._visited: tuple[Status, ...] = ()
        try:
            self._visited = self._bind_visited()
        except MappingError:
            if "urls_status_visited" in self._settings_given:
                raise
        self.is_pending, self.is_skipped = self._among([self.pending]), self._among(self.skipped)
        self.is_visited, self.knows_visited = self._among(self._visited), bool(self._visited)
        # Then only RECRAWL_URLS_WHERE tells a skipped row from a finished one.
        self.visited_is_skipped_too = not set(self._visited).isdisjoint(self.skipped)
        if self.visited_is_skipped_too:
            self.is_visited &= sa.case((self.is_skipped & users_condition(settings.urls_where), 0), else_=1) == 1

    def require_visited(self) -> tuple[Status, ...]:
        """The finished statuses, which from now on are also checked for a misspelling."""
        visited = self._bind_visited()
        self._labels = dict.fromkeys(visited, "urls_status_visited") | self._labels
        return visited

    def refuse_unfit_defaults(self) -> None:
        """The default statuses are numbers. A column that holds only words needs the crawler's own."""
        for text, setting, remedy in self._suspects():
            if setting not in self._settings_given:
                raise MappingError(
                    f"{variable(setting)}: it is not set, and no row has `{text}` in `{self.column.name}`. {remedy}"
                )

    def warnings(self) -> Iterator[str]:
        """A label that no row has may be a slip, or may just have run out. Only a person can tell."""
        for text, setting, remedy in self._suspects():
            yield f"{variable(setting)}: no row has `{text}` in `{self.column.name}`. {remedy}"
        yield from self._warnings_from_the_default()

    def _suspects(self) -> Iterator[tuple[str, str, str]]:
        """Find the labels that look wrong beside those in a text column, each with its setting and a suggestion."""
        if isinstance(self._table.type_of(self.column), sa.Enum | sa.Integer | sa.Numeric | sa.Boolean | mysql.BIT):
            return
        held = [label for label in self._sample if isinstance(label, str)]
        for value, setting in self._labels.items():
            text = str(value)
            if value is None or text in held:
                continue
            if _INTEGER.fullmatch(text):
                suspect = bool(held) and not any(map(_INTEGER.fullmatch, held))
            else:  # `retry_2` beside `retry_1` is a sibling, not a slip
                others = [label for label in held if label not in self._labels and abs(len(label) - len(text)) <= 1]
                near = nearest(text, others, cutoff=0.8)
                suspect = near is not None and re.sub("[0-9]", "", near) != re.sub("[0-9]", "", text)
            if suspect and not self._any_row_has(value):
                yield text, setting, suggest(text, held)

    def _warnings_from_the_default(self) -> Iterator[str]:
        """New rows are pending, so the column's default is most likely the value that the crawler looks for."""
        match = _LITERAL_DEFAULT.fullmatch(self._table.info[self.column.name]["default"] or "")
        if not match:
            return
        text = match[2] or match[1].replace("''", "'")
        try:
            default = _bind(self._table, self.column, text, "urls_status_pending")
        except MappingError:
            return
        is_mapped = _folded(default) in map(_folded, (self.pending, *self.skipped, *self._visited))
        # Rows with our pending value prove nothing, because an earlier run may have written them.
        if not is_mapped:
            shown = "NULL" if self.pending is None else self.pending
            yield (
                f"RECRAWL_URLS_STATUS_PENDING: it is `{shown}`, but new rows of `{self._table.name}` get `{text}`. "
                f"Unless the crawler also fetches `{shown}` rows, set it to `{text}`."
            )

    @cached_property
    def _sample(self) -> Sequence[object]:
        sample = sa.select(self.column).limit(_SAMPLE_ROWS).subquery()
        with self._table.database.connect() as conn:
            return conn.scalars(sa.select(sample).distinct().limit(100)).all()

    def _any_row_has(self, value: Status) -> bool:
        with self._table.database.long_read() as conn:
            return self._table.exists(conn, self._among([value]))

    def _bind_visited(self) -> tuple[Status, ...]:
        visited = tuple(_bind(self._table, self.column, text, "urls_status_visited") for text in self._visited_texts)
        taken = (self.pending, *(() if self._has_filter else self.skipped))
        if set(map(_folded, visited)) & set(map(_folded, taken)):
            raise MappingError("RECRAWL_URLS_STATUS_VISITED: it equals another status. Set it to the finished value.")
        return visited

    def _among(self, values: Sequence[Status]) -> Condition:
        """`IN` never matches NULL, so that gets a test of its own."""
        tests = [self.column.is_(None)] if None in values else []
        if others := [value for value in values if value is not None]:
            tests.append(self.column.in_(others))
        return sa.or_(sa.false(), *tests)


def _folded(value: Status) -> Status:
    return value.casefold() if isinstance(value, str) else value


def _bind(table: Table, column: Column, text: str | None, setting: str) -> Status:
    if text is None:
        if not table.info[column.name]["nullable"]:
            raise MappingError(f"{variable(setting)}: column `{column.name}` is NOT NULL. Use the crawler's value.")
        return None
    kind, strict = table.type_of(column), table.dialect.enforces_types
    number = int(text) if _INTEGER.fullmatch(text) else None
    if isinstance(kind, sa.Enum):
        if text in kind.enums:
            return text
        remedy = suggest(text, kind.enums)
    elif isinstance(kind, sa.String):
        if not strict or len(text) <= (kind.length or len(text)):
            return text
        remedy = f"Use at most {kind.length} characters."
    elif (isinstance(kind, sa.Boolean) and strict) or (isinstance(kind, mysql.BIT) and (kind.length or 1) == 1):
        if text.lower() in _BOOLEANS:
            return _BOOLEANS[text.lower()]
        remedy = "Use true or false."
    elif isinstance(kind, sa.Integer | sa.Numeric | sa.Float | sa.Boolean):
        if text.lower() in ("true", "false"):  # MySQL and SQLite store a boolean as 1 or 0
            return int(_BOOLEANS[text.lower()])
        bits = _BITS.get(type(kind).__name__, 64) if strict else 64
        low = 0 if getattr(kind, "unsigned", False) else -(2 ** (bits - 1))
        if number is not None and low <= number < low + 2**bits:
            return number
        remedy = f"Use the crawler's value, a whole number from {low} to {low + 2**bits - 1}."
    elif not strict:
        return text if number is None else number
    elif is_binary(kind) or isinstance(kind, sa.types.NullType) or hasattr(kind, "data_type"):
        return text  # binary text, a domain or an extension's type: the server reads the label
    else:
        remedy = "Set RECRAWL_URLS_STATUS_COLUMN to a column of integers, text or enum labels."
    raise MappingError(
        f"{variable(setting)}: column `{column.name}` ({type(kind).__name__}) cannot hold `{text}`. {remedy}"
    )
