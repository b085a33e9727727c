"""The URL table: its statuses, its key, its hazards and our grants on it."""

from collections.abc import Iterator

import sqlalchemy as sa

from jobs.admin.check.catalogue import list_values, sample_values
from jobs.admin.url_counts import count_urls
from jobs.assembly import Assembly
from jobs.errors import MappingError
from jobs.queue.tables.urls import UrlTable
from jobs.result import Finding


def findings(assembly: Assembly) -> Iterator[Finding]:
    if not assembly.settings.has_queue_jobs:
        try:
            assembly.urls()
        except MappingError:
            yield Finding("ok", "mapping", "The reset is off, so no URL table is needed.")
            with assembly.database.connect() as conn:  # they concern SQL jobs too
                hazards = list(assembly.database.dialect.hazards(conn, status_is_indexed=False))
            yield from (Finding("warning", "hazard", hazard) for hazard in hazards)
            return
    urls = assembly.releaser.verified_urls()
    yield from _statuses(urls, has_filter=bool(assembly.settings.urls_where))
    if urls.usable_key:
        yield Finding("ok", "key", f"Batches go through the table in the order of ({', '.join(urls.key.names)}).")
    else:
        problem = "No usable key, so one UPDATE locks all skipped rows at once."
        yield Finding("warning", "key", f"{problem} {urls.table.key_remedy}")
    yield from (Finding("warning", "hazard", hazard) for hazard in _hazards(urls))
    if urls.table.has_row_security:
        yield Finding(
            "warning",
            "grants",
            f"`{urls.table.name}` has row-level security. Rows that its policies hide from this account stay skipped.",
        )
    urls.verify_grants()
    yield Finding("ok", "grants", f"This account may read and update `{urls.table.name}`.")


def _statuses(urls: UrlTable, *, has_filter: bool) -> Iterator[Finding]:
    yield from (Finding("warning", "mapping", doubt) for doubt in urls.doubts())
    counts = count_urls(urls, has_filter=has_filter)
    yield Finding("ok", "mapping", f"`{urls.table.name}`.`{urls.status.name}`: {counts}.")
    by_state = counts.by_state
    if counts.filtered_out and not any(by_state.values()):
        yield Finding("warning", "mapping", "RECRAWL_URLS_WHERE matches no row. Check its names and its quotes.")
    if by_state["other"] and not (by_state["pending"] or by_state["skipped"]):
        is_other = sa.case((urls.statuses.is_visited, 0), else_=1) == 1
        others = sample_values(urls.table, urls.status, sa.and_(is_other, urls.in_scope))
        fact = f"No row is pending or skipped. The other rows hold {list_values(others)}."
        # One status of its own is how a crawler marks the rows in progress. Several hint at another vocabulary.
        if len(others) > 1:
            advice = "If one of those means pending or skipped, correct the RECRAWL_URLS_STATUS_* values."
            yield Finding("warning", "mapping", f"{fact} {advice}")
        else:
            yield Finding("ok", "mapping", f"{fact} recrawl leaves them alone.")


def _hazards(urls: UrlTable) -> Iterator[str]:
    table = urls.table
    if not table.is_transactional:
        yield (
            f"`{table.name}` has no row locks or transactions: each batch locks the table, and a crash can leave "
            "history's count one batch short. Convert it to InnoDB."
        )
    with urls.database.connect() as conn:
        is_indexed = any(urls.status.name in index.columns for index in table.indexes)
        yield from urls.database.dialect.hazards(conn, is_indexed)
