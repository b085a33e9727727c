"""Long lists of integers, written into the statement: binding thousands of values takes longer than the query."""

from collections.abc import Callable, Sequence

import sqlalchemy as sa

from jobs.db.dialect import Column, Condition, Value


class _IntegerList(sa.types.UserDefinedType[Sequence[int]]):
    cache_ok = True

    def literal_processor(self, dialect: sa.Dialect) -> Callable[[Value], str]:
        return lambda values: f"({','.join(map(int.__repr__, values))})"  # raises on anything but an integer


def in_integers(column: Column, values: Sequence[int]) -> Condition:
    return column.bool_op("IN")(sa.bindparam(None, values, _IntegerList(), literal_execute=True))
