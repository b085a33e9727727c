"""What a file of SQL jobs says. Every piece of SQL here is cut from the user's own text."""

import hashlib
from dataclasses import dataclass
from typing import Literal

from config.schedule import Schedule

Family = Literal["mysql", "postgresql", "sqlite"]


@dataclass(frozen=True)
class TableName:
    """Names as the server resolves them: without quotes, and on PostgreSQL in lower case unless they were quoted."""

    schema: str | None
    name: str


@dataclass(frozen=True)
class Parts:
    """An UPDATE or DELETE of one table, whose text gives no reason against batches.

    No piece starts or ends with a comment. A condition may hold an OR, so it needs brackets.
    """

    verb: Literal["UPDATE", "DELETE"]
    schema: str | None
    table: str
    alias: str | None
    assignments: str | None  # what follows SET; None for a DELETE
    assigned_columns: tuple[str, ...]
    condition: str | None  # what follows WHERE
    subquery_tables: tuple[TableName, ...]
    constant_columns: tuple[str, ...] = ()  # those of the assigned columns whose new value is a plain literal


@dataclass(frozen=True)
class Whole:
    """The statement cannot be cut into batches. The reason completes "It runs whole, because ..."."""

    reason: str
    remedy: str = ""  # whole sentences on what would allow batches


@dataclass(frozen=True)
class SqlStatement:
    name: str
    line: int  # where the statement starts
    schedule: Schedule
    text: str  # without the last semicolon, and without the comments before and after it
    form: Parts | Whole

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()


@dataclass(frozen=True)
class SqlJobFile:
    statements: tuple[SqlStatement, ...] = ()
    warnings: tuple[str, ...] = ()


class LineError(Exception):
    """A problem on one line of the file, with its remedy."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line
