"""The crawler's cooldown list. A host may have several rows; it is cooling until the latest of them ends."""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from typing import NamedTuple

import sqlalchemy as sa
import structlog

from config.settings import DEFAULT_COOLDOWN_TABLE, CooldownSettings, Settings
from jobs.db.catalogue import read_catalogue
from jobs.db.database import Database, retry_on_lock
from jobs.db.dialect import Condition, Value, explain
from jobs.db.key import Key
from jobs.db.table import Table, as_text, split_name
from jobs.errors import MappingError
from jobs.queue.tables.cooldown_time import FOR_EVER, CooldownTime, UnreadableTime
from jobs.queue.tables.hosts import Host, HostList, host_of_entry
from jobs.sweep.change import Change, Delete, Update, WriteStatement

log = structlog.get_logger()

_A_FEW_STRAYS = 2  # unreadable rows. Expiry never removes them, so in the end they are all that is left.
_BOOKKEEPING_COLUMN = re.compile(r"(?i)(created|updated|inserted|modified)(_?(at|on))?")


class Entry(NamedTuple):
    key: Key | None
    stored_host: Value
    stored_time: Value
    end: datetime
    problem: UnreadableTime | None = None  # then the host is held until someone corrects the row

    @property
    def host(self) -> Host | None:
        return host_of_entry(as_text(self.stored_host))


def default_table(settings: CooldownSettings, schema: str | None) -> sa.Table | None:
    """The table that `migrate` creates for a crawler that has none, if the settings keep its names."""
    names = (settings.cooldown_table, settings.cooldown_host_column, settings.cooldown_time_column)
    if not settings.cooldown_enabled or names != (DEFAULT_COOLDOWN_TABLE, "domain", "cooldown_until"):
        return None
    time_type = sa.DateTime(timezone=True) if settings.cooldown_time_format == "datetime" else sa.BigInteger()
    return sa.Table(
        DEFAULT_COOLDOWN_TABLE,
        sa.MetaData(schema=schema),
        sa.Column("domain", sa.String(300), primary_key=True),
        sa.Column("cooldown_until", time_type),
    )


class CooldownTable:
    def __init__(self, database: Database, settings: Settings) -> None:
        self.database, self.subdomains, self._settings = database, settings.cooldown_subdomains, settings
        with database.connect() as conn:
            try:
                self.table = table = Table.named_by(database, conn, settings.cooldown_table, "cooldown_table")
            except MappingError as error:
                if default_table(settings, None) is None:
                    raise
                raise MappingError(f"{error} Or run `recrawl migrate` to create it.") from None
            self.host = table.column(settings.cooldown_host_column, "cooldown_host_column")
            self.time = CooldownTime(
                table, table.column(settings.cooldown_time_column, "cooldown_time_column"), settings
            )
            flag = settings.cooldown_flag_column
            self.flag = table.column(flag, "cooldown_flag_column") if flag else None
            self._key = table.find_key(conn, without=self.time.column)
        self.can_clear = table.info[self.time.column.name]["nullable"]
        if settings.cooldown_expire == "clear" and not self.can_clear:
            raise MappingError(
                f"RECRAWL_COOLDOWN_EXPIRE: clear sets `{self.time.column.name}` to NULL, but that column is NOT NULL. "
                "Use keep or delete."
            )
        if self.flag is not None and not isinstance(table.type_of(self.flag), sa.Boolean | sa.Integer):
            raise MappingError(
                f"RECRAWL_COOLDOWN_FLAG_COLUMN: `{self.flag.name}` is no boolean or integer. Map another."
            )

        self.unreadable = [entry for entry in self.read(self.time.may_be_unreadable()) if entry.problem]

    @property
    def on_expiry(self) -> str:
        """What happens to the row of an ended cooldown. Unasked, it is deleted only if nothing is lost with it."""
        return self._settings.cooldown_expire or ("keep" if self._lost_by_deleting else "delete")

    def verify_requeue(self) -> None:
        """A requeue is set off by a row that has ended, so that row must then go or be cleared."""
        if self._settings.cooldown_requeue and self.on_expiry == "keep":
            raise MappingError(
                "RECRAWL_COOLDOWN_EXPIRE: a requeue must end the cooldown's row, but deleting it "
                f"{self._lost_by_deleting}. Set it to clear, which only empties the time, or else to delete."
            )

    def verify(self) -> None:
        """Refuse a column that is mostly in another format. That is a wrong setting, and no stray row."""
        self._refuse_if_most(
            [entry for entry in self.unreadable if entry.problem and entry.problem.suggests_other_settings]
        )
        self._refuse_more_than_strays()

    def verify_grants(self) -> None:
        if self.on_expiry != "keep":
            self.table.require_policy("DELETE" if self.on_expiry == "delete" else "UPDATE")
            with self.database.connect() as conn:
                explain(conn, WriteStatement(self.table, self.ending(self.on_expiry), sa.literal_column("1 = 0")))

    def warnings(self) -> Iterator[str]:
        """Settings that may be right, but probably are not."""
        if self._settings.cooldown_expire is None and self._lost_by_deleting:
            yield (
                f"RECRAWL_COOLDOWN_EXPIRE: it is not set, and ended cooldowns are kept, because deleting one "
                f"{self._lost_by_deleting}. Set it to keep, clear or delete."
            )

    @property
    def hazard(self) -> str | None:
        if self._key or self.on_expiry == "keep":
            return None
        return f"`{self.table.name}` has no usable key, so expiry may wait for the crawler's locks. Add a primary key."

    def active(self, now: datetime) -> HostList:
        self._refuse_more_than_strays()
        entries = self.read(self.time.may_end_after(now), with_keys=False) + self.unreadable
        for entry in entries:
            if entry.problem:
                _warn_once(as_text(entry.stored_host), str(entry.problem))
        return HostList(((entry.host, entry.end) for entry in entries if entry.end > now), subdomains=self.subdomains)

    def expired(self, now: datetime) -> list[Entry]:
        self._refuse_more_than_strays()
        if self.on_expiry == "keep":
            return []
        return [entry for entry in self.read(self.time.may_end_by(now)) if entry.end <= now]

    def read(self, condition: Condition, *, with_keys: bool = True) -> list[Entry]:
        key = self._key if with_keys else None
        columns = [*(key.columns if key else ()), self.host.label(None), self.time.column.label(None)]

        def rows() -> Sequence[Value]:
            with self.database.connect() as conn:
                return conn.execute(sa.select(*columns).where(condition, self.time.column.is_not(None))).all()

        return [self._entry(key and key.of(row), *row[-2:]) for row in retry_on_lock(rows)]

    def expire(self, conn: sa.Connection, entries: Sequence[Entry]) -> int:
        """Rows that were extended since they were read are left alone; given a key, so are locked ones."""
        unchanged, write = self.time.is_among({entry.stored_time for entry in entries}), self.ending(self.on_expiry)
        self.table.require_policy("DELETE" if isinstance(write, Delete) else "UPDATE")
        if self._key:
            change = Change(table=self.table, key=self._key, condition=unchanged, write=write, guard=unchanged)
            return change.write_locked(conn, change.lock(conn, [entry.key for entry in entries]))
        hosts = self.host.in_({entry.stored_host for entry in entries}) | self.host.is_(None)
        return conn.execute(WriteStatement(self.table, write, unchanged & hosts)).rowcount

    def ending(self, how: str) -> Update | Delete:
        return Delete() if how == "delete" else Update(self.values(None, cooling=False))

    def values(self, stored_time: Value, *, cooling: bool) -> dict[str, Value]:
        values = {self.time.column.name: stored_time}
        if self.flag is not None:
            values[self.flag.name] = cooling if isinstance(self.table.type_of(self.flag), sa.Boolean) else int(cooling)
        return values

    @cached_property
    def _lost_by_deleting(self) -> str | None:
        """It completes "Deleting a row ..."."""
        table = self.table
        surrogate_key = table.primary if len(table.primary) == 1 else ()
        known = {*surrogate_key, self.host.name, self.time.column.name, self._settings.cooldown_flag_column}
        if others := [name for name in table.info if name not in known and not _BOOKKEEPING_COLUMN.fullmatch(name)]:
            return f"would lose its {', '.join(f'`{name}`' for name in others)}"
        schemas = (table.schema, split_name(self._settings.urls_table, None)[0])
        catalogue = read_catalogue(self.database, [schema.casefold() for schema in schemas if schema])
        name = table.name.casefold()
        if children := sorted(key.child for key in catalogue.foreign_keys if key.parent == name):
            return f"would affect the rows of `{children[0]}` that refer to it"
        return "would set off a trigger" if catalogue.triggers_on(name, "delete") else None

    def _entry(self, key: Key | None, stored_host: Value, stored_time: Value) -> Entry:
        try:
            return Entry(key, stored_host, stored_time, self.time.end_of(stored_time))
        except UnreadableTime as problem:
            return Entry(key, stored_host, stored_time, FOR_EVER, problem)

    def _refuse_more_than_strays(self) -> None:
        if len(self.unreadable) > _A_FEW_STRAYS:
            self._refuse_if_most(self.unreadable)

    def _refuse_if_most(self, entries: Sequence[Entry]) -> None:
        if entries and (problem := entries[0].problem):
            with self.database.connect() as conn:
                if 2 * len(entries) > conn.execute(sa.select(sa.func.count(self.time.column))).scalar_one():
                    raise problem


@lru_cache(maxsize=1000)
def _warn_once(host: str, problem: str) -> None:
    log.warning("cooldown unreadable", host=host, error=problem, action="holding the host's URLs")
