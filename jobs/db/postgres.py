"""PostgreSQL, directly or behind PgBouncer: no setting outlives its transaction, and nothing is prepared."""

import codecs
import re
import ssl
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Self

import psycopg
import sqlalchemy as sa
from psycopg import generators
from psycopg.abc import Buffer
from psycopg.adapt import Loader
from psycopg.types.datetime import DateLoader, TimestampLoader, TimestamptzLoader

from config.database.url import DatabaseUrl
from jobs import errors
from jobs.db.dialect import (
    SERVER_CODEC,
    Command,
    Connect,
    Dialect,
    DriverConnection,
    Limits,
    Query,
    Say,
    Value,
    begun,
    commit,
    explain,
    literals,
    show_rows,
)
from jobs.db.lossy_text import SQL_ASCII, decode_text

_ERRORS: dict[type[errors.DatabaseError], tuple[str, ...]] = {
    errors.Contention: ("40001", "40P01", "55P03"),
    errors.Unreachable: ("08", "57P", "25P03"),
    errors.LimitReached: ("53300",),
    errors.TooSlow: ("57014", "25P04"),
    errors.RowRefused: ("21", "22", "23", "27", "44", "P0"),  # bad values, constraints, and what a trigger raises
    errors.Denied: ("42501",),
    errors.ReadOnly: ("25006",),
    errors.NoSuchTable: ("42P01", "3F000"),
}
# libpq gives no SQLSTATE for a failed connection.
_CONNECTION_ERRORS: dict[type[errors.DatabaseError], str] = {
    errors.LimitReached: "too many connections|too many clients|connection slots|no more connections",
    errors.Denied: "permission denied for database",
    errors.LoginRefused: (
        "authentication failed|no password|does not exist|no such database|pg_hba|certificate|support SSL"
        "|not permitted to log in"
    ),
}
_TABLE_LOCKS = """
SELECT l.relation::regclass::text, l.mode, l.pid FROM pg_locks l JOIN pg_class c ON c.oid = l.relation
WHERE l.database = (SELECT oid FROM pg_database WHERE datname = current_database()) AND c.relkind IN ('r', 'p')
  AND l.mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')
ORDER BY l.granted DESC LIMIT 3"""
_POLICY_COMMANDS = """
SELECT cmd FROM pg_policies WHERE schemaname = :schema AND tablename = :table AND permissive = 'PERMISSIVE' AND EXISTS (
  SELECT FROM unnest(roles) AS name WHERE CASE WHEN name = 'public' THEN true ELSE pg_has_role(name, 'USAGE') END)"""
_PUBLICATIONS = "SELECT pubname FROM pg_publication p WHERE puballtables "
_OF_THE_SCHEMA = """OR EXISTS (
  SELECT FROM pg_publication_namespace WHERE pnpubid = p.oid
  AND pnnspid = to_regnamespace(quote_ident(COALESCE(:schema, current_schema()))))"""
_STRANGERS = """
SELECT DISTINCT COALESCE(r.rolname, 'PUBLIC') FROM (
  SELECT relacl AS acl FROM pg_class WHERE oid = to_regclass(concat_ws('.', quote_ident(:schema), quote_ident(:table)))
  UNION ALL SELECT defaclacl FROM pg_default_acl
  WHERE to_regclass(concat_ws('.', quote_ident(:schema), quote_ident(:table))) IS NULL
    AND defaclrole = to_regrole(quote_ident(current_user)) AND defaclobjtype = 'r'
    AND defaclnamespace IN (0, to_regnamespace(quote_ident(COALESCE(:schema, current_schema()))))
) lists, aclexplode(acl) a LEFT JOIN pg_roles r ON r.oid = a.grantee
WHERE a.privilege_type IN ('INSERT', 'UPDATE', 'DELETE')
  AND (a.grantee = 0 OR r.rolname IN ('anon', 'authenticated'))"""
_TERMINATE = """
SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = :name AND state = 'active'"""
_UNCONVERTED = sa.types.NullType()
_BATCH_LOCK_WAIT = "50ms"  # far below the second after which the server looks for a deadlock, and picks a loser
_FIRST_WITH_TRANSACTION_TIMEOUT = (17,)
_MIGRATION_LOCK = int.from_bytes(b"recrawl")


class _Connection(psycopg.Connection[Value]):
    """psycopg has no read time-out, and keepalives do not notice a proxy that has gone silent.

    Its `wait` is not documented, hence the upper bound on psycopg's version.
    """

    reply_timeout: float | None = None
    name = ""  # its application_name

    def wait(self, gen: Value, interval: float = 0.1, timeout: float | None = None) -> Value:
        try:
            return super().wait(gen, interval, timeout or self.reply_timeout)
        except psycopg.OperationalError:
            if self.info.transaction_status != psycopg.pq.TransactionStatus.ACTIVE:
                raise
            self.close()
            raise psycopg.OperationalError(f"no reply within {self.reply_timeout:g} s") from None


def _or_as_text(base: type[Loader]) -> type[Loader]:
    """Python has no 'infinity', and no year outside 1 to 9999. As text, such a value can still be sent back."""

    def load(self: Loader, data: bytes) -> Value:
        try:
            return base.load(self, data)
        except psycopg.DataError:
            return bytes(data).decode()

    return type(base.__name__, (base,), {"load": load})


_DATE_LOADERS = {
    "date": _or_as_text(DateLoader),
    "timestamp": _or_as_text(TimestampLoader),
    "timestamptz": _or_as_text(TimestamptzLoader),
}


class _AnyBytesLoader(Loader):
    def load(self, data: Buffer) -> str:
        return decode_text(bytes(data), SQL_ASCII)


class _Utf8Cursor(psycopg.Cursor[Value]):
    """psycopg would send only ASCII to an SQL_ASCII database."""

    def execute(self, query: Value, *arguments: Value, **options: Value) -> Self:
        return super().execute(query.encode() if isinstance(query, str) else query, *arguments, **options)


def _pass_bytes_through(conn: _Connection) -> None:
    """An SQL_ASCII database stores any bytes, and would refuse to send them to a client that asks for UTF-8."""
    conn.execute("SET client_encoding = 'SQL_ASCII'")
    conn.cursor_factory = _Utf8Cursor
    for name in (0, "text", "varchar", "bpchar", "name", '"char"'):  # 0 is for types such as enums
        conn.adapters.register_loader(name, _AnyBytesLoader)


def _refuse_other_servers(conn: _Connection) -> None:
    [(version,)] = conn.execute("SELECT pg_catalog.version()")
    if not re.search(r"(PostgreSQL|EnterpriseDB) \d", version):
        raise errors.MappingError(
            f"The server is {version.partition(' (')[0]}, and recrawl relies on PostgreSQL's own locks and catalogue. "
            "Use PostgreSQL, MySQL or MariaDB."
        )


def _refuse_another_search_path(conn: _Connection, options: str) -> None:
    """A pooler may drop the options that we connect with. A statement could then reach another schema's table."""
    if paths := re.findall(r"search_path=((?:\\.|\S)+)", options):
        [(actual,)] = conn.execute("SHOW search_path")
        asked, first = (path.split(",")[0].replace("\\", "").strip('" ') for path in (paths[-1], actual))
        if asked != first:
            raise errors.MappingError(
                f"RECRAWL_DATABASE_URL: it asks for the schema `{asked}`, but the search path is `{actual}`. "
                "A pooler may have dropped that option. Set it with ALTER ROLE ... SET search_path."
            )


class Postgres(Dialect):
    driver = "postgresql+psycopg"
    clock_sql = "CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000 AS BIGINT)"
    check_constraints_sql = "SET CONSTRAINTS ALL IMMEDIATE"
    needs_bounds_on_key_lists = True

    def open(self, url: DatabaseUrl, limits: Limits, *, is_plain: bool) -> DriverConnection:
        timeout = limits.statement
        options: dict[str, Value] = dict(url.libpq_options)
        name = f"recrawl job {uuid.uuid4().hex[:12]}" if is_plain else "recrawl"
        conn = _Connection.connect(
            host=url.host,
            port=url.port,
            user=url.user,
            password=url.password,
            dbname=url.database,
            sslmode=url.tls.mode,
            sslrootcert=url.tls.ca or (ssl.get_default_verify_paths().cafile if url.tls.verifies else None),
            sslcert=url.tls.cert,
            sslkey=url.tls.key,
            application_name=name,
            client_encoding="utf8",
            connect_timeout=int(min(timeout, 10)),
            autocommit=True,
            prepare_threshold=None,
            **options,
        )
        conn.reply_timeout, conn.name = timeout, name
        for kind, loader in _DATE_LOADERS.items():
            conn.adapters.register_loader(kind, loader)
        try:
            _refuse_other_servers(conn)
            _refuse_another_search_path(conn, options.get("options", ""))
            if conn.info.parameter_status("server_encoding") == SQL_ASCII:
                _pass_bytes_through(conn)
        except BaseException:
            conn.close()
            raise
        return conn

    def set_up_engine(self, engine: sa.Engine) -> None:
        def note_encoding(conn: _Connection, _: object) -> None:
            # Python knows most of the server's names. Of the others, ASCII is a part.
            name = (conn.info.parameter_status("server_encoding") or "").replace("WIN", "cp")
            try:
                codec = codecs.lookup("utf8" if name == SQL_ASCII else name).name
            except LookupError:
                codec = "ascii"
            setattr(engine.dialect, SERVER_CODEC, codec)

        sa.event.listen(engine, "connect", note_encoding)

    def send(self, conn: DriverConnection, sql: str, say: Say) -> int:
        # Below psycopg's cursors, which would either keep every row or refuse a statement that returns none.
        libpq, count = conn.pgconn, 0

        def on_notice(notice: psycopg.errors.Diagnostic) -> None:
            say(f"{notice.severity_nonlocalized}: {notice.message_primary}")

        def rows() -> Iterator[Sequence[bytes | None]]:
            nonlocal count
            error = None
            while (result := conn.wait(generators.fetch(libpq))) is not None:
                if result.status == psycopg.pq.ExecStatus.SINGLE_TUPLE:
                    yield [result.get_value(0, column) for column in range(result.nfields)]
                elif result.status == psycopg.pq.ExecStatus.FATAL_ERROR:
                    error = psycopg.errors.error_from_result(result)
                    if libpq.status == psycopg.pq.ConnStatus.BAD or error.diag.severity_nonlocalized == "FATAL":
                        break
                else:
                    count += result.command_tuples or 0
            if error:
                raise error

        conn.add_notice_handler(on_notice)
        try:
            libpq.send_query(sql.encode())
            libpq.set_single_row_mode()
            conn.wait(generators.send(libpq))
            show_rows(rows(), say)
        finally:
            conn.remove_notice_handler(on_notice)
        return count

    def cancel(self, conn: DriverConnection, connect: Connect) -> bool:
        # A proxy may drop a cancel request, and may make up the process id. It does pass the session's name on.
        with suppress(psycopg.OperationalError):
            conn.cancel_safe(timeout=1)
        has_ended_it = False
        while True:
            time.sleep(0.05)
            with connect() as other:
                if not other.execute(sa.text(_TERMINATE), {"name": conn.name}).all():
                    return has_ended_it
            has_ended_it = True

    def is_in_transaction(self, conn: DriverConnection) -> bool:
        return bool(conn.info.transaction_status == psycopg.pq.TransactionStatus.INTRANS)

    @contextmanager
    def freed_if_frozen(self, conn: sa.Connection, limits: Limits) -> Iterator[None]:
        conn.exec_driver_sql(f"SET LOCAL idle_in_transaction_session_timeout = '{_milliseconds(limits.frozen)}'")
        yield

    def set_reply_timeout(self, conn: DriverConnection, seconds: float) -> None:
        conn.reply_timeout = seconds

    def classify(self, error: BaseException) -> type[errors.DatabaseError]:
        if state := getattr(error, "sqlstate", None):
            if state == "42501" and "row-level security" in str(error):  # a policy's WITH CHECK, for this one row
                return errors.RowRefused
            return next((kind for kind, states in _ERRORS.items() if state.startswith(states)), errors.DatabaseError)
        if isinstance(error, psycopg.OperationalError) or type(error) is psycopg.DatabaseError:
            kinds = (kind for kind, words in _CONNECTION_ERRORS.items() if re.search(words, str(error)))
            return next(kinds, errors.Unreachable)
        return errors.DatabaseError

    @contextmanager
    def reading(self, conn: sa.Connection, limits: Limits) -> Iterator[None]:
        # It takes a transaction to set limits that PgBouncer will not pass on to its other clients.
        lock_wait = _milliseconds(min(5, limits.statement / 2))
        with self._limited(conn, limits, lock_wait=lock_wait, frozen=max(limits.frozen, limits.statement)):
            yield
            commit(conn)

    def transaction(self, conn: sa.Connection, limits: Limits) -> AbstractContextManager[None]:
        lock_wait = _milliseconds(limits.statement) if limits.long_statement else _BATCH_LOCK_WAIT
        return self._limited(conn, limits, lock_wait=lock_wait, frozen=limits.frozen)

    @contextmanager
    def _limited(self, conn: sa.Connection, limits: Limits, *, lock_wait: str, frozen: float) -> Iterator[None]:
        begin = (
            f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '{lock_wait}'; "
            f"SET LOCAL statement_timeout = '{_milliseconds(limits.in_force)}'; "
            f"SET LOCAL idle_in_transaction_session_timeout = '{_milliseconds(frozen)}'; "
            "SET LOCAL DateStyle = ISO"  # psycopg reads no other; the order of day and month in input stays as it is
        )
        if (conn.dialect.server_version_info or ()) >= _FIRST_WITH_TRANSACTION_TIMEOUT:
            begin += "; SET LOCAL transaction_timeout = 0"  # our own limits take its place
        try:
            with begun(conn, begin):
                yield
        except sa.exc.DBAPIError as error:
            is_lock_timeout = isinstance(error.orig, psycopg.errors.LockNotAvailable) and not conn.invalidated
            if is_lock_timeout and (locks := conn.exec_driver_sql(_TABLE_LOCKS).all()):
                named = "; ".join(f"{mode} on `{table}` by session {pid}" for table, mode, pid in locks)
                raise errors.Contention(f"A table lock is in the way: {named}.") from None
            raise

    def write_without_waiting(self, conn: sa.Connection, statement: sa.Executable) -> int:
        # A timeout of 0 would mean no limit. Deferred checks must count as the batch's work, or batches would grow.
        conn.exec_driver_sql(f"SET LOCAL lock_timeout = '5ms'; {self.check_constraints_sql}")
        count = conn.execute(statement).rowcount
        conn.exec_driver_sql(f"SET LOCAL lock_timeout = '{_BATCH_LOCK_WAIT}'")
        return count

    @contextmanager
    def migration_lock(self, conn: sa.Connection, limits: Limits) -> Iterator[None]:
        with self._limited(conn, limits, lock_wait=_milliseconds(limits.statement), frozen=limits.frozen):
            conn.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            yield

    def can_create_tables(self, conn: sa.Connection, schema: str | None) -> bool:
        if schema and not sa.inspect(conn).has_schema(schema):
            return bool(conn.scalar(sa.select(sa.func.has_database_privilege(sa.func.current_database(), "CREATE"))))
        return bool(conn.scalar(sa.select(sa.func.has_schema_privilege(schema or sa.func.current_schema(), "CREATE"))))

    def hazards(self, conn: sa.Connection, status_is_indexed: bool) -> Iterator[str]:
        if conn.scalar(sa.text("SHOW default_transaction_isolation")) in ("repeatable read", "serializable"):
            yield (
                "The server's default isolation is above READ COMMITTED, so a crawler's write fails when a reset has "
                "just changed the same row. The crawler must retry serialization failures."
            )

    def is_read_only(self, conn: sa.Connection) -> bool:
        return bool(conn.scalar(sa.text("SHOW transaction_read_only")) == "on")

    def scans_a_table(self, conn: sa.Connection, query: Query) -> bool:
        plan = "\n".join(step["QUERY PLAN"] for step in explain(conn, query))
        return "Seq Scan" in plan or "Index Cond" not in plan

    def schema_of(self, conn: sa.Connection, table: str) -> str | None:
        query = "SELECT nspname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = "
        return conn.execute(sa.text(f"{query} to_regclass(quote_ident(:table))"), {"table": table}).scalar()

    def publications(self, conn: sa.Connection, schema: str | None) -> list[str]:
        knows_schemas = (conn.dialect.server_version_info or ()) >= (15,)
        return list(conn.scalars(sa.text(_PUBLICATIONS + _OF_THE_SCHEMA * knows_schemas), {"schema": schema}))

    def strangers(self, conn: sa.Connection, table: str, schema: str | None) -> list[str]:
        return list(conn.scalars(sa.text(_STRANGERS), {"schema": schema, "table": table}))

    def row_security(self, conn: sa.Connection, table: str, schema: str | None) -> set[Command] | None:
        found = conn.execute(
            sa.text(
                "SELECT n.nspname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace "
                "WHERE c.oid = to_regclass(concat_ws('.', quote_ident(:schema), quote_ident(:table))) "
                "AND row_security_active(c.oid)"
            ),
            {"schema": schema, "table": table},
        ).scalar()
        if found is None:
            return None
        covered = set(conn.scalars(sa.text(_POLICY_COMMANDS), {"schema": found, "table": table}))
        commands: tuple[Command, ...] = ("SELECT", "UPDATE", "DELETE")
        return {command for command in commands if covered & {command, "ALL"}}

    def columns(self, conn: sa.Connection, query: Query, limit: int | None = None) -> list[Sequence[Value]]:
        # As one array for each column, which psycopg reads several times as fast as the same values in rows.
        rows = query.limit(limit).subquery()
        arrays = conn.execute(sa.select(*(sa.func.array_agg(column, type_=_UNCONVERTED) for column in rows.c))).one()
        return [array or () for array in arrays]

    def rows_as_sql(self, conn: sa.Connection, first: str, columns: Sequence[Sequence[Value]]) -> str:
        def array(column: Sequence[Value]) -> str:  # The server reads it twice as fast as VALUES.
            values = ",".join(literals(conn, column))
            return f"'{{{values}}}'::bigint[]" if isinstance(column[0], int) else f"ARRAY[{values}]::text[]"

        return f"SELECT {literals(conn, [first])[0]}, * FROM unnest({', '.join(map(array, columns))})"

    def busy_threads(self, conn: sa.Connection) -> int:
        # Without pg_monitor the state of other accounts' sessions is hidden, and the server would always look idle.
        if not conn.scalar(sa.text("SELECT pg_has_role('pg_read_all_stats', 'USAGE')")):
            raise errors.Denied(
                "RECRAWL_THROTTLE_MAX_THREADS: this account cannot see other sessions.", "Grant it pg_read_all_stats."
            )
        active = "SELECT COUNT(*) FROM pg_stat_activity WHERE state = 'active' AND backend_type = 'client backend'"
        return int(conn.exec_driver_sql(active).scalar_one()) - 1

    def replica_lag(self, conn: sa.Connection) -> float | None:
        if conn.scalar(sa.text("SELECT to_regproc('aurora_version')")):
            raise errors.MappingError(
                "RECRAWL_THROTTLE_REPLICA_URL: an Aurora reader shares its writer's storage, and does not report "
                "its lag as a standby does. Unset it."
            )
        # The last replayed commit grows old on an idle primary too, so a standby with nothing left to replay is level.
        lag = conn.exec_driver_sql(
            "SELECT CASE WHEN pg_last_wal_receive_lsn() <= pg_last_wal_replay_lsn() THEN 0 "
            "ELSE EXTRACT(EPOCH FROM now() - pg_last_xact_replay_timestamp()) END FROM pg_stat_wal_receiver"
        ).scalar()
        return None if lag is None else float(lag)


def _milliseconds(seconds: float) -> str:
    return f"{round(seconds * 1000)}ms"
