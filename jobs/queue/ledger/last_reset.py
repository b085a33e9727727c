"""`recrawl_crawlers`: what the next reset needs to know of the last one."""

import base64
import struct
from dataclasses import dataclass
from typing import Annotated

import sqlalchemy as sa
from pydantic import BeforeValidator, PlainSerializer, TypeAdapter

from jobs.state.schema import LAST_RESET
from jobs.state.tables import State


def _packed(numbers: frozenset[int]) -> str:
    return base64.b64encode(struct.pack(f"<{len(numbers)}Q", *sorted(numbers))).decode()


def _unpacked(text: str) -> frozenset[int]:
    return frozenset(number for (number,) in struct.iter_unpack("<Q", base64.b64decode(text)))


# As decimal numbers, 5,000 long keys would not fit in the column.
_Keys = Annotated[frozenset[int], PlainSerializer(_packed), BeforeValidator(_unpacked)]


@dataclass(frozen=True, kw_only=True)
class LastReset:
    """It is stored as JSON, so a new field needs only a default."""

    began_at: int = 0  # of the last one that saw every skipped URL
    touched_at: int = 0  # when a run last found that a released URL had ended
    newest_key: int | None = None
    unfinished_keys: _Keys = frozenset()  # among the newest rows


_JSON = TypeAdapter(LastReset)


def read_last_reset(state: State) -> LastReset:
    table = state.table(LAST_RESET)
    with state.database.connect() as conn:
        return _JSON.validate_json(conn.scalar(sa.select(table.c.facts).where(state.ours(table))) or "{}")


def write_last_reset(state: State, conn: sa.Connection, last: LastReset) -> None:
    """The queue's lease keeps other writers out."""
    table, text = state.table(LAST_RESET), _JSON.dump_json(last).decode()
    if not conn.execute(table.update().where(state.ours(table)).values(facts=text)).rowcount:
        state.insert(conn, table, facts=text)
