"""`recrawl_crawlers`: how soon the queue's crawler gets to released URLs."""

import json

import sqlalchemy as sa

from jobs.queue.policy.crawler_pace import CrawlerPace
from jobs.state.schema import CRAWLERS
from jobs.state.tables import State

_VERSION = 1  # of the JSON


def read_pace(state: State, conn: sa.Connection) -> CrawlerPace:
    table = state.table(CRAWLERS)
    fields = json.loads(conn.scalar(sa.select(table.c.pace).where(state.ours(table))) or "{}")
    fields.pop("version", None)
    return CrawlerPace(**fields)


def write_pace(state: State, conn: sa.Connection, pace: CrawlerPace) -> None:
    """The reset's lease keeps other writers out."""
    table, text = state.table(CRAWLERS), json.dumps({"version": _VERSION, **pace._asdict()})
    if not conn.execute(table.update().where(state.ours(table)).values(pace=text)).rowcount:
        state.insert(conn, table, pace=text)
