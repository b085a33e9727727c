"""A crawler's queue as the settings describe it: its tables, and all that may hold its URLs back."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime

from config.errors import SettingsError
from config.retry_rules import Rules
from config.settings import Settings
from config.times import EPOCH, to_ms, utc_now
from jobs.db.catalogue import Catalogue, read_catalogue
from jobs.db.database import Database
from jobs.db.footprint import Footprint, Tracer
from jobs.db.table import split_name
from jobs.errors import MigrationDue
from jobs.queue.ledger.hosts import read_paused_hosts
from jobs.queue.policy.limits import Policy
from jobs.queue.tables.cooldowns import CooldownTable
from jobs.queue.tables.hosts import Host, HostList
from jobs.queue.tables.urls import UrlTable
from jobs.state.job_states import read_pause
from jobs.state.runs import last_complete_run
from jobs.state.snapshot import RESET
from jobs.state.store import StateStore
from jobs.state.tables import State
from jobs.sweep.change import Change
from jobs.sweep.throttle import Throttles

_FREE_READING = 0.25  # seconds


class HostHolds:
    """The hosts that are cooling, and those that are paused. A run reads both again for each batch."""

    def __init__(self, read_cooling: Callable[[], HostList], read_paused: Callable[[], HostList]) -> None:
        self._read_cooling, self._read_paused = read_cooling, read_paused
        self._began, self._spent = time.monotonic(), 0.0
        self.refresh()  # A list that cannot be read fails the run, even one with nothing to release.

    def refresh(self) -> "HostHolds":
        """Read both again. The cooldowns may be very many, so reading them gets at most 5% of the time."""
        self.paused, started = self._read_paused(), time.monotonic()
        if self._spent < _FREE_READING + (started - self._began) / 20:
            self.cooling = self._read_cooling()
            self._spent += time.monotonic() - started
        return self


class CrawlQueue:
    """It opens the crawler's tables anew for each use, so that a daemon follows changes to them."""

    def __init__(
        self, settings: Settings, rules: Rules, *, database: Database, store: StateStore, throttles: Throttles
    ) -> None:
        self.settings, self.policy = settings, Policy(settings, rules)
        self.database, self.store, self.throttles = database, store, throttles

    def open_urls(self, *, with_errors: bool = False) -> UrlTable:
        return UrlTable(
            self.database,
            self.settings,
            needs_urls=self.settings.tracks_retries,
            needs_errors=with_errors or self.policy.needs_errors,
        )

    def verified_urls(self, *, with_errors: bool = False) -> UrlTable:
        """Open the URL table, and refuse a mapping that does not fit it or that lacks what the rules need."""
        urls = self.open_urls(with_errors=with_errors)
        if self.settings.cooldown_enabled or self.settings.tracks_retries:
            urls.reader()
        if self.settings.tracks_retries:
            urls.statuses.require_visited()
        urls.verify()
        return urls

    def open_cooldowns(self) -> CooldownTable:
        if not self.settings.cooldown_enabled:
            raise SettingsError("RECRAWL_COOLDOWN_ENABLED: cooldowns are off. Set it to true to use them.")
        return CooldownTable(self.database, self.settings)

    def verify_cooldowns(self) -> None:
        if self.settings.cooldown_enabled:
            self.open_cooldowns().verify()

    def host_list(self, hosts: Iterable[Host | None]) -> HostList:
        """Make a list of the hosts that `--host` names."""
        return HostList(((host, EPOCH) for host in hosts), subdomains=self.settings.cooldown_subdomains)

    def host_holds(self, clock: Callable[[], datetime]) -> HostHolds:
        cooldowns = self.open_cooldowns() if self.settings.cooldown_enabled else None
        state, nobody = self._state_if_readable(), self.host_list(())
        subdomains = self.settings.cooldown_subdomains
        return HostHolds(
            read_cooling=lambda: cooldowns.active(clock()) if cooldowns else nobody,
            read_paused=lambda: read_paused_hosts(state, clock(), subdomains=subdomains) if state else nobody,
        )

    def reset_paused_until(self) -> int:
        """The end of the reset's pause in milliseconds, or 0."""
        if (state := self._state_if_readable()) is None:
            return 0
        with state.database.connect() as conn:
            return to_ms(read_pause(state, conn, RESET) or EPOCH)

    def held_urls_in(self, footprint: Footprint) -> Change | None:
        """Give the skipped URLs, if `footprint` has their table and some can be held, or were at the last reset."""
        if not footprint.overlaps(Footprint(frozenset([_bare_name(self.settings.urls_table)]))):
            return None
        can_hold = self.settings.has_retry_policy or self.settings.cooldown_enabled or self.host_holds(utc_now).paused
        return self.open_urls().release if can_hold or self._last_reset_held_any() else None

    def reset_footprint(self) -> Footprint:
        settings, tracer = self.settings, self._tracer()
        footprint = tracer.of_tables([_bare_name(settings.urls_table)], {"update"})
        if settings.cooldown_enabled:
            footprint |= tracer.of_tables([_bare_name(settings.cooldown_table)])
        fragments = (settings.urls_where, settings.urls_set, settings.urls_url_sql)
        return footprint | tracer.of_text(" ".join(filter(None, fragments))) | Footprint(changes_rows=True)

    def cooldown_footprint(self) -> Footprint:
        footprint = self._tracer().of_tables([_bare_name(self.settings.cooldown_table)], {"update", "delete"})
        footprint |= Footprint(changes_rows=True)
        return footprint | self.reset_footprint() if self.settings.cooldown_requeue else footprint

    def _tracer(self) -> Tracer:
        """What a trigger or a view leads to matters only to SQL jobs, so without any it is not looked up."""
        schemas = [(split_name(self.settings.urls_table, None)[0] or "").casefold()]
        return Tracer(read_catalogue(self.database, schemas) if self.settings.sql_jobs else Catalogue())

    def _last_reset_held_any(self) -> bool:
        if (state := self._state_if_readable()) is None:
            return False
        with state.database.connect() as conn:
            last = last_complete_run(state, conn, RESET)
        return last is not None and last.counts.held.total() > 0

    def _state_if_readable(self) -> State | None:
        """`check` and a plain dry run also work while a migration is due."""
        with suppress(MigrationDue):
            return self.store.for_reading()
        return None


def _bare_name(table: str) -> str:
    return split_name(table, None)[1].casefold()
