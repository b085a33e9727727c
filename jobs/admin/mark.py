"""`recrawl mark`: setting rows' status by hand. It goes through the sweep, so it never waits on the crawler."""

from collections.abc import Callable, Iterator, Sequence
from decimal import InvalidOperation
from functools import partial
from typing import Literal

import sqlalchemy as sa

from config.errors import UsageError
from config.fragments import check_condition
from config.schedule import Schedule
from jobs.db.dialect import Condition
from jobs.db.key import Key
from jobs.queue.crawl_queue import CrawlQueue
from jobs.queue.ledger.bulk import IdSet, chunks
from jobs.queue.ledger.urls import FailedUrls, add_correction, read_releases
from jobs.queue.tables.hosts import HostList
from jobs.queue.tables.release import ask_for_a_plan
from jobs.queue.tables.urls import UrlTable
from jobs.result import TryResult
from jobs.run.context import RunContext
from jobs.run.job import Job
from jobs.sweep.change import Change, Update, users_condition
from jobs.sweep.loop import sweep
from jobs.sweep.pages import Pager
from jobs.sweep.selection import EveryRow, ListedRows, Remember

Status = Literal["visited", "skipped"]


class MarkJob(Job):
    """Make one with `by_keys`, `by_hosts` or `by_condition`. It is run by hand, and is not in history."""

    name = "mark"

    def __init__(
        self,
        queue: CrawlQueue,
        urls: UrlTable,
        status: Status,
        condition: Condition,
        *,
        key_pages: Callable[[], Iterator[Sequence[Key]]] | None = None,
        takes_back: bool = False,
    ) -> None:
        """It marks the rows that meet `condition`, among `key_pages` if those are given.

        With `takes_back`, a release of such a row is withdrawn, so that it does not count as having failed.
        """
        if urls.statuses.visited_is_skipped_too:
            raise UsageError(
                "Finished and skipped rows have the same status here, so a status cannot mark one. Use SQL."
            )
        value = (urls.statuses.require_visited() if status == "visited" else urls.statuses.skipped)[0]
        urls.verify()
        self.schedule = Schedule("off", queue.settings.timezone)
        self.missing: list[str] = []  # the keys that no row has
        self._queue, self._urls, self._key_pages, self._takes_back = queue, urls, key_pages, takes_back
        write = Update({urls.status.name: value})
        self._change = Change(table=urls.table, key=urls.key, condition=condition & urls.in_scope, write=write)

    @classmethod
    def by_keys(cls, queue: CrawlQueue, status: Status, texts: Sequence[str]) -> "MarkJob":
        """Mark rows as the crawler would. A released URL that is marked skipped has failed again."""
        urls = queue.open_urls()
        typed = {_parse_key(urls, text): text for text in texts}
        pages = partial(chunks, sorted(typed), urls.key.longest_list)
        job = cls(queue, urls, status, sa.true(), key_pages=pages)
        job.missing = [typed[key] for keys in pages() for key in _keys_without_a_row(urls, keys)]
        return job

    @classmethod
    def by_hosts(cls, queue: CrawlQueue, hosts: HostList) -> "MarkJob":
        """Take these hosts' pending URLs back to skipped."""
        urls = queue.open_urls()
        urls.reader()

        def pages() -> Iterator[Sequence[Key]]:
            return (page.of_hosts(hosts).keys for page in urls.pending_pages())

        return cls(queue, urls, "skipped", urls.statuses.is_pending, key_pages=pages, takes_back=True)

    @classmethod
    def by_condition(cls, queue: CrawlQueue, status: Status, text: str) -> "MarkJob":
        """Mark the rows that meet the user's condition, and that do not have that status yet."""
        urls = queue.open_urls()
        try:
            check_condition(text, urls.table.name, queue.database.url.family)
        except ValueError as error:
            raise UsageError(f"--where: {error}") from None
        ask_for_a_plan(urls.table, "--where", sa.select(urls.status).where(users_condition(text)))
        has_it = urls.statuses.is_visited if status == "visited" else urls.statuses.is_skipped
        lacks_it = sa.Grouping(has_it).bool_op("IS NOT")(sa.literal_column("TRUE"))
        return cls(queue, urls, status, users_condition(text) & lacks_it, takes_back=status == "skipped")

    def rows_to_do(self) -> int:
        if self._key_pages:
            return sum(map(len, self._key_pages()))
        query = sa.select(sa.func.count()).select_from(self._urls.table.clause).where(self._change.condition)
        with self._urls.database.long_read() as conn:
            return conn.execute(query).scalar_one()

    def run(self, ctx: RunContext) -> TryResult:
        change, remember = self._change, self._withdrawal() if self._takes_back and not ctx.is_dry_run else None
        selection = EveryRow(change, remember)
        if self._key_pages:
            pages = self._key_pages()
            if ctx.is_dry_run:  # It counts a batch's keys, so those without a row must not be among them.
                pages = (selection.batch_again(keys).keys for keys in pages if keys)
            return sweep(ctx, self._queue.throttles, change, ListedRows(pages, selection))
        return sweep(ctx, self._queue.throttles, change, selection)

    def _withdrawal(self) -> Remember | None:
        """Make what each batch calls to withdraw its rows' open releases. None if no release is open."""
        state, open_ids = self._queue.store.for_reading(), IdSet()
        ids_of = FailedUrls(state, self._urls.key).ids
        for _, release in read_releases(state):
            if self._urls.key.fits(release.keys[0]):
                open_ids.add(ids_of(release.keys))

        def withdraw(conn: sa.Connection, keys: Sequence[Key]) -> None:
            ids = ids_of(keys)
            are_open = open_ids.among(ids)
            released = [key for key, key_id in zip(keys, ids, strict=True) if key_id in are_open]
            add_correction(state, conn, "taken back", released)

        return withdraw if open_ids else None


def _parse_key(urls: UrlTable, text: str) -> Key:
    index = urls.key
    try:
        return index.parse(text)
    except (ValueError, InvalidOperation):
        kinds = zip(index.names, index.types, strict=True)
        columns = ", ".join(f"{name} ({type(kind).__name__})" for name, kind in kinds)
        raise UsageError(f"`{text}` is not a key of `{urls.table.name}`. Give a value for: {columns}.") from None


def _keys_without_a_row(urls: UrlTable, keys: Sequence[Key]) -> list[Key]:
    pager = Pager(urls.table, urls.key, sa.true())
    found = set(pager.read(keys, urls.in_scope).keys)
    unseen = [key for key in keys if key not in found]
    # The server may spell a key of text in another way, as under a collation that ignores case.
    return unseen if urls.key.is_integer else [key for key in unseen if not pager.read([key], urls.in_scope).keys]
