"""Which tables a piece of SQL may use.

It goes by the names that the text mentions, and follows them through views, triggers and foreign keys. So it may list
a table too many, but none too few.
"""

import re
from collections.abc import Collection, Set
from dataclasses import dataclass

from jobs.db.catalogue import Catalogue

ANY_TABLE = "*"
# The events that a verb can set off. REPLACE is also a function, and FOR UPDATE only locks.
_VERBS = {
    r"\binsert\b(?!\s*\()|\bcopy\b|\bload\b|\bmerge\b": {"insert"},
    r"(?<!for )\bupdate\b": {"update"},
    r"\bdelete\b": {"delete"},
    r"\breplace\b(?!\s*\()": {"insert", "delete"},
    r"\btruncate\b(?!\s*\()|\bdrop\b|\brename\b|\bdetach\b|\bexchange\b": {"truncate"},
}
_RUNS_HIDDEN_CODE = re.compile(r"\bcall\b|\bexecute\b")


@dataclass(frozen=True)
class Footprint:
    tables: frozenset[str] = frozenset()
    runs_hidden_code: bool = False  # such as a procedure, or a function of the user's
    # These two go by the job's own verbs, and not by what its triggers or cascades do.
    deletes: bool = False
    changes_rows: bool = False  # it may write in any other way

    def __or__(self, other: "Footprint") -> "Footprint":
        return Footprint(
            self.tables | other.tables,
            self.runs_hidden_code or other.runs_hidden_code,
            self.deletes or other.deletes,
            self.changes_rows or other.changes_rows,
        )

    @property
    def is_cleanup(self) -> bool:
        """Whether every step that writes is a DELETE or a TRUNCATE. Leaving such a job out keeps rows."""
        return self.deletes and not self.changes_rows

    def overlaps(self, other: "Footprint") -> bool:
        some, others = self.tables, other.tables
        return bool(some and others) and (ANY_TABLE in some or ANY_TABLE in others or not some.isdisjoint(others))


def mentioned(names: Collection[str], sql: str) -> set[str]:
    """Find which of the case-folded `names` stand in `sql`."""
    sql = sql.casefold()
    words = set(re.findall(r"[\w$]+", sql))
    return {name for name in names if name in words or (not re.fullmatch(r"[\w$]+", name) and name in sql)}


def events_of(sql: str) -> set[str]:
    """What the verbs in `sql` can do to rows: insert, update, delete or truncate."""
    return {event for verb, events in _VERBS.items() if re.search(verb, sql.casefold()) for event in events}


class Tracer:
    def __init__(self, catalogue: Catalogue, declared_tables: Collection[str] | None = None) -> None:
        """`declared_tables` are those that hidden code uses, by the user's word. Without them, it may use any."""
        self._catalogue, self._declared = catalogue, declared_tables
        self._visited: set[tuple[str, str | None]] = set()

    def of_text(self, sql: str) -> Footprint:
        footprint = self.of_tables(mentioned(self._catalogue.tables, sql), events_of(sql))
        if _RUNS_HIDDEN_CODE.search(sql.casefold()) or mentioned(self._catalogue.functions, sql):
            footprint |= self.of_hidden_code()
        return footprint

    def of_hidden_code(self) -> Footprint:
        if self._declared is None:
            return Footprint(frozenset([ANY_TABLE]), runs_hidden_code=True)
        return Footprint(runs_hidden_code=True) | self.of_tables(self._declared, {"insert", "update", "delete"})

    def of_tables(self, tables: Collection[str], events: Set[str] = frozenset()) -> Footprint:
        """The footprint of a statement that reads the tables, and does each of `events` to their rows."""
        footprint = Footprint()
        for table in tables:
            for event in (None, *events):
                if (table, event) not in self._visited:
                    self._visited.add((table, event))
                    footprint |= self._of_reading(table) if event is None else self._of_writing(table, event)
        return footprint

    def _of_reading(self, table: str) -> Footprint:
        footprint = Footprint(frozenset(self._catalogue.with_relatives(table)))
        if (definition := self._catalogue.views.get(table)) is not None:
            footprint |= self.of_text(definition) if definition else self.of_hidden_code()
        return footprint

    def _of_writing(self, table: str, event: str) -> Footprint:
        catalogue = self._catalogue
        footprint = self.of_tables(mentioned(catalogue.tables, catalogue.views.get(table, "")), {event})
        for trigger in catalogue.triggers_on(table, event):
            footprint |= self.of_text(trigger.body) if trigger.body else self.of_hidden_code()
        if event == "truncate":  # with CASCADE it follows every foreign key
            footprint |= self.of_tables([key.child for key in catalogue.foreign_keys if key.parent == table], {event})
        elif event != "insert":  # The children's rows get the same, or are updated to NULL.
            footprint |= self.of_tables(catalogue.children(table, event), {event, "update"})
        return footprint
