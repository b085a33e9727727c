"""The rows of the URL table by state, with those that RECRAWL_URLS_WHERE leaves out."""

from dataclasses import dataclass

import sqlalchemy as sa

from jobs.queue.tables.urls import UrlTable


@dataclass(frozen=True)
class UrlCounts:
    by_state: dict[str, int]  # of the rows inside the filter
    filtered_out: int
    skipped_filtered_out: int  # no reset releases these

    def __str__(self) -> str:
        text = ", ".join(f"{count} {state}" for state, count in self.by_state.items())
        if self.filtered_out:
            text += f"; {self.filtered_out} filtered out by RECRAWL_URLS_WHERE ({self.skipped_filtered_out} skipped)"
        return text


def count_urls(urls: UrlTable, *, has_filter: bool) -> UrlCounts:
    if not has_filter:
        return UrlCounts(urls.count(), 0, 0)
    # NOT would miss the rows for which the filter is NULL.
    is_outside = sa.case((urls.in_scope, 0), else_=1) == 1
    skipped = sa.func.count(sa.case((urls.statuses.is_skipped, 1)))
    with urls.database.long_read() as conn:
        outside, skipped_outside = conn.execute(sa.select(sa.func.count(), skipped).where(is_outside)).one()
    return UrlCounts(urls.count(), outside, skipped_outside)
