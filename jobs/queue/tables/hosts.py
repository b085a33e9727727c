"""Host names as the WHATWG URL standard gives them, which is what a Node crawler stores."""

import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

import ada_url

LONGEST_NAME = 253  # that DNS allows
_WILDCARD = "*."
_LONGEST_CACHED = 400  # characters, so that long text cannot fill the memory through a cache
_ORIGIN = re.compile(rf"https?://[^/\\?#\s]{{1,{_LONGEST_CACHED}}}(?=[/?#]|\Z)")
# A lower-case ASCII name with no port. The URL parser would return it unchanged, but take five times as long.
_PLAIN_ORIGIN = re.compile(r"(?P<scheme>https?:)//(?!.*xn--)(?P<name>(?:[a-z0-9-]+\.)*[a-z][a-z0-9-]*)")
_PORT = re.compile(r":([0-9]+)(?:[/?#]|\Z)")
_BARE_IPV6 = re.compile(r"[0-9a-fA-F.]*:[0-9a-fA-F.]*:[0-9a-fA-F:.]*")
_DEFAULT_PORTS = {"http:": 80, "https:": 443, "ws:": 80, "wss:": 443, "ftp:": 21}


class Host(NamedTuple):
    name: str
    port: int | None = None

    def __str__(self) -> str:
        return self.name if self.port is None else f"{self.name}:{self.port}"


def host_of_url(url: str) -> Host | None:
    """The URL's host, with the port that a fetch would use. None if the URL cannot be parsed."""
    origin = _ORIGIN.match(url)  # the part that many URLs share, so that the cache hits
    return _cached_origin(origin[0]) if origin else _parse_url(url)


def host_of_entry(text: str) -> Host | None:
    """A host as a list or a column holds it: a name, an address or an origin, with a port only if one is written."""
    return _cached_entry(text) if len(text) <= _LONGEST_CACHED else _parse_entry(text)


def _parse_url(url: str) -> Host | None:
    if (plain := _PLAIN_ORIGIN.fullmatch(url)) and len(plain["name"]) <= LONGEST_NAME:
        return Host(plain["name"], _DEFAULT_PORTS[plain["scheme"]])
    try:
        parsed = ada_url.URL(url)
    except ValueError:
        return None
    name = parsed.hostname.lower().removesuffix(".")
    if not 0 < len(name) <= LONGEST_NAME:
        return None
    port = parsed.port
    return Host(name, int(port) if port else _DEFAULT_PORTS.get(parsed.protocol))


def _parse_entry(text: str) -> Host | None:
    authority = text.strip().split("://", 1)[-1]
    if _BARE_IPV6.fullmatch(authority):
        authority = f"[{authority}]"
    host = _parse_url(f"http://{authority}")
    return host and Host(host.name, host.port if _PORT.search(authority) else None)


_cached_origin = lru_cache(maxsize=1 << 14)(_parse_url)
_cached_entry = lru_cache(maxsize=1 << 14)(_parse_entry)


def covering(host: Host, subdomains: bool) -> Iterator[tuple[str, int | None]]:
    """Every entry that would cover `host`."""
    for name in _covering_names(host.name, subdomains):
        yield from ((name, None), (name, host.port))


def _covering_names(name: str, subdomains: bool) -> Iterator[str]:
    yield name
    while name := name.partition(".")[2]:
        yield _WILDCARD + name
        if subdomains:
            yield name


class HostList:
    """Entries with the time at which each ends.

    An entry covers the host of that name, and with `subdomains` those under it too. `*.hot.example` covers the hosts
    under `hot.example` in any case.
    """

    def __init__(self, entries: Iterable[tuple[Host | None, datetime]], *, subdomains: bool) -> None:
        self._subdomains = subdomains
        self.ends: dict[tuple[str, int | None], datetime] = {}
        for host, end in entries:
            if host:
                self.ends[host] = max(end, self.ends.get(host, end))
        self.names = {name for name, _ in self.ends}
        self.covers_other_names = subdomains or any(name.startswith(_WILDCARD) for name in self.names)

    def __len__(self) -> int:
        return len(self.ends)

    def __contains__(self, host: Host) -> bool:
        return not self.ends.keys().isdisjoint(covering(host, self._subdomains))

    def covered_names(self, names: Iterable[str]) -> set[str]:
        """Find which of `names` are covered on some port. This is far quicker than asking about each host."""
        if not self.covers_other_names:
            return self.names.intersection(names)
        return {name for name in set(names) if not self.names.isdisjoint(_covering_names(name, self._subdomains))}

    def entry_for(self, host: Host) -> Host | None:
        """Find the entry that covers a host for the longest."""
        entries = (Host(*entry) for entry in covering(host, self._subdomains) if entry in self.ends)
        return max(entries, key=self.ends.__getitem__, default=None)

    def end_for(self, host: Host) -> datetime | None:
        entry = self.entry_for(host)
        return entry and self.ends[entry]
