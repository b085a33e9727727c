"""`recrawl_run_facts`: what only some runs have, as JSON. A new fact needs no migration, and so no new grant."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import sqlalchemy as sa
from pydantic import TypeAdapter

from jobs.result import Counts, Outcomes, StepResult
from jobs.state.schema import RUN_FACTS
from jobs.state.tables import State


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    """A new field needs a default. A new meaning for an old field needs a new `version`, and a migration."""

    version: int = 1
    fingerprint: str | None = None  # of the job's definition when the run began
    counts: Counts = field(default_factory=Counts)  # but for `rows_affected`, which has a column
    outcomes: Outcomes = field(default_factory=Outcomes)
    rows_failed: int = 0
    steps: tuple[StepResult, ...] = ()
    output: tuple[str, ...] = ()  # its last lines


_JSON = TypeAdapter(RunFacts)


def load_facts(text: str | None) -> RunFacts:
    return _JSON.validate_json(text) if text else RunFacts()


def insert_facts(state: State, conn: sa.Connection, run_id: int, facts: RunFacts) -> None:
    state.insert(conn, state.table(RUN_FACTS), run_id=run_id, facts=_JSON.dump_json(facts).decode())


def change_facts(state: State, conn: sa.Connection, run_id: int, change: Callable[[RunFacts], RunFacts]) -> None:
    """Change a run's facts. Only the holder of its lease does, so there is no race to insert the row."""
    table = state.table(RUN_FACTS)
    stored = conn.scalar(sa.select(table.c.facts).where(table.c.run_id == run_id).with_for_update())
    if (facts := change(before := load_facts(stored))) == before:
        return
    if stored:
        conn.execute(table.update().where(table.c.run_id == run_id).values(facts=_JSON.dump_json(facts).decode()))
    else:
        insert_facts(state, conn, run_id, facts)


def delete_facts(state: State, conn: sa.Connection, run_ids: Collection[int]) -> None:
    table = state.table(RUN_FACTS)
    conn.execute(table.delete().where(table.c.run_id.in_(run_ids)))
