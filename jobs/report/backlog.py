"""The URLs that are skipped at this moment, by host and by kind of error. It takes one pass over them."""

import re
from collections import Counter
from dataclasses import dataclass, field

from jobs.queue.tables.urls import UrlTable

_LONGEST_KIND = 80  # characters
_MOST_KINDS = 1000
_OTHER_KINDS = "(others)"
# What differs between two errors of one kind: a URL, a host or an address, and any number but an HTTP status.
_PARTICULARS = re.compile(r"\w+://\S+|\b[a-z0-9-]+(?:\.[a-z0-9-]+)+\b(?::\d+)?|\b0x\w+|\d{4,}")


@dataclass(frozen=True)
class Backlog:
    by_host: Counter[str] = field(default_factory=Counter)  # under "" are the URLs that have no readable host
    by_error: Counter[str] = field(default_factory=Counter)


def read_backlog(urls: UrlTable) -> Backlog:
    backlog, last = Backlog(), urls.last_key()
    for page in urls.skipped_pages()(None, last) if last is not None else ():
        backlog.by_host.update(page.names)
        for error, count in Counter(page.errors).items():
            kind = kind_of(error)
            has_room = kind in backlog.by_error or len(backlog.by_error) < _MOST_KINDS
            backlog.by_error[kind if has_room else _OTHER_KINDS] += count
    return backlog


def kind_of(error: str) -> str:
    first_line = error.strip().partition("\n")[0]
    return _PARTICULARS.sub("...", first_line[: 2 * _LONGEST_KIND]).strip()[:_LONGEST_KIND]
