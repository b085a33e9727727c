"""What a pause of some hosts covers, and which hosts of the same sites it does not."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from jobs.queue.tables.hosts import HostList
from jobs.queue.tables.url_reader import UrlPage
from jobs.queue.tables.urls import UrlTable

_SITE = re.compile(r"[^.]+\.(?:(?:ac|co|com|edu|go|gov|ne|net|or|org)\.[a-z]{2}|[^.]*[a-z][^.]*)$")


@dataclass
class Coverage:
    pending: int = 0
    skipped: int = 0
    other_hosts: Counter[str] = field(default_factory=Counter)  # of the same sites, with their rows of both kinds


def coverage(urls: UrlTable, hosts: HostList) -> Coverage:
    found, sites = Coverage(), set(map(site_of, hosts.names))
    endings = tuple(f".{site}" for site in sites)

    def count(pages: Iterable[UrlPage]) -> int:
        covered = 0
        for page in pages:
            are_covered = page.are_of(hosts)
            covered += sum(are_covered)
            others = (name for name, is_covered in zip(page.names, are_covered, strict=True) if not is_covered)
            found.other_hosts.update(name for name in others if name in sites or name.endswith(endings))
        return covered

    found.pending = count(urls.pending_pages())
    found.skipped = count(urls.skipped_pages()(None, urls.last_key()))
    return found


def site_of(name: str) -> str:
    """Guess the domain that a host belongs to: `shop.example` for `www.shop.example`, and likewise `shop.co.uk`."""
    site = _SITE.search(name := name.removeprefix("*."))
    return site[0] if site else name
