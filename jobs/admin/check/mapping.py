"""The URL table: its statuses, its key, its hazards and our grants on it."""

import re
import shlex
from collections.abc import Iterator

import sqlalchemy as sa

from config.fragments import set_columns
from config.settings import UrlTableSettings
from config.wording import counted
from jobs.admin.check.catalogue import list_values, sample_values
from jobs.admin.status import count_urls
from jobs.assembly import Assembly
from jobs.errors import MappingError
from jobs.queue.tables.urls import UrlTable
from jobs.result import Finding

_RETRY_COLUMN = re.compile(
    r"(?i)(num_?|n_)?(attempts?|(re)?tries|(re)?try|failures)(_?count)?"
    r"|next_?(fetch|try|retry|attempt|run|crawl|visit).*|(retry|run|available)_?(at|after)"
)
_ERROR_COLUMN = re.compile(r"(?i)(last_?|fetch_?)?(error|err|failure)(_?(message|msg|text|code|reason))?")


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
    urls = assembly.queue().verified_urls()
    yield from _statuses(
        urls, has_filter=bool(assembly.settings.urls_where), probes=bool(assembly.settings.retry_probe)
    )
    yield from _own_retry_columns(urls, assembly.settings)
    if not assembly.settings.urls_error_column and (names := list(filter(_ERROR_COLUMN.fullmatch, urls.table.info))):
        gain = "`urls`, `hosts` and the report then show why URLs were skipped."
        yield Finding(
            "ok", "mapping", f"If `{names[0]}` holds a fetch's error, set RECRAWL_URLS_ERROR_COLUMN={names[0]}. {gain}"
        )
    if assembly.settings.tracks_retries or assembly.settings.cooldown_enabled:
        yield from _hosts(urls)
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


def _statuses(urls: UrlTable, *, has_filter: bool, probes: bool) -> Iterator[Finding]:
    yield from (Finding("warning", "mapping", warning) for warning in urls.warnings())
    counts = count_urls(urls, has_filter=has_filter)
    yield Finding("ok", "mapping", f"`{urls.table.name}`.`{urls.status.name}`: {counts}.")
    by_state = counts.by_state
    matches = f"That matches {counted(by_state['skipped'], 'row')} now."
    yield Finding("ok", "mapping", f"Unless a URL is held, the reset equals `{urls.as_a_statement()}`. {matches}")
    if counts.filtered_out and not any(by_state.values()):
        yield Finding("warning", "mapping", "RECRAWL_URLS_WHERE matches no row. Check its names and its quotes.")
    if not by_state["other"]:
        return
    is_named = urls.statuses.is_visited | urls.statuses.is_pending | urls.statuses.is_skipped
    others = sample_values(urls.table, urls.status, sa.and_(sa.case((is_named, 0), else_=1) == 1, urls.in_scope))
    if probes:
        gain = "Its hosts then earn a release for each such row. Until then they seem silent, and wait up to 16 days."
        advice = f"If a status among {list_values(others)} means finished, add it to RECRAWL_URLS_STATUS_VISITED."
        yield Finding("warning", "retries", f"{advice} {gain}")
    if by_state["pending"] or by_state["skipped"]:
        advice = "recrawl leaves them alone. If one is a passing failure, add it to RECRAWL_URLS_STATUS_SKIPPED."
        yield Finding("ok", "mapping", f"The other rows hold {list_values(others)}. {advice}")
    else:
        fact = f"No row is pending or skipped. The other rows hold {list_values(others)}."
        # One status of its own is how a crawler marks the rows in progress. Several hint at another vocabulary.
        if len(others) > 1:
            advice = "If one of those means pending or skipped, correct the RECRAWL_URLS_STATUS_* values."
            yield Finding("warning", "mapping", f"{fact} {advice}")
        else:
            yield Finding("ok", "mapping", f"{fact} recrawl leaves them alone.")


def _own_retry_columns(urls: UrlTable, settings: UrlTableSettings) -> Iterator[Finding]:
    assigned = {name.casefold() for name in set_columns(settings.urls_set, urls.database.url.family)}
    names = [name for name in urls.table.info if _RETRY_COLUMN.fullmatch(name) and name.casefold() not in assigned]
    if names:
        quote, info = urls.database.engine.dialect.identifier_preparer.quote, urls.table.info
        values = {name: "0" if isinstance(info[name]["type"], sa.Integer) else "CURRENT_TIMESTAMP" for name in names}
        assignments = ", ".join(filter(None, [settings.urls_set, *(f"{quote(n)} = {v}" for n, v in values.items())]))
        yield Finding(
            "warning",
            "crawler",
            f"`{urls.table.name}` has {' and '.join(f'`{name}`' for name in names)}. If the crawler goes by that, it "
            f"may skip a released row without fetching it. Then set RECRAWL_URLS_SET={shlex.quote(assignments)}",
        )


def _hosts(urls: UrlTable) -> Iterator[Finding]:
    hosts = next((page.hosts for page in urls.pages_of_every_row() if page.keys), [])
    if hosts.count(None) > len(hosts) / 2:
        yield Finding(
            "warning",
            "hosts",
            f"{hosts.count(None)} of the first {len(hosts)} URLs have no readable host, so probing, limits and "
            "cooldowns do nothing for them. Set RECRAWL_URLS_HOST_COLUMN, or get whole URLs from RECRAWL_URLS_URL_SQL.",
        )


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
