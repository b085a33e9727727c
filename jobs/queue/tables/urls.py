"""The crawler's URL table, as the settings map it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

import sqlalchemy as sa

from config.settings import UrlTableSettings
from jobs.db.database import LONG_TIMEOUT, Database, retry_on_lock
from jobs.db.dialect import Column, explain
from jobs.db.key import Key, KeyIndex
from jobs.db.table import Table, split_name
from jobs.errors import MappingError
from jobs.queue.tables.host_index import HostIndex
from jobs.queue.tables.hosts import HostList
from jobs.queue.tables.release import release_change, release_write, verify_release
from jobs.queue.tables.statuses import Status, Statuses
from jobs.queue.tables.url_reader import UrlPage, UrlReader, error_text, users_url
from jobs.sweep.change import Change, WriteStatement, users_condition, without_index
from jobs.sweep.pages import Pager


class KeysByState(NamedTuple):
    """The keys that are in none of these are finished."""

    skipped: set[Key]
    pending: set[Key]
    other: set[Key]  # in a status that the settings do not name
    gone: set[Key]


class UrlTable:
    """The plain reset needs only the status column. Whatever needs more asks for it, and gets a MappingError."""

    def __init__(
        self, database: Database, settings: UrlTableSettings, *, needs_urls: bool = False, needs_errors: bool = False
    ) -> None:
        """`needs_urls` has pages read the URL column even if there is a host column."""
        self.database, self._settings = database, settings
        self._needs_urls, self._needs_errors = needs_urls, needs_errors
        with database.connect() as conn:
            self.table = table = Table.named_by(database, conn, settings.urls_table, "urls_table")
            self.status = table.column(settings.urls_status_column, "urls_status_column")
            self.usable_key = table.find_key(conn, without=self.status)
        self.statuses = Statuses(table, self.status, settings)
        self.in_scope = users_condition(settings.urls_where)
        self.matches = sa.and_(self.statuses.is_skipped, self.in_scope)
        self._write = release_write(table, self.statuses, self.usable_key, settings)
        host = settings.urls_host_column
        self.host_column = table.column(host, "urls_host_column") if host else None
        error = settings.urls_error_column
        self._error_column = table.column(error, "urls_error_column") if error else None
        # A wrong name is refused even while nothing uses it.
        if "urls_url_column" in settings.model_fields_set and not settings.urls_url_sql:
            table.column(settings.urls_url_column, "urls_url_column")

    @cached_property
    def url_column(self) -> Column:
        if expression := self._settings.urls_url_sql:
            return users_url(expression)
        return self.table.column(self._settings.urls_url_column, "urls_url_column")

    @property
    def key(self) -> KeyIndex:
        if self.usable_key is None:
            raise MappingError(
                "RECRAWL_URLS_TABLE: cooldowns, retry policies and commands on single URLs need a key to find rows by, "
                f"and there is no usable one. {self.table.key_remedy}"
            )
        return self.usable_key

    @cached_property
    def release(self) -> Change:
        """Skipped to pending, as the sweep takes it."""
        return release_change(self.table, self.key, self.statuses, self.in_scope, self._write)

    @cached_property
    def host_index(self) -> HostIndex | None:
        return None if self.host_column is None else HostIndex.find(self.table, self.host_column)

    def reader(self) -> UrlReader:
        """The reader of URLs and hosts. Raises MappingError if the table lacks a column or a key that it needs."""
        url = self.url_column if self._needs_urls or self.host_column is None else None
        error = error_text(self._error_column, self.status) if self._needs_errors else None
        return UrlReader(self.table, self.key, url=url, host=self.host_column, error=error)

    @property
    def has_hosts(self) -> bool:
        """Whether there is a `reader`."""
        with suppress(MappingError):
            return bool(self.reader())
        return False

    def verify(self) -> None:
        """The checks of the mapping that need the server's opinion."""
        verify_release(self.table, self.status, self._settings)
        self.statuses.refuse_unfit_defaults()

    def warnings(self) -> Iterator[str]:
        """Settings that may be right, but probably are not."""
        return self.statuses.warnings()

    def verify_grants(self) -> None:
        self.table.require_policy("UPDATE")
        with self.database.connect() as conn:
            explain(conn, self.database.dialect.locking(sa.select(self.status).where(sa.false())))
            explain(conn, WriteStatement(self.table, self._write, sa.literal_column("1 = 0")))

    def last_key(self) -> Key | None:
        return Pager(self.table, self.key, self.matches).last_key()

    def skipped_pages(self, hosts: HostList | None = None) -> Callable[[Key | None, Key], Iterator[UrlPage]]:
        """A function that reads the skipped rows in (after, upto]. A page may be empty, so that it never takes long.

        Given `hosts`, it passes over other hosts' rows if an index allows that.
        """
        if hosts is not None and self.host_index and (of_hosts := self.host_index.rows_of(hosts)) is not None:
            return partial(self.reader().pages, of_hosts & without_index(self.matches), None)
        return partial(self.reader().pages, self.matches, self.release.ordered_index)

    def pending_pages(self) -> Iterator[UrlPage]:
        last_key = Pager(self.table, self.key, sa.true()).last_key()
        return self.reader().pages(self.statuses.is_pending & self.in_scope, None, None, last_key)

    def pages_of_every_row(self) -> Iterator[UrlPage]:
        return self.reader().pages(sa.true(), None, None, self.last_key())

    def read(self, keys: Sequence[Key]) -> UrlPage:
        return self.reader().read(keys)

    def reread(self, keys: Sequence[Key]) -> UrlPage:
        """Read those of `keys` that are still skipped."""
        return self.reader().read(keys, self.release.still_matches)

    def urls_of(self, keys: Sequence[Key]) -> Iterator[tuple[Key, str]]:
        return UrlReader(self.table, self.key, url=self.url_column, host=None).urls(keys)

    def release_all(self, conn: sa.Connection) -> int:
        """The cron line's statement."""
        self.table.require_policy("UPDATE")
        return conn.execute(WriteStatement(self.table, self._write, self.matches)).rowcount

    def as_a_statement(self) -> str:
        """Write the single UPDATE that gives the plain reset's result, for a person to read."""
        settings, quote = self._settings, self.database.engine.dialect.identifier_preparer.quote
        column, skipped = quote(settings.urls_status_column), self.statuses.skipped
        values = [_literal(status) for status in skipped if status is not None]
        tests = [f"{column} IN ({', '.join(values)})" if values[1:] else f"{column} = {values[0]}"] if values else []
        tests += [f"{column} IS NULL"] * (None in skipped)
        condition = " OR ".join(tests)
        if settings.urls_where:
            condition = f"{f'({condition})' if tests[1:] else condition} AND ({settings.urls_where})"
        assignments = filter(None, [settings.urls_set, f"{column} = {_literal(self.statuses.pending)}"])
        table = ".".join(map(quote, filter(None, split_name(settings.urls_table, None))))
        return f"UPDATE {table} SET {', '.join(assignments)} WHERE {condition}"

    def count_matching(self) -> int:
        query = sa.select(sa.func.count()).select_from(self.table.clause).where(self.matches)
        with self.database.long_read() as conn:
            return conn.execute(query).scalar_one()

    def count(self, *, timeout: float = LONG_TIMEOUT) -> dict[str, int]:
        """Rows by state, in one scan."""
        states = {"pending": self.statuses.is_pending, "skipped": self.statuses.is_skipped}
        if self.statuses.knows_visited and not self.statuses.visited_is_skipped_too:
            states["visited"] = self.statuses.is_visited
        counts = [sa.func.count(sa.case((condition, 1))) for condition in states.values()]
        with self.database.long_read(timeout) as conn:
            total, *found = conn.execute(sa.select(sa.func.count(), *counts).where(self.in_scope)).one()
        return dict(zip(states, found, strict=True)) | {"other": total - sum(found)}

    def states_of(self, keys: Sequence[Key]) -> KeysByState:
        if not keys:
            return KeysByState(set(), set(), set(), set())
        self.statuses.require_visited()
        tests = (self.statuses.is_visited, self.statuses.is_skipped, self.statuses.is_pending)
        places = [sa.literal_column(str(place), sa.Integer) for place in range(len(tests) + 1)]
        place_of_row = sa.case(*zip(tests, places, strict=False), else_=places[-1])
        page = Pager(self.table, self.key, sa.true(), None, [place_of_row]).read(keys)
        groups: list[set[Key]] = [set() for _ in places]
        for key, place in zip(page.keys, page.columns[0], strict=True):
            groups[int(place)].add(key)
        _, skipped, pending, other = groups
        return KeysByState(skipped, pending, other, gone=set(keys).difference(page.keys))

    def newest_keys(self, count: int) -> list[int]:
        """The highest values of an integer key. None is negative."""
        [column] = self.key.columns
        query = self.table.select(self.key.name, column).where(column >= 0).order_by(column.desc()).limit(count)

        def read() -> list[int]:
            with self.database.connect() as conn:
                return list(conn.scalars(query))

        return retry_on_lock(read)


def _literal(status: Status) -> str:
    return str(sa.literal(status).compile(compile_kwargs={"literal_binds": True}))
