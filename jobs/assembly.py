"""Makes the database, the store and the rest from the settings. Each is given only what it needs."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from config.errors import SettingsError
from config.retry_rules import Rules
from config.secrets import mask_logins, masker
from config.settings import Settings
from config.times import utc_now
from jobs.db.database import LOCK_PATIENCE, Database
from jobs.db.liveness import Liveness
from jobs.db.table import find_table, split_name
from jobs.errors import Denied, MappingError, NoSuchTable
from jobs.queue.crawl_queue import CrawlQueue
from jobs.queue.tables.cooldowns import CooldownTable
from jobs.queue.tables.urls import UrlTable
from jobs.run.listener import Listener
from jobs.run.runner import Runner
from jobs.run.stop import Stop
from jobs.state.job_states import read_snapshot
from jobs.state.schema import VERSION_TABLE
from jobs.state.store import StateStore
from jobs.state.tables import State
from jobs.sweep.throttle import Throttles

_FROZEN_AFTER = 5  # seconds for which a frozen process can keep a batch's rows locked


class Assembly:
    """Making one needs no database. The first use connects."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        timeout, lease = settings.database_timeout.total_seconds(), settings.lease_duration.total_seconds()
        # Between two signs of progress, a job may wait for a free connection, a new one, a reply and a lock.
        self.liveness = Liveness(allowance=4 * timeout + LOCK_PATIENCE)
        self.database = Database(
            settings.connection,
            timeout=timeout,
            frozen_after=min(_FROZEN_AFTER, math.ceil(lease)),
            max_connections=settings.database_max_connections,
            liveness=self.liveness,
            mask=lambda text: mask_logins(masker(settings, {})(text)),
        )
        self._replica = None
        if url := settings.throttle_replica_url:
            self._replica = Database(
                lambda: replace(url, password=url.password or settings.connection().password), timeout=min(timeout, 5)
            )
        self.throttles = Throttles(settings, self.database, self._replica)
        self.store = StateStore(
            self.database,
            is_enabled=settings.state_enabled,
            find_schema=self._state_schema,
            find_queue_name=self._queue_name,
        )

    def queue(self, rules: Rules | None = None) -> CrawlQueue:
        """The rules may be read again while a daemon runs, so each list of jobs gets a `CrawlQueue` of its own."""
        return CrawlQueue(
            self.settings, rules or Rules(), database=self.database, store=self.store, throttles=self.throttles
        )

    def check_database_kind(self) -> None:
        """Refuse a missing driver, and settings that this kind of database cannot follow. It does not connect."""
        if self.database.dialect.driver != "sqlite":
            return
        if self.settings.state_schema:
            raise SettingsError("RECRAWL_STATE_SCHEMA: SQLite has no schemas. Unset it.")
        if self.settings.throttle_max_threads:
            raise SettingsError("RECRAWL_THROTTLE_MAX_THREADS: SQLite has no server whose load we could see. Unset it.")

    def close(self) -> None:
        self.store.close()
        for database in filter(None, (self.database, self._replica)):
            database.close()

    def readable_state(self) -> State:
        """Our tables, for reading. While the mapping is wrong, it gives what was stored under the table's name."""
        try:
            return self.store.for_reading()
        except MappingError:
            return self.store.for_reading(split_name(self.settings.urls_table, None)[1])

    def urls(self) -> UrlTable:
        return self.queue().open_urls()

    def cooldowns(self) -> CooldownTable:
        return self.queue().open_cooldowns()

    def runner(self, listener: Listener, stop: Stop, clock: Callable[[], datetime] = utc_now) -> Runner:
        return Runner(
            self.database, self.store, self.settings, liveness=self.liveness, listener=listener, stop=stop, clock=clock
        )

    def _state_schema(self) -> str | None:
        return self.settings.state_schema or split_name(self.settings.urls_table, self.database.url.schema)[0]

    def _queue_name(self) -> str:
        """The name under which our tables know the queue: its table's, with the schema unless that is ours too."""
        schema, name = split_name(self.settings.urls_table, self.database.url.schema)
        try:
            with self.database.connect() as conn:
                schema, name = find_table(self.database, conn, self.settings.urls_table, "urls_table")
                dialect, default = self.database.dialect, conn.dialect.default_schema_name
                schema = schema or dialect.schema_of(conn, name) or default
                ours = self._state_schema() or dialect.schema_of(conn, VERSION_TABLE) or default
                return name if schema == ours else f"{schema}.{name}"
        except MappingError:
            # The table has gone, or is not needed. The other jobs go on under the name that our tables know.
            default = self.database.engine.dialect.default_schema_name
            qualified = f"{schema or default}.{name}"
            names = [name, qualified] if (schema or default) == (self._state_schema() or default) else [qualified, name]
            known = next(filter(self._has_served, [*names, f"public.{name}"]), None)
            if self.settings.has_queue_jobs and not known:
                raise
            return known or names[0]

    def _has_served(self, queue: str) -> bool:
        state = State(self.database, self._state_schema(), queue)
        with suppress(NoSuchTable, Denied), self.database.connect() as conn:
            return any(job.scheduled_since for job in read_snapshot(state, conn).ours.values())
        return False
