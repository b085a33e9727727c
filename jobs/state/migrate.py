"""Creating and upgrading our tables. A first install is made from `schema.py`, and only an upgrade runs Alembic."""

import io
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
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
from jobs.state.schema import TABLES, UNUSED_TABLES, VERSION_TABLE
from jobs.state.tables import State

if TYPE_CHECKING:
    from alembic.config import Config

_VERSIONS = Path(__file__).with_name("versions")
REVISIONS = tuple(sorted(path.name[:4] for path in _VERSIONS.glob("*.py")))  # oldest first
_LAST_WITH_NEW_TABLES = "0006"  # Later migrations only convert rows, which needs no further grant.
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
        if lacks_tables(revision) and not is_confirmed:
            refuse_to_stop_subscribers(database, schema)
        try:
            with changing_tables(database, schema) as conn:
                if revision or _has_tables_of_an_earlier_release(conn, schema):
                    _forget_overtaken_versions(conn, schema)
                    _upgrade(schema, "head", connection=conn)
                else:
                    _install(database, conn, schema)
            return True
        except DatabaseError as error:
            if isinstance(error, Denied | LoginRefused):
                raise refusal(error) from None
            # On Galera the lock does not reach other nodes, so we may have lost a race.
            if tries == _TRIES or isinstance(error, Unreachable | TooSlow | ReadOnly):
                raise
            time.sleep(random.uniform(0.2, 0.6))
    return tries > 0


def lacks_tables(revision: str | None) -> bool:
    """Whether a migration from this version creates tables."""
    return revision is None or revision < _LAST_WITH_NEW_TABLES


def create_tables(database: Database, schema: str | None) -> None:
    """Create those of our tables that are missing."""
    with changing_tables(database, schema) as conn:
        _install(database, conn, schema)


def repair(database: Database, schema: str | None) -> bool:
    """Create those of our tables that somebody has dropped. Returns whether there were any."""
    with database.connect() as conn:
        missing = TABLES.tables.keys() - sa.inspect(conn).get_table_names(schema)
    if missing:
        create_tables(database, schema)
    return bool(missing)


def _install(database: Database, conn: sa.Connection, schema: str | None) -> None:
    """Create the missing tables, and only then stamp them with the newest version: MySQL commits each step."""
    present = sa.inspect(conn).get_table_names(schema)
    for name, statement in table_definitions(database, schema).items():
        if name not in present:
            conn.exec_driver_sql(statement)
    if _newest_version(conn, schema) is None:
        conn.execute(_stamp(schema))


def _stamp(schema: str | None) -> sa.Insert:
    return _version_table(schema).insert().values(version_num=REVISIONS[-1])


def _has_tables_of_an_earlier_release(conn: sa.Connection, schema: str | None) -> bool:
    """Such tables may hold rows, even if the table with their version is gone."""
    return not set(UNUSED_TABLES).isdisjoint(sa.inspect(conn).get_table_names(schema))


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
def changing_tables(database: Database, schema: str | None) -> Iterator[sa.Connection]:
    with database.migrating() as conn:
        if schema and not sa.inspect(conn).has_schema(schema):
            conn.execute(sa.schema.CreateSchema(schema, if_not_exists=True))
        for statement in use_schema(database, schema):
            conn.exec_driver_sql(statement)
        yield conn


def use_schema(database: Database, schema: str | None) -> list[str]:
    """A MySQL replica filters DDL by the session's database, and not by the table's."""
    quote = database.engine.dialect.identifier_preparer.quote_schema
    return [f"USE {quote(schema)}"] if schema and database.url.family == "mysql" else []


def live_processes(state: State) -> list[str]:
    """Name the daemons and the runs by hand that are using our tables, for any queue and of any release."""
    alive: list[str] = []
    for read in (live_holders, live_daemons):
        with suppress(NoSuchTable, Denied), state.database.connect() as conn:  # The first release had fewer tables.
            alive += [each.instance for each in read(state, conn)]
    return alive


def _require_no_older_process(state: State) -> None:
    """It would go on with tables that we have emptied. No daemon of this release is listed before the migration."""
    if older := live_processes(state):
        raise Busy(
            f"The recrawl_* tables are due for a migration, but {older[0]}, of an earlier release, is using them. "
            "Stop it. If it has been killed, it counts as alive for up to 30 s."
        )


@cache
def _version_table(schema: str | None) -> sa.Table:
    """The table as Alembic makes it."""
    key = sa.PrimaryKeyConstraint("version_num", name=f"{VERSION_TABLE}_pkc")
    return sa.Table(VERSION_TABLE, sa.MetaData(), sa.Column("version_num", sa.String(32)), key, schema=schema)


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
    """Write out the statements that create the tables which the version `start` lacks, for a DBA."""
    script, dialect = io.StringIO(), database.engine.dialect
    statements = use_schema(database, schema)
    if start is None:
        stamp = _stamp(schema).compile(dialect=dialect, compile_kwargs={"literal_binds": True})
        statements += [*table_definitions(database, schema).values(), str(stamp)]
    elif lacks_tables(start):
        target = f"{start}:{_LAST_WITH_NEW_TABLES}"
        _upgrade(schema, target, dialect_name=dialect.name, output_buffer=script, literal_binds=True)
    if start not in (None, REVISIONS[-1]):
        script.write("-- The rest of the upgrade changes only rows. The new daemon does it when it starts.\n\n")
    return "".join(f"{statement};\n\n" for statement in statements) + script.getvalue()


def table_definitions(database: Database, schema: str | None) -> dict[str, str]:
    """For each of our tables, the statement that creates it if it is missing."""
    dialect = database.engine.dialect
    tables = [*State(database, schema, "").metadata.tables.values(), _version_table(schema)]
    return {
        table.name: str(sa.schema.CreateTable(table, if_not_exists=True).compile(dialect=dialect)).strip()
        for table in tables
    }


def _upgrade(schema: str | None, target: str, **options: object) -> None:
    """Run the migrations. Without a `connection` among the options, the statements are only written out."""
    from alembic import command  # It costs 13 MB, which only an upgrade need pay.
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
