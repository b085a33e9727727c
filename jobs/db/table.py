"""Someone else's table, as the server describes it: its columns, its indexes, and a key to page through."""

import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy.sql.selectable import NamedFromClause

from config.errors import suggest
from config.settings import variable
from jobs.db.database import Database
from jobs.db.dialect import Column, Command, Condition, Query, SqlType, Value
from jobs.db.key import UNUSABLE_TYPES, KeyIndex
from jobs.db.lossy_text import LossyColumn
from jobs.errors import Denied, MappingError


class _Raw(sa.types.UserDefinedType[Value]):
    """Values pass to and from the driver unconverted, so what was read can be compared with what is stored."""

    cache_ok = True


class Index(NamedTuple):
    name: str
    columns: tuple[str, ...]
    unique: bool


def split_name(text: str, default_schema: str | None) -> tuple[str | None, str]:
    schema, _, name = text.rpartition(".")
    return schema.strip('`"') or default_schema, name.strip('`"')


def find_table(database: Database, conn: sa.Connection, text: str, setting: str) -> tuple[str | None, str]:
    """The schema and the exact name. Reads the catalogue only."""
    schema, name = split_name(text, database.url.schema)
    inspector = sa.inspect(conn)
    if schema and schema not in (schemas := inspector.get_schema_names()):
        raise MappingError(f"{variable(setting)}: this account sees no schema `{schema}`. {suggest(schema, schemas)}")
    names = inspector.get_table_names(schema)
    if name not in names:
        names = [other for other in names + inspector.get_view_names(schema) if not other.startswith("recrawl_")]
    if (found := _spelling(name, names)) is None:
        raise MappingError(f"{variable(setting)}: this account sees no table `{text}`. {suggest(name, names)}")
    return schema, found


class Table:
    def __init__(
        self, database: Database, conn: sa.Connection, schema: str | None, name: str, *, alias: str | None = None
    ) -> None:
        """The names are exact. `alias` is what a user's SQL calls the table."""
        self.database, self.dialect, self.schema, self.name = database, database.dialect, schema, name
        inspector = sa.inspect(conn)
        with warnings.catch_warnings(action="ignore"):  # about types and indexes that SQLAlchemy does not know
            self.info = {column["name"]: column for column in inspector.get_columns(self.name, schema)}
            self.primary = tuple(inspector.get_pk_constraint(self.name, schema)["constrained_columns"])
            self.indexes = list(self._indexes(inspector, conn, schema))
            self.is_transactional = self.dialect.is_transactional(conn, self.name, schema)
        lossy = self._lossy_key_columns(conn)
        columns = (
            sa.column(sa.quoted_name(name, quote=True), LossyColumn(lossy[name]) if name in lossy else _Raw())
            for name in self.info
        )
        self.clause = sa.table(sa.quoted_name(self.name, quote=True), *columns, schema=schema)
        self.source: NamedFromClause = (
            sa.alias(self.clause, sa.quoted_name(alias, quote=True)) if alias else self.clause
        )
        self._commands_with_a_policy = self.dialect.row_security(conn, name, schema)
        self.require_policy("SELECT")

    @classmethod
    def named_by(cls, database: Database, conn: sa.Connection, text: str, setting: str) -> "Table":
        """The table that the setting's `text` names, however it is spelt."""
        return cls(database, conn, *find_table(database, conn, text, setting))

    @property
    def has_row_security(self) -> bool:
        return self._commands_with_a_policy is not None

    def require_policy(self, command: Command) -> None:
        """Raise if row-level security has no policy for the command. The server would just find no rows."""
        if self._commands_with_a_policy is not None and command not in self._commands_with_a_policy:
            raise Denied(
                f"`{self.name}` has row-level security, and no policy lets this account {command} any row.",
                "Create such a policy, or give the account BYPASSRLS.",
            )

    def column(self, name: str, setting: str) -> Column:
        if (found := _spelling(name.strip('`"'), self.info)) is None:
            raise MappingError(
                f"{variable(setting)}: table `{self.name}` has no column `{name}`. {suggest(name, self.info)}"
            )
        return self.source.c[found]

    def type_of(self, column: Column) -> SqlType:
        return self.info[column.name]["type"]

    def exists(self, conn: sa.Connection, condition: Condition) -> bool:
        return conn.execute(sa.select(1).select_from(self.source).where(condition).limit(1)).first() is not None

    def find_key(self, conn: sa.Connection, *, without: Column | None = None) -> KeyIndex | None:
        """The first unique index that can be paged through. `without` is a column that we change: no part of a key."""
        left_out = None if without is None else without.name
        for index in self.indexes:
            columns = tuple(self.source.c[name] for name in index.columns if name != left_out)
            types = tuple(map(self.type_of, columns))
            if not index.unique or not columns or any(isinstance(kind, UNUSABLE_TYPES) for kind in types):
                continue
            nullable = [column.is_(None) for column in columns if self.info[column.name]["nullable"]]
            if nullable and self.exists(conn, sa.or_(*nullable)):
                continue
            is_integer = len(types) == 1 and isinstance(types[0], sa.Integer)
            if not self.dialect.enforces_types:  # only the row id is sure to hold integers, and it needs no index
                has_own_index = sum(other.columns == index.columns for other in self.indexes) > 1
                is_integer = is_integer and index.columns == self.primary and not has_own_index
            return KeyIndex(index.name, columns, types, is_integer, self.dialect)
        return None

    def is_partial(self, key: KeyIndex) -> bool:
        """Whether `find_key` left a column of the key's index out."""
        return any(index.name == key.name and len(index.columns) > len(key.columns) for index in self.indexes)

    @property
    def key_remedy(self) -> str:
        """What to tell the user when `find_key` finds none."""
        if not self.primary:
            return f"Add a primary key to `{self.name}`, such as an auto-increment `id`, or a NOT NULL unique index."
        types = {name: self.info[name]["type"] for name in self.primary}
        unusable = [
            f"`{name}` is {type(kind).__name__}" for name, kind in types.items() if isinstance(kind, UNUSABLE_TYPES)
        ]
        why = ", ".join(unusable) or "it holds a NULL, covers only a prefix, or is no B-tree"
        return (
            f"The primary key of `{self.name}` cannot be read in order: {why}. "
            "Add a NOT NULL unique index on an integer or text column."
        )

    def select(self, index: str, *columns: Column) -> Query:
        """A query that goes through `index`."""
        hint = self.dialect.index_hint(index)
        query = sa.select(*columns)
        return query.with_hint(self.source, hint.replace("%", "%%")) if hint else query  # SQLAlchemy formats the hint

    def _lossy_key_columns(self, conn: sa.Connection) -> dict[str, str]:
        unique = {name for index in self.indexes if index.unique for name in index.columns}
        kinds = {name: self.info[name]["type"] for name in unique}
        texts = [name for name, kind in kinds.items() if isinstance(kind, sa.String) and not isinstance(kind, sa.Enum)]
        charsets = self.dialect.lossy_text_columns(conn, self.name, self.schema) if texts else {}
        return {name: charsets[name] for name in texts if name in charsets}

    def _indexes(self, inspector: sa.Inspector, conn: sa.Connection, schema: str | None) -> Iterator[Index]:
        """The primary key first. Prefix, partial, invisible and expression indexes cannot give rows in order."""
        unordered = self.dialect.unordered_indexes(conn, self.name, schema)
        if self.primary and "PRIMARY" not in unordered:
            yield Index("PRIMARY", self.primary, unique=True)
        for index in inspector.get_indexes(self.name, schema, include_auto_indexes=True):
            names = tuple(name for name in index["column_names"] if name)
            partial = any(option.endswith("_where") for option in index.get("dialect_options", {}))
            if len(names) == len(index["column_names"]) and not partial and index["name"] not in unordered:
                yield Index(index["name"] or "", names, bool(index["unique"]))


def _spelling(name: str, names: Iterable[str]) -> str | None:
    """Unquoted SQL mostly ignores case, so a name that worked in the cron line works here."""
    matches = [other for other in names if other.casefold() == name.casefold()]
    return name if name in matches else matches[0] if len(matches) == 1 else None


def as_text(value: Value) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value or "")
