"""Text that cannot be sent back as it was read. A key that holds such text is found again by its bytes.

SQLite and PostgreSQL's SQL_ASCII store bytes that are not UTF-8. In MySQL's cp932, two different values can be one
Unicode character.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from jobs.db.dialect import Column, Value

SQL_ASCII = "SQL_ASCII"
_MARK = "\x00bytes:"


@dataclass(frozen=True)
class ExactBytes:
    data: bytes
    charset: str | None  # the server's name for it; None on SQLite

    def __str__(self) -> str:
        return self.data.decode(errors="backslashreplace")

    def as_sql(self) -> Column:
        literal = f"X'{self.data.hex()}'"
        if self.charset == SQL_ASCII:
            return sa.literal_column("E'" + "".join(f"\\x{byte:02x}" for byte in self.data) + "'")
        if self.charset is None:
            return sa.literal_column(f"CAST({literal} AS TEXT)")
        return sa.literal_column(f"_{re.sub('[^a-z0-9]', '', self.charset)} {literal}")


class LossyText(str):
    """To all but a key, it is the readable text."""

    exact: ExactBytes

    def __new__(cls, text: str, exact: ExactBytes) -> "LossyText":
        self = super().__new__(cls, text)
        self.exact = exact
        return self


def decode_text(data: bytes, charset: str | None = None) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return LossyText(data.decode(errors="replace"), ExactBytes(data, charset))


class _Converted(sa.FunctionElement[str]):
    inherit_cache = True


@compiles(_Converted)
def _compile(converted: _Converted, compiler: SQLCompiler, **options: Value) -> str:
    value, charset = (compiler.process(argument, **options) for argument in converted.clauses)
    return f"CONVERT({value} USING {charset})"


class LossyColumn(sa.types.UserDefinedType[Value]):
    """A MySQL column whose values are read along with their bytes, where those would not survive the round trip."""

    cache_ok = True

    def __init__(self, charset: str) -> None:
        self.charset = charset

    def column_expression(self, column: Column) -> Column:
        text = _Converted(column, sa.literal_column("utf8mb4"))
        survives = sa.func.hex(_Converted(text, sa.literal_column(self.charset))) == sa.func.hex(column)
        return sa.type_coerce(sa.case((survives, text), else_=sa.func.concat(text, _MARK, sa.func.hex(column))), self)

    def result_processor(self, dialect: sa.Dialect, coltype: object) -> Callable[[Value], Value]:
        def read(value: str | None) -> str | None:
            if value is None or _MARK not in value:
                return value
            text, _, digits = value.rpartition(_MARK)
            return LossyText(text, ExactBytes(bytes.fromhex(digits), self.charset))

        return read
