"""Reading URLs and their hosts. The memory that a page takes is bounded, however long its URLs are."""

import zlib
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import sqlalchemy as sa

from jobs.db.dialect import Column, Condition, SqlType, Value
from jobs.db.key import Key, KeyIndex, is_binary
from jobs.db.table import Table, as_text
from jobs.queue.tables.hosts import Host, HostList, host_of_entry, host_of_url
from jobs.sweep.pages import Page, Pager

_LONGEST_IN_A_PAGE = 1000  # characters
_LONG_URLS_AT_ONCE = 32


class UrlPage(NamedTuple):
    """Rows in key order, as a list for each column."""

    keys: list[Key]
    names: list[str]  # of their hosts. It is empty text for a URL that has no readable host.
    ports: list[int | None]
    url_crcs: list[int]  # 0 if the URL column is not read
    errors: list[str]  # empty if they are not read

    @classmethod
    def of(cls, keys: list[Key], hosts: list[Host | None], url_crcs: list[int], errors: list[str]) -> "UrlPage":
        names, ports = [host.name if host else "" for host in hosts], [host and host.port for host in hosts]
        return cls(keys, names, ports, url_crcs, errors)

    @classmethod
    def empty(cls) -> "UrlPage":
        return cls([], [], [], [], [])

    @property
    def hosts(self) -> list[Host | None]:
        return [Host(name, port) if name else None for name, port in zip(self.names, self.ports, strict=True)]

    def extend(self, other: "UrlPage") -> None:
        columns: zip[tuple[list[Value], list[Value]]] = zip(self, other, strict=True)
        for column, more in columns:
            column += more

    def only(self, wanted: Sequence[bool]) -> "UrlPage":
        return UrlPage._make(list(compress(column, wanted)) for column in self)

    def are_of(self, hosts: HostList) -> list[bool]:
        """For each row, whether `hosts` cover its host."""
        names, rows = hosts.covered_names(self.names), zip(self.names, self.ports, strict=True)
        return [name in names and Host(name, port) in hosts for name, port in rows]

    def of_hosts(self, hosts: HostList) -> "UrlPage":
        return self.only(self.are_of(hosts))


def users_url(text: str) -> Column:
    """The line break ends a trailing comment."""
    return sa.literal_column(f"({text}\n)", sa.Text)


def error_text(error: Column | None, status: Column) -> Column:
    """The start of a row's own error, or else its status."""
    if error is None:
        return sa.cast(status, sa.String)
    start = sa.func.substr(sa.cast(error, sa.String), 1, _LONGEST_IN_A_PAGE)
    return sa.func.coalesce(sa.func.nullif(start, sa.literal_column("''")), sa.cast(status, sa.String), type_=sa.String)


class UrlReader:
    def __init__(
        self, table: Table, key: KeyIndex, *, url: Column | None, host: Column | None, error: Column | None = None
    ) -> None:
        """It needs `url` or `host`. Without a `host` column, hosts are taken from the URLs."""
        self._table, self._key, self._url, self._host, self._error = table, key, url, host, error
        starts = [self._start_of(column) for column in (host, url) if column is not None]
        self._columns = starts if error is None else [error, *starts]

    def pages(self, condition: Condition, ordered_index: str | None, after: Key | None, upto: Key) -> Iterator[UrlPage]:
        pager = Pager(self._table, self._key, condition, ordered_index, self._columns)
        return map(self._parsed, pager.pages(after, upto))

    def read(self, keys: Sequence[Key], *conditions: Condition) -> UrlPage:
        return self._parsed(self._read(self._columns, keys, *conditions))

    def urls(self, keys: Sequence[Key]) -> Iterator[tuple[Key, str]]:
        """Read the URL of each of `keys` whose row exists."""
        for start in range(0, len(keys), self._key.longest_list):
            page = self._read(self._columns[-1:], keys[start : start + self._key.longest_list])
            yield from zip(page.keys, (url for urls in self._whole_urls(page) for url in urls), strict=True)

    def _read(self, columns: Sequence[Column], keys: Sequence[Key], *conditions: Condition) -> Page:
        return Pager(self._table, self._key, sa.true(), None, columns).read(keys, *conditions)

    def _start_of(self, column: Column) -> Column:
        kind = self._type_of(column)
        is_text = isinstance(kind, sa.String) or is_binary(kind)
        may_be_long = is_text and (getattr(kind, "length", None) or _LONGEST_IN_A_PAGE) >= _LONGEST_IN_A_PAGE
        if may_be_long or not self._table.dialect.enforces_types:
            return sa.func.substr(column, 1, _LONGEST_IN_A_PAGE, type_=column.type)
        return column

    def _type_of(self, column: Column) -> SqlType:
        return self._table.type_of(column) if self._table.source.c.contains_column(column) else column.type

    def _parsed(self, page: Page) -> UrlPage:
        errors = [""] * len(page.keys) if self._error is None else _texts(page.columns[0])
        if self._url is None:
            return UrlPage.of(page.keys, self._listed_hosts(page), [0] * len(page.keys), errors)
        hosts: list[Host | None] = []
        crcs: list[int] = []
        for urls in self._whole_urls(page):
            crcs += map(zlib.crc32, map(str.encode, urls))
            if self._host is None:
                hosts += map(host_of_url, urls)
        return UrlPage.of(page.keys, hosts if self._host is None else self._listed_hosts(page), crcs, errors)

    def _listed_hosts(self, page: Page) -> list[Host | None]:
        return list(map(host_of_entry, _texts(page.columns[0 if self._error is None else 1])))

    def _whole_urls(self, page: Page) -> Iterator[list[str]]:
        """The page's URLs, a group at a time. Those that may have been cut short are read again."""
        assert self._url is not None
        starts = page.columns[-1]
        # A binary column is cut in bytes, of which a character takes up to four.
        cut_at = _LONGEST_IN_A_PAGE // (4 if is_binary(self._type_of(self._url)) else 1)
        if self._columns[-1] is self._url or max(map(len, filter(None, starts)), default=0) < cut_at:
            yield _texts(starts)
            return
        for first in range(0, len(starts), _LONG_URLS_AT_ONCE):
            rows = slice(first, first + _LONG_URLS_AT_ONCE)
            group = dict(zip(page.keys[rows], starts[rows], strict=True))
            if cut := [key for key, start in group.items() if start and len(start) >= cut_at]:
                whole = self._read([self._url], cut)
                group.update(zip(whole.keys, whole.columns[0], strict=True))
            yield _texts([group[key] for key in page.keys[rows]])


def _texts(values: list[Value]) -> list[str]:
    return values if set(map(type, values)) == {str} else list(map(as_text, values))
