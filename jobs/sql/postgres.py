"""PostgreSQL, directly or behind PgBouncer: no setting outlives its transaction, and nothing is prepared."""

import re
import ssl
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg.adapt import Loader
from psycopg.types.datetime import TimestampLoader, TimestamptzLoader

from config.database_url import DatabaseUrl
from jobs import errors
from jobs.sql.dialect import Dialect, begun

_ERRORS: dict[type[errors.DatabaseError], tuple[str, ...]] = {
    errors.Contention: ("40001", "40P01", "55P03"),
    errors.Unreachable: ("08", "57P", "53300", "25P03"),
    errors.Denied: ("42501",),
    errors.ReadOnly: ("25006",),
    errors.NoSuchTable: ("42P01", "3F000"),
}
# libpq gives no SQLSTATE for a failed connection.
_REFUSALS = re.compile(
    "authentication failed|no password|does not exist|no such database|pg_hba|certificate|support SSL"
)
_INFINITIES = {b"infinity": datetime.max.replace(tzinfo=UTC), b"-infinity": datetime.min.replace(tzinfo=UTC)}
_MIGRATION_LOCK = int.from_bytes(b"recrawl")


class _Connection(psycopg.Connection[Any]):
    """psycopg has no read timeout, and keepalives do not notice a proxy that has gone silent."""

    reply_timeout: float | None = None

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        try:
            return super().wait(gen, interval, timeout or self.reply_timeout)
        except psycopg.OperationalError:
            if self.info.transaction_status != psycopg.pq.TransactionStatus.ACTIVE:
                raise
            self.close()
            raise psycopg.OperationalError(f"no reply within {self.reply_timeout:g} s") from None


def _with_infinity(base: type[Loader]) -> type[Loader]:
    """psycopg refuses 'infinity', the usual end of a cooldown that has none."""

    def load(self: Loader, data: bytes) -> Any:
        return _INFINITIES.get(bytes(data)) or base.load(self, data)

    return type(base.__name__, (base,), {"load": load})


class Postgres(Dialect):
    driver = "postgresql+psycopg"
    clock_sql = "CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000 AS BIGINT)"

    def open(self, url: DatabaseUrl, timeout: float) -> Any:
        options: dict[str, Any] = dict(url.libpq_options)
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
            application_name="recrawl",
            client_encoding="utf8",
            connect_timeout=int(min(timeout, 10)),
            autocommit=True,
            prepare_threshold=None,
            **options,
        )
        conn.reply_timeout = timeout
        conn.adapters.register_loader("timestamp", _with_infinity(TimestampLoader))
        conn.adapters.register_loader("timestamptz", _with_infinity(TimestamptzLoader))
        return conn

    def classify(self, error: BaseException) -> type[errors.DatabaseError]:
        if state := getattr(error, "sqlstate", None):
            return next((kind for kind, states in _ERRORS.items() if state.startswith(states)), errors.DatabaseError)
        if isinstance(error, psycopg.OperationalError):
            return errors.LoginRefused if _REFUSALS.search(str(error)) else errors.Unreachable
        return errors.DatabaseError

    def transaction(self, conn: sa.Connection, frozen_after: int) -> AbstractContextManager[None]:
        return begun(
            conn,
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '50ms'; "
            f"SET LOCAL idle_in_transaction_session_timeout = '{frozen_after}s'",
        )

    @contextmanager
    def migration_lock(self, conn: sa.Connection) -> Iterator[None]:
        with begun(conn, "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '20s'"):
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

    def busy_threads(self, conn: sa.Connection) -> int:
        # Without pg_monitor the state of other accounts' sessions is hidden, and the server would always look idle.
        if not conn.scalar(sa.text("SELECT pg_has_role('pg_read_all_stats', 'USAGE')")):
            raise errors.Denied(
                "RECRAWL_THROTTLE_MAX_THREADS: this account cannot see other sessions. Grant it pg_read_all_stats."
            )
        active = "SELECT COUNT(*) FROM pg_stat_activity WHERE state = 'active' AND backend_type = 'client backend'"
        return int(conn.exec_driver_sql(active).scalar_one()) - 1

    def replica_lag(self, conn: sa.Connection) -> float | None:
        # The last replayed commit grows old on an idle primary too, so a standby with nothing left to replay is level.
        lag = conn.exec_driver_sql(
            "SELECT CASE WHEN pg_last_wal_receive_lsn() <= pg_last_wal_replay_lsn() THEN 0 "
            "ELSE EXTRACT(EPOCH FROM now() - pg_last_xact_replay_timestamp()) END FROM pg_stat_wal_receiver"
        ).scalar()
        return None if lag is None else float(lag)
