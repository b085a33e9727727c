"""MySQL and MariaDB."""

import math
import re
import ssl
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pymysql
import sqlalchemy as sa

from config.database.tls import Tls
from config.database.url import DatabaseUrl
from jobs import errors
from jobs.db.dialect import (
    PREFIX_OPTION,
    Connect,
    Dialect,
    DriverConnection,
    Limits,
    Query,
    Say,
    Value,
    begun,
    explain,
    show_rows,
    tidy_up,
)

_ERRORS: dict[type[errors.DatabaseError], tuple[int, ...]] = {
    errors.Contention: (1020, 1180, 1205, 1213, 3101, 3572),
    errors.Unreachable: (0, 1047, 1053, 1158, 1159, 1160, 1161, 1317, 1927, 2002, 2003, 2006, 2013, 3032, 4031),
    errors.LimitReached: (1040, 1203, 1226),
    errors.TooSlow: (1969, 3024),
    errors.LoginRefused: (1045, 1049, 1130, 1698, 1820, 1862, 2026, 3118, 3159, 3955, 4150, 4151),
    errors.Denied: (1044, 1142, 1143, 1227, 1370),
    errors.ReadOnly: (1015, 1036, 1290, 1792, 1836, 1874),
    errors.NoSuchTable: (1146,),
}
# Integrity constraints, bad values, and what a trigger signals. The numbers are those with no SQLSTATE of their own.
_ROW_STATES, _ROW_ERRORS = ("21", "22", "23", "45"), (1265, 1366, 1526, 1643, 1644, 3819)
_FIELD_END, _EMPTY = sa.literal("\x1f"), sa.literal_column("''", sa.String)
_UNFIT_SERVERS = {
    "TiDB": "whose SKIP LOCKED locks nothing",
    "Vitess": "which ignores the time-out that frees the rows of a frozen batch",
    "PlanetScale": "which ignores the time-out that frees the rows of a frozen batch",
}
_LOSSLESS_CHARSETS = ("utf", "ucs2", "latin1", "binary")
_IDLE_SECONDS = 28800  # the servers' default for wait_timeout
_OLDEST_MYSQL, _OLDEST_MARIADB = (8, 0, 19), (10, 6, 0)


class MySQL(Dialect):
    driver = "mysql+pymysql"
    # UNIX_TIMESTAMP(NOW(3)) would be ambiguous in a repeated hour.
    clock_sql = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000"
    indexes_end_in_key = True
    mariadb = _is_behind_proxysql = False
    can_refuse_to_wait = False  # MySQL rounds a lock time-out of 0 up to 1 s; MariaDB does not
    _knows_show_replica = True

    def open(self, url: DatabaseUrl, limits: Limits, *, is_plain: bool) -> DriverConnection:
        timeout = limits.statement
        socket = url.host if url.host and url.host.startswith("/") else None
        without_tls = url.tls.mode == "disable" or (url.tls.mode == "prefer" and socket is not None)
        conn = _Connection(
            host=None if socket else url.host,
            port=int(url.port or 3306),
            unix_socket=socket,
            user=url.user,
            password=(url.password or "").encode(errors="surrogateescape"),  # PyMySQL would send latin-1
            database=url.database,
            charset="utf8mb4",
            autocommit=True,
            client_flag=0 if is_plain else pymysql.constants.CLIENT.FOUND_ROWS,  # it changes ROW_COUNT() too
            program_name="recrawl",
            connect_timeout=min(timeout, 10),
            read_timeout=timeout,
            write_timeout=timeout,
            ssl_disabled=without_tls,
            ssl=None if without_tls or url.tls.mode == "prefer" else url.tls.context(),
        )
        try:
            _refuse_unfit_server(conn.get_server_info())  # a proxy gives its own name only in its greeting
            if not is_plain:
                with conn.cursor() as cursor:
                    self._set_up(cursor, limits)
        except BaseException:
            conn.close()
            raise
        return conn

    def _set_up(self, cursor: pymysql.cursors.Cursor, limits: Limits) -> None:
        # The session's time_zone is left alone: a TIMESTAMP must read back as the wall time that the crawler wrote.
        cursor.execute("SELECT VERSION(), @@log_bin AND @@binlog_format = 'STATEMENT'")
        [(version, logs_statements)] = cursor.fetchall()
        # ProxySQL answers this very text itself. It cannot route SET STATEMENT, which makes a write refuse to wait.
        cursor.execute("select @@version_comment limit 1")
        self.adapt_to(version, is_behind_proxysql="ProxySQL" in str(cursor.fetchall()))
        # READ COMMITTED takes no gap locks, but a statement binlog refuses it.
        isolation = "REPEATABLE READ" if logs_statements else "READ COMMITTED"
        cursor.execute(f"SET SESSION TRANSACTION ISOLATION LEVEL {isolation}")
        cursor.execute(
            f"SET SESSION {self._limit_variables(limits)}, lock_wait_timeout = 1, group_concat_max_len = 1000000000, "
            # A server's guards for people at a prompt would refuse our DELETEs, or cut our reads short in silence.
            f"sql_safe_updates = 0, sql_select_limit = {2**64 - 1}, sql_big_selects = 1"
            # MariaDB would turn a long key list into a join, which may scan and lock other rows.
            + (", in_predicate_conversion_threshold = 0" if self.mariadb else "")
        )

    def adapt_to(self, version: str, *, is_behind_proxysql: bool = False) -> None:
        """Note what a server of this version can do, or refuse it."""
        _refuse_unfit_server(version)
        self.mariadb, self._is_behind_proxysql = "MariaDB" in version, is_behind_proxysql
        self.can_refuse_to_wait = self.mariadb and not is_behind_proxysql
        number = tuple(map(int, re.findall(r"\d+", version)[:3]))
        if number < (_OLDEST_MARIADB if self.mariadb else _OLDEST_MYSQL):
            raise errors.MappingError(f"Server version {version} is too old. Use MySQL 8.0.19+ or MariaDB 10.6+.")
        self._knows_show_replica = number >= (8, 0, 22)

    def _limit_variables(self, limits: Limits) -> str:
        """Assignments that replace the server's own statement time-out. MySQL's applies to reads only."""
        lock_wait = math.ceil(limits.statement) if limits.long_statement else 1
        if self.mariadb:
            return f"max_statement_time = {limits.in_force}, innodb_lock_wait_timeout = {lock_wait}"
        return f"max_execution_time = {round(limits.in_force * 1000)}, innodb_lock_wait_timeout = {lock_wait}"

    def send(self, conn: DriverConnection, sql: str, say: Say) -> int:
        decoders, conn.decoders, conn.use_unicode = conn.decoders, {}, False  # No value can then fail to decode.
        try:
            with conn.cursor(pymysql.cursors.SSCursor) as cursor:
                cursor.execute(sql)
                rows = _count_result(cursor, say)
                while cursor.nextset():  # a procedure may return several
                    rows += _count_result(cursor, say)
                return rows
        finally:
            conn.decoders, conn.use_unicode = decoders, True

    def ask_for_warnings(self, conn: DriverConnection, say: Say) -> None:
        if conn._result and conn._result.warning_count:
            for level, _, text in conn.show_warnings():
                say(f"{level.upper()}: {text}")

    def cancel(self, conn: DriverConnection, connect: Connect) -> bool:
        # After KILL QUERY, SLEEP() returns as if nothing had happened, and its procedure goes on.
        is_left = f"SELECT 1 FROM information_schema.processlist WHERE id = {conn.thread_id():d} AND command = 'Killed'"
        with connect() as other:
            other.exec_driver_sql(f"KILL CONNECTION {conn.thread_id():d}")
            while other.exec_driver_sql(is_left).first():
                time.sleep(0.05)
        return True

    def is_in_transaction(self, conn: DriverConnection) -> bool:
        return bool(conn.server_status & pymysql.constants.SERVER_STATUS.SERVER_STATUS_IN_TRANS)

    @contextmanager
    def freed_if_frozen(self, conn: sa.Connection, limits: Limits) -> Iterator[None]:
        # Only for the transaction's length, or idle connections would be dropped too.
        conn.exec_driver_sql(f"SET SESSION wait_timeout = {limits.frozen}, net_write_timeout = {limits.frozen}")
        try:
            yield
        finally:
            tidy_up(conn, f"SET SESSION wait_timeout = {_IDLE_SECONDS}, net_write_timeout = DEFAULT")

    def set_reply_timeout(self, conn: DriverConnection, seconds: float) -> None:
        conn._read_timeout = seconds  # PyMySQL takes it only when connecting, hence the upper bound on its version

    def classify(self, error: BaseException) -> type[errors.DatabaseError]:
        if "CERTIFICATE_VERIFY_FAILED" in str(error) or re.match(r"\(1044, .*to database", str(error)):
            return errors.LoginRefused
        number = error.args[0] if error.args else 0
        is_about_a_row = number in _ROW_ERRORS or (getattr(error, "sqlstate", None) or "").startswith(_ROW_STATES)
        otherwise = errors.RowRefused if is_about_a_row else errors.DatabaseError
        return next((kind for kind, numbers in _ERRORS.items() if number in numbers), otherwise)

    def describe(self, error: BaseException) -> str:
        return f"{error.args[1] or 'connection closed'} (error {error.args[0]})" if error.args[1:] else str(error)

    @contextmanager
    def reading(self, conn: sa.Connection, limits: Limits) -> Iterator[None]:
        if not limits.long_statement:  # the session has the ordinary limits already
            yield
            return
        conn.exec_driver_sql(f"SET SESSION {self._limit_variables(limits)}")
        try:
            yield
        finally:
            tidy_up(conn, f"SET SESSION {self._limit_variables(Limits(limits.statement, limits.frozen))}")

    @contextmanager
    def transaction(self, conn: sa.Connection, limits: Limits) -> Iterator[None]:
        with self.reading(conn, limits), self.freed_if_frozen(conn, limits), begun(conn, "BEGIN"):
            yield

    @contextmanager
    def migration_lock(self, conn: sa.Connection, limits: Limits) -> Iterator[None]:
        conn.exec_driver_sql(f"SET SESSION {self._limit_variables(limits)}")
        try:
            if not conn.scalar(sa.text("SELECT GET_LOCK('recrawl_migration', 20)")):
                conn.invalidate()
                raise errors.Contention("Another process has been migrating for 20 s.", "Wait for it, then try again.")
        except sa.exc.NotSupportedError:
            pass  # Galera refuses it. It orders DDL itself, and each step can be repeated.
        try:
            yield
        finally:
            conn.invalidate()  # closing the session releases the lock

    def can_create_tables(self, conn: sa.Connection, schema: str | None) -> bool:
        name = conn.dialect.identifier_preparer.format_table(sa.table("recrawl_runs", schema=schema))
        try:  # grants are checked when a statement is prepared
            conn.execute(sa.text("PREPARE probe FROM :ddl"), {"ddl": f"CREATE TABLE {name} (id INT PRIMARY KEY)"})
        except sa.exc.DBAPIError as error:
            return self.classify(error.orig or error) not in (errors.Denied, errors.LoginRefused)
        return True

    def hazards(self, conn: sa.Connection, status_is_indexed: bool) -> Iterator[str]:
        names = "'transaction_isolation', 'tx_isolation', 'wsrep_on', 'innodb_snapshot_isolation'"
        server = {
            row[0]: row[1] for row in conn.exec_driver_sql(f"SHOW GLOBAL VARIABLES WHERE Variable_name IN ({names})")
        }
        if status_is_indexed and {"REPEATABLE-READ", "SERIALIZABLE"} & set(server.values()):
            yield (
                "The status column is indexed and the default isolation takes gap locks. A crawler that claims "
                "pending rows FOR UPDATE and then writes skipped rows can deadlock with any reset. "
                "Run such a crawler under READ COMMITTED."
            )
        if server.get("innodb_snapshot_isolation") == "ON" and "REPEATABLE-READ" in server.values():
            yield (
                "innodb_snapshot_isolation is on. A crawler that reads and then writes in one REPEATABLE READ "
                "transaction gets error 1020 if a batch has changed the row in between. "
                "Run such a crawler under READ COMMITTED, or have it retry."
            )
        if self._is_behind_proxysql:
            yield (
                "ProxySQL 2 ignores `SET wait_timeout`, so the rows of a batch stay locked if recrawl freezes. "
                "Connect recrawl to the server itself, or lower mysql-max_transaction_idle_time."
            )
        if server.get("wsrep_on") == "ON":
            yield (
                "This is a Galera node, and row locks do not reach other nodes: a crawler that writes on another node "
                "can lose a conflict with a batch. Point both at the same node."
            )

    def is_read_only(self, conn: sa.Connection) -> bool:
        return bool(set(conn.exec_driver_sql("SELECT @@read_only, @@innodb_read_only").one()) - {0, "OFF"})

    def scans_a_table(self, conn: sa.Connection, query: Query) -> bool:
        keyword = "EXPLAIN" if self.mariadb else "EXPLAIN FORMAT = TRADITIONAL"
        return any(step["type"] in ("ALL", "index") for step in explain(conn, query, keyword))

    def busy_threads(self, conn: sa.Connection) -> int:
        return int(conn.exec_driver_sql("SHOW GLOBAL STATUS LIKE 'Threads_running'").one()[1]) - 1

    def replica_lag(self, conn: sa.Connection) -> float | None:
        if self.mariadb:
            statement, column = "SHOW ALL REPLICAS STATUS", "Seconds_Behind_Master"
        elif self._knows_show_replica:
            statement, column = "SHOW REPLICA STATUS", "Seconds_Behind_Source"
        else:
            statement, column = "SHOW SLAVE STATUS", "Seconds_Behind_Master"
        lags = [channel[column] for channel in conn.exec_driver_sql(statement).mappings()]
        return None if not lags or None in lags else float(max(lags))

    def is_transactional(self, conn: sa.Connection, table: str, schema: str | None) -> bool:
        # SHOW CREATE TABLE leaves the engine out under some values of sql_mode.
        query = "SELECT engine FROM information_schema.tables WHERE table_schema = COALESCE(:schema, DATABASE())"
        engine = conn.scalar(sa.text(f"{query} AND table_name = :table"), {"schema": schema, "table": table})
        return (engine or "").lower() not in ("myisam", "aria", "memory", "mrg_myisam")

    def unordered_indexes(self, conn: sa.Connection, table: str, schema: str | None) -> set[str]:
        name = conn.dialect.identifier_preparer.format_table(sa.table(table, schema=schema))
        return {
            part["Key_name"]
            for part in conn.exec_driver_sql(f"SHOW INDEX FROM {name}").mappings()
            if part["Sub_part"]
            or part["Index_type"] != "BTREE"
            or not part["Column_name"]
            or part.get("Visible") == "NO"
            or part.get("Ignored") == "YES"
        }

    def lossy_text_columns(self, conn: sa.Connection, table: str, schema: str | None) -> dict[str, str]:
        name = conn.dialect.identifier_preparer.format_table(sa.table(table, schema=schema))
        columns = conn.exec_driver_sql(f"SHOW FULL COLUMNS FROM {name}").mappings()
        charsets = {column["Field"]: (column["Collation"] or "binary").partition("_")[0] for column in columns}
        return {column: charset for column, charset in charsets.items() if not charset.startswith(_LOSSLESS_CHARSETS)}

    def index_hint(self, index: str) -> str:
        """Left to itself, the optimizer may scan another index and lock rows outside the batch."""
        return "FORCE INDEX (`{}`)".format(index.replace("`", "``").replace("%", "%%"))

    def write_without_waiting(self, conn: sa.Connection, statement: sa.Executable) -> int:
        # As a session value, a time-out of 0 would break SKIP LOCKED.
        prefix = "SET STATEMENT innodb_lock_wait_timeout = 0 FOR " if self.can_refuse_to_wait else ""
        return conn.execute(statement, execution_options={PREFIX_OPTION: prefix}).rowcount

    def columns(self, conn: sa.Connection, query: Query, limit: int | None = None) -> list[Sequence[Value]]:
        # As one long text: PyMySQL takes ten times as long to read the same values as rows.
        source = sa.select(query.limit(limit).subquery()) if limit else query.order_by(None)
        ended = [part for column in source.selected_columns for part in (sa.func.coalesce(column, _EMPTY), _FIELD_END)]
        joined = sa.func.group_concat(sa.func.concat(*ended).op("SEPARATOR")(_EMPTY))
        count, text = conn.execute(source.with_only_columns(sa.func.count(), joined, maintain_column_froms=True)).one()
        fields = (text.decode(errors="replace") if isinstance(text, bytes) else text or "").split("\x1f")[:-1]
        width = len(source.selected_columns)
        if len(fields) == count * width:
            return [fields[place::width] for place in range(width)]
        return super().columns(conn, query, limit)  # a value holds the separator, or the text was cut

    def on_duplicate(self, key: Sequence[str], columns: Sequence[str]) -> str:
        if self.mariadb:
            return "ON DUPLICATE KEY UPDATE " + ", ".join(f"{column} = VALUES({column})" for column in columns)
        return "AS new ON DUPLICATE KEY UPDATE " + ", ".join(f"{column} = new.{column}" for column in columns)


def _refuse_unfit_server(version: str) -> None:
    for name, flaw in _UNFIT_SERVERS.items():
        if name in version:
            raise errors.MappingError(
                f"Server version {version} is {name}, {flaw}, so a batch could get in the crawler's way. "
                "Use MySQL, MariaDB or PostgreSQL."
            )


def _count_result(cursor: pymysql.cursors.SSCursor, say: Say) -> int:
    if not cursor.description:
        # For an UPDATE, the rows that it matched are only in the server's note: "Rows matched: 3  Changed: 0".
        note = re.search(rb"matched: (\d+)", cursor._result.message or b"")  # type: ignore[attr-defined]
        return int(note[1]) if note else cursor.rowcount
    if [column[0] for column in cursor.description] != ["Table", "Op", "Msg_type", "Msg_text"]:
        return show_rows(cursor, say)
    for table, _, level, text in cursor:  # OPTIMIZE TABLE and its like report an error as a row
        say((b"%s: %s: %s" % (level.upper(), table, text)).decode(errors="replace"))
        if level.lower() == b"error":
            raise errors.DatabaseError(f"{text.decode(errors='replace')}.")
    return 0


class _Connection(pymysql.Connection):
    def _create_ssl_ctx(self, given: ssl.SSLContext | None) -> ssl.SSLContext:
        """Opportunistic TLS verifies nothing, yet PyMySQL would load every system CA for it: 30 ms a connection.

        This method is not public, hence the upper bound on PyMySQL's version.
        """
        return given or Tls().context()
