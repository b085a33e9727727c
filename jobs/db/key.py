"""Paging through a unique index, whatever its columns are."""

import json
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import repeat
from typing import TypeAlias

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from jobs.db.dialect import Column, Condition, Dialect, Query, SqlType, Value
from jobs.db.lossy_text import ExactBytes, LossyText

Key: TypeAlias = Value  # an int under a single integer column, else a tuple of column values

# These do not compare equal to the value that is read from them, or do not compare in the order of their index.
UNUSABLE_TYPES = (sa.Float, sa.JSON, sa.Time, sa.Interval, sa.ARRAY, mysql.SET, mysql.BIT)


class _IntegerList(sa.types.UserDefinedType[Sequence[int]]):
    cache_ok = True

    def literal_processor(self, dialect: sa.Dialect) -> Callable[[Value], str]:
        return lambda values: f"({','.join(map(int.__repr__, values))})"  # raises on anything but an integer


def in_integers(column: Column, values: Sequence[int], dialect: Dialect) -> Condition:
    """Test for any of the values. They are written out, because binding thousands takes longer than the query."""
    among = column.bool_op("IN")(sa.bindparam(None, values, _IntegerList(), literal_execute=True))
    if not dialect.needs_bounds_on_key_lists:
        return among
    first, last = (sa.literal(end(values, default=0), sa.BigInteger, literal_execute=True) for end in (min, max))
    return among & column.between(first, last)


@dataclass(frozen=True, eq=False)
class KeyIndex:
    name: str
    columns: tuple[Column, ...]
    types: tuple[SqlType, ...]
    is_integer: bool
    dialect: Dialect

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def longest_list(self) -> int:
        """Past this, MySQL may give up on range access for the list and scan instead."""
        return 5000 if self.is_integer else 1000 // len(self.columns)

    def of(self, row: Sequence[Value]) -> Key:
        """The key of a row that starts with the key's columns."""
        if self.is_integer:
            return row[0]
        return tuple(map(_storable, row[: len(self.columns)]))

    def fits(self, key: Key) -> bool:
        return isinstance(key, int) if self.is_integer else isinstance(key, tuple) and len(key) == len(self.columns)

    def fetch(self, conn: sa.Connection, query: Query, limit: int | None = None) -> list[Key]:
        """Run a query for the key's columns. With a limit, the first keys in the database's order."""
        query = query.order_by(*self.columns) if limit else query
        if self.is_integer:
            return sorted(self.dialect.integers(conn, query, limit))
        return [self.of(row) for row in conn.execute(query.limit(limit))]

    def among(self, keys: Sequence[Key]) -> Condition:
        if self.is_integer:
            return in_integers(self.columns[0], keys, self.dialect)
        if exact := [key for key in keys if ExactBytes in map(type, key)]:
            each_alone = (sa.and_(*map(_compare, self.columns, self.types, repeat("="), key)) for key in exact)
            others = [key for key in keys if ExactBytes not in map(type, key)]
            return sa.or_(*each_alone, self.among(others) if others else sa.false())
        if len(self.columns) == 1:
            return self.columns[0].in_([key[0] for key in keys])
        return self.dialect.rows_among(self.columns, keys)

    def between(self, after: Key | None, upto: Key) -> Condition:
        upper = self._beyond(upto, "<", inclusive=True)
        return upper if after is None else self._beyond(after, ">", inclusive=False) & upper

    def _values(self, key: Key) -> tuple[Value, ...]:
        return (key,) if self.is_integer else tuple(key)

    def _beyond(self, key: Key, side: str, *, inclusive: bool) -> Condition:
        """Spelt out as `a >= x AND (a > x OR b > y)`, because `(a, b) > (x, y)` can get a full scan."""
        rest: Condition | None = None
        for column, kind, value in reversed(list(zip(self.columns, self.types, self._values(key), strict=True))):
            strictly, or_equal = (_compare(column, kind, operator, value) for operator in (side, f"{side}="))
            rest = (or_equal if inclusive else strictly) if rest is None else or_equal & (strictly | rest)
        assert rest is not None
        return rest

    def parse(self, text: str) -> Key:
        """A key as a person types it: columns separated by commas, binary values in hex."""
        parts = text.split(",", len(self.columns) - 1)
        return self.of([_parse(part, kind) for part, kind in zip(parts, self.types, strict=True)])

    def show(self, key: Key) -> str:
        if self.is_integer:
            return str(key)
        return ",".join(value.hex() if isinstance(value, bytes) else str(value) for value in self._values(key))


def dump_keys(keys: Iterable[Key]) -> str:
    """Write keys as text for our own tables. The format is released, so it must stay as it is."""
    return json.dumps(list(keys), default=_tag, separators=(",", ":"))


def load_keys(text: str) -> list[Key]:
    return [tuple(key) if isinstance(key, list) else key for key in json.loads(text, object_hook=_untag)]


def is_binary(kind: SqlType) -> bool:
    return isinstance(
        kind, sa.LargeBinary | sa.BINARY | sa.VARBINARY | mysql.TINYBLOB | mysql.MEDIUMBLOB | mysql.LONGBLOB
    )


def _storable(value: Value) -> Value:
    """A value that equals itself, finds its row again, and can be written as JSON."""
    if isinstance(value, LossyText):
        return value.exact
    is_plain = isinstance(value, int | float | str | bytes) or (isinstance(value, Decimal) and value.is_finite())
    return value if is_plain else str(value)


def _compare(column: Column, kind: SqlType, operator: str, value: Value) -> Condition:
    if operator == "=" or not isinstance(kind, mysql.ENUM):
        return column.bool_op(operator)(value.as_sql() if isinstance(value, ExactBytes) else value)
    # MySQL sorts an ENUM by position but compares it as text. Position 0 is the empty string of an invalid value.
    labels = kind.enums if "" in kind.enums else ["", *kind.enums]
    place = labels.index(value)
    beyond = labels[place + 1 :] if operator[0] == ">" else labels[:place]
    return column.in_([*beyond, value] if "=" in operator else beyond)


def _parse(text: str, kind: SqlType) -> Value:
    if isinstance(kind, sa.Integer):
        number = int(text)
        if not -(2**63) <= number < 2 ** (64 if getattr(kind, "unsigned", False) else 63):
            raise ValueError(text)
        return number
    if isinstance(kind, sa.Uuid):
        return uuid.UUID(text)
    if is_binary(kind):
        return bytes.fromhex(text.removeprefix("0x").replace("-", ""))
    if isinstance(kind, sa.Numeric):
        return Decimal(text)
    return text


def _tag(value: bytes | Decimal | ExactBytes) -> dict[str, str]:
    if isinstance(value, ExactBytes):
        return {"text": value.data.hex(), "charset": value.charset or ""}
    return {"hex": value.hex()} if isinstance(value, bytes) else {"decimal": str(value)}


def _untag(tagged: dict[str, str]) -> bytes | Decimal | ExactBytes:
    if "text" in tagged:
        return ExactBytes(bytes.fromhex(tagged["text"]), tagged["charset"] or None)
    return bytes.fromhex(tagged["hex"]) if "hex" in tagged else Decimal(tagged["decimal"])
