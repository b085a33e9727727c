"""Editing the cooldown list by hand."""

from datetime import datetime, timedelta

import sqlalchemy as sa

from jobs.db.dialect import Value
from jobs.db.table import as_text
from jobs.errors import DatabaseError, MappingError
from jobs.queue.tables.cooldowns import CooldownTable, Entry
from jobs.queue.tables.hosts import Host, host_of_entry
from jobs.sweep.change import Update, WriteStatement


def add_cooldown(cooldowns: CooldownTable, host: Host, end: datetime) -> datetime:
    """Returns when the host's cooldown now ends: a longer one is never shortened."""
    cooldowns.verify()
    end = end.replace(microsecond=0) + timedelta(seconds=bool(end.microsecond))  # a column may hold whole seconds only
    values, time = cooldowns.values(cooldowns.time.stored_for(end), cooling=True), cooldowns.time.column
    failed_inserts = 0
    while True:
        spellings = _spellings(cooldowns, host)
        entries = _entries(cooldowns, spellings)
        if (latest := max((entry.end for entry in entries if not entry.problem), default=None)) and latest >= end:
            return latest
        # Only rows that still hold what we read: the crawler may be extending one right now.
        unchanged = time.is_(None) | cooldowns.time.is_among({entry.stored_time for entry in entries})
        statement: sa.Update | sa.Insert
        if spellings:
            statement = sa.update(cooldowns.table.clause).where(cooldowns.host.in_(spellings), unchanged).values(values)
        else:
            row = values | {cooldowns.host.name: str(host)}
            statement = sa.insert(cooldowns.table.clause).values(_required(cooldowns, row) | row)
        try:
            if cooldowns.database.write(lambda conn: conn.execute(statement).rowcount) or not spellings:  # noqa: B023
                return end
        except DatabaseError:
            failed_inserts += 1  # the crawler may have inserted the host first
            if spellings or failed_inserts > 1:
                raise


def remove_cooldown(cooldowns: CooldownTable, host: Host, now: datetime) -> int:
    """Ends the host's entries the way expiry would. A row that is to be kept only loses its time."""
    write = cooldowns.ending("delete" if cooldowns.on_expiry == "delete" else "clear")
    if isinstance(write, Update) and not cooldowns.can_clear:
        write = Update(cooldowns.values(cooldowns.time.stored_for(now - timedelta(seconds=2)), cooling=False))
    listed = cooldowns.host.in_(_spellings(cooldowns, host)) & cooldowns.time.column.is_not(None)
    statement = WriteStatement(cooldowns.table, write, listed)
    return cooldowns.database.write(lambda conn: conn.execute(statement).rowcount)


def _spellings(cooldowns: CooldownTable, host: Host) -> list[Value]:
    with cooldowns.database.long_read() as conn:
        return list({name for name in conn.scalars(sa.select(cooldowns.host)) if host_of_entry(as_text(name)) == host})


def _entries(cooldowns: CooldownTable, spellings: list[Value]) -> list[Entry]:
    return cooldowns.read(cooldowns.host.in_(spellings), with_keys=False) if spellings else []


def _required(cooldowns: CooldownTable, row: dict[str, Value]) -> dict[str, Value]:
    """Values for columns such as `updatedAt`, which an ORM fills in itself."""
    values = {}
    for name, column in cooldowns.table.info.items():
        is_row_id = cooldowns.table.primary == (name,) and isinstance(column["type"], sa.Integer)
        generated = is_row_id or "computed" in column or "identity" in column
        if name in row or column["nullable"] or column["default"] is not None or generated:
            continue
        if not isinstance(column["type"], sa.DateTime):
            raise MappingError(
                f"RECRAWL_COOLDOWN_TABLE: a new row of `{cooldowns.table.name}` needs a value for `{name}`. "
                "Give that column a default, or let the crawler add the row."
            )
        values[name] = sa.func.current_timestamp()
    return values
