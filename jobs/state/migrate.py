"""Creating and upgrading our tables. Alembic is imported only when there is something to do: it costs 13 MB."""

import io
import random
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import sqlalchemy as sa

from jobs.db.database import Database
from jobs.db.dialect import Command
from jobs.errors import (
    Busy,
    DatabaseError,
    Denied,
    LoginRefused,
    NoSuchTable,
    ReadOnly,
    StateError,
    TooSlow,
    Unreachable,
    WouldStopSubscribers,
)
from jobs.state.daemons import live_daemons
from jobs.state.leases import live_holders
from jobs.state.schema import TABLES
from jobs.state.tables import State

if TYPE_CHECKING:
    from alembic.config import Config

_VERSIONS = Path(__file__).with_name("versions")
REVISIONS = tuple(sorted(path.name[:4] for path in _VERSIONS.glob("*.py")))  # oldest first
VERSION_TABLE = "recrawl_schema_version"
REMEDIES = (
    "Either have a DBA apply the output of `recrawl migrate --sql` and the grants that it lists, "
    "or set RECRAWL_STATE_ENABLED=false to run one replica without them."
)
_TRIES = 5
_ALEMBIC_IN_USE = threading.Lock()  # it keeps its context in globals


def stored_revision(database: Database, schema: str | None) -> str | None:
    """None if the tables are not there, or hidden from this account: MySQL does not tell the two apart."""
    try:
        with database.connect() as conn:
            revision = _newest_version(conn, schema)
    except (NoSuchTable, Denied):
        return None
    except LoginRefused:
        if schema is None:
            raise
        with database.connect():  # MySQL reports a schema that is not there as it does at login
            return None
    if revision not in (None, *REVISIONS):
        raise StateError(
            f"The recrawl_* tables are at version {revision}, from a later release; this one knows up to "
            f"{REVISIONS[-1]}. Upgrade recrawl."
        )
    return revision


def migrate(database: Database, schema: str | None, *, is_confirmed: bool = False) -> bool:
    """Create or upgrade our tables, and return whether there was anything to do.

    `is_confirmed` says that the subscribers of any publication have the new tables.
    """
    tries = 0
    while (revision := stored_revision(database, schema)) != REVISIONS[-1]:
        tries += 1
        if revision:
            _require_no_older_process(State(database, schema, ""))
        refuse_row_security(State(database, schema, ""))
        if not is_confirmed:
            refuse_to_stop_subscribers(database, schema)
        try:
            with _changing_tables(database, schema) as conn:
                _forget_overtaken_versions(conn, schema)
                _upgrade(schema, "head", connection=conn)
            return True
        except DatabaseError as error:
            if isinstance(error, Denied | LoginRefused):
                raise refusal(error) from None
            # On Galera the lock does not reach other nodes, so we may have lost a race.
            if tries == _TRIES or isinstance(error, Unreachable | TooSlow | ReadOnly):
                raise
            time.sleep(random.uniform(0.2, 0.6))
    return tries > 0


def repair(database: Database, schema: str | None) -> bool:
    """Create those of our tables that somebody has dropped. Returns whether there were any."""
    with database.connect() as conn:
        present = sa.inspect(conn).get_table_names(schema)
    missing = [table.name for table in TABLES.tables.values() if table.name not in present]
    if missing:
        with _changing_tables(database, schema) as conn:
            for statement in table_definitions(database, schema):
                if any(f"{name} (" in statement for name in missing):
                    conn.exec_driver_sql(statement)
    return bool(missing)


def refuse_to_stop_subscribers(database: Database, schema: str | None) -> None:
    with database.connect() as conn:
        names = database.dialect.publications(conn, schema)
    if names:
        raise WouldStopSubscribers(
            f"The publication `{names[0]}` would include recrawl's new tables, and a subscriber stops at a table that "
            "it lacks. Apply the output of `recrawl migrate --sql --schema-only` on each subscriber, and then run "
            "`recrawl migrate --yes`."
        )


def refuse_row_security(state: State) -> None:
    """Raise if our tables have row-level security and no policy. They would seem empty."""
    with state.database.connect() as conn:
        for name in (VERSION_TABLE, *(table.name for table in TABLES.tables.values())):
            allowed = state.database.dialect.row_security(conn, name, state.schema)
            if allowed is not None and len(allowed) < len(get_args(Command)):
                raise StateError(
                    f"`{name}` has row-level security, which hides its rows from this account. "
                    "Turn that off for the recrawl_* tables, or give the account a policy for all commands."
                )


@contextmanager
def _changing_tables(database: Database, schema: str | None) -> Iterator[sa.Connection]:
    with database.migrating() as conn:
        if schema and not sa.inspect(conn).has_schema(schema):
            conn.execute(sa.schema.CreateSchema(schema, if_not_exists=True))
        for statement in _use(database, schema):
            conn.exec_driver_sql(statement)
        yield conn


def _use(database: Database, schema: str | None) -> list[str]:
    """A MySQL replica filters DDL by the session's database, and not by the table's."""
    quote = database.engine.dialect.identifier_preparer.quote_schema
    return [f"USE {quote(schema)}"] if schema and database.url.family == "mysql" else []


def _require_no_older_process(state: State) -> None:
    """It would go on with tables that we have emptied. No daemon of this release is listed before the migration."""
    older: list[str] = []
    for read in (live_holders, live_daemons):
        with suppress(NoSuchTable, Denied), state.database.connect() as conn:  # The first release had fewer tables.
            older += [each.instance for each in read(state, conn)]
    if older:
        raise Busy(
            f"The recrawl_* tables are due for a migration, but {older[0]}, of an earlier release, is using them. "
            "Stop it. If it has been killed, it counts as alive for up to 30 s."
        )


def _version_table(schema: str | None) -> sa.TableClause:
    return sa.table(VERSION_TABLE, sa.column("version_num", sa.Text), schema=schema)


def _newest_version(conn: sa.Connection, schema: str | None) -> str | None:
    newest: str | None = conn.scalar(sa.select(sa.func.max(_version_table(schema).c.version_num)))
    return newest


def _forget_overtaken_versions(conn: sa.Connection, schema: str | None) -> None:
    """On Galera, a replica that loses the race to create our tables may leave a second row, which Alembic refuses."""
    if sa.inspect(conn).has_table(VERSION_TABLE, schema) and (newest := _newest_version(conn, schema)):
        table = _version_table(schema)
        conn.execute(table.delete().where(table.c.version_num < newest))


def verify_grants(state: State) -> None:
    """The server checks the grants for a statement that it only plans."""
    refuse_row_security(state)
    try:
        with state.database.connect() as conn:
            for table in map(conn.dialect.identifier_preparer.format_table, state.metadata.tables.values()):
                for write in (
                    f"INSERT INTO {table} SELECT * FROM {table}",
                    f"UPDATE {table} SET queue = queue",
                    f"DELETE FROM {table}",
                ):
                    conn.exec_driver_sql(f"EXPLAIN {write} WHERE 1 = 0").close()
    except Denied as error:
        raise refusal(error) from None


def refusal(error: DatabaseError) -> StateError:
    return StateError(f"This account may not create or use the recrawl_* tables. {error.cause} {REMEDIES}")


def migration_sql(database: Database, schema: str | None, start: str | None) -> str:
    script, dialect = io.StringIO(), database.engine.dialect
    target = f"{start}:head" if start else "head"
    _upgrade(schema, target, dialect_name=dialect.name, output_buffer=script, literal_binds=True)
    return "".join(f"{statement};\n\n" for statement in _use(database, schema)) + script.getvalue()


def table_definitions(database: Database, schema: str | None) -> list[str]:
    """The statements that create our tables where they are missing, and put nothing in them."""
    definitions = re.findall(r"CREATE TABLE (?:IF NOT EXISTS )?(.*?);\n", migration_sql(database, schema, None), re.S)
    return [f"CREATE TABLE IF NOT EXISTS {definition}" for definition in definitions]


def _upgrade(schema: str | None, target: str, **options: object) -> None:
    """Run the migrations. Without a `connection` among the options, the statements are only written out."""
    from alembic import command
    from alembic.util import CommandError

    options |= {"version_table": VERSION_TABLE, "version_table_schema": schema}
    with _ALEMBIC_IN_USE:
        try:
            command.upgrade(_alembic_config(options), target, sql="connection" not in options)
        except CommandError as error:  # It has not found the version that it left.
            raise DatabaseError(f"Another process is migrating the recrawl_* tables: {error}", "Try again.") from None


def _alembic_config(options: dict[str, object]) -> "Config":
    from alembic.config import Config

    config = Config(attributes={"options": options})
    for name, path in (("script_location", _VERSIONS.with_name("alembic_env")), ("version_locations", _VERSIONS)):
        config.set_main_option(name, str(path).replace("%", "%%"))
    config.set_main_option("path_separator", "newline")
    return config
