"""hosts and urls. A terminal gets a short table, and everything else gets a stream of rows."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import chain, islice
from typing import Generic, TypeVar, get_args

import click

from config.errors import RecrawlError, UsageError
from config.times import utc_now
from jobs.admin import listing
from jobs.admin.listing import UrlRow
from jobs.queue.backlog import Count
from jobs.queue.forecast import Forecast, HostRow
from jobs.queue.policy.rules import REASONS, Reason
from jobs.queue.tables.hosts import Host
from jobs.report.summary import state_words
from scheduler.cli import stdout
from scheduler.cli.connecting import TO_JUDGE_URLS, connect
from scheduler.cli.options import (
    LIMIT,
    csv_option,
    examples,
    host_option,
    reporting,
    subcommand,
)
from scheduler.cli.session import Session, error_json
from scheduler.cli.terminal import ERROR, FAINT, OK, WARNING, Block, Cell, Table, has_screen, styled
from scheduler.cli.times import Times
from scheduler.observe.logs import printable

Row = TypeVar("Row", HostRow, UrlRow)

_ON_A_SCREEN = 20
_LONGEST_ERROR, _LONGEST_URL = 120, 300  # characters, in a table
_ROWS_PER_TABLE = 1000  # A table is laid out in memory.
_LIKE_A_FORMULA = re.compile("[\t\r\n]|\\s*[-+=@\uff0d\uff0b\uff1d\uff20]")
_WHOLE_NUMBER = re.compile(r"-?[0-9]+")


@dataclass(frozen=True, kw_only=True)
class _List(Generic[Row]):
    name: str  # its key in JSON
    row_type: type[Row]
    header: Sequence[str]
    cells: Callable[[Row, Times], Sequence[Cell]]
    note: Callable[[Row, Times], str]
    legend: Callable[[Times], Sequence[Block]]
    when_empty: str


@subcommand(epilog=examples("recrawl hosts --sort failed_again", "recrawl hosts --csv > hosts.csv"))
@click.option(
    "--sort", type=click.Choice(get_args(Count)), default="skipped", show_default=True, help="The count to sort by."
)
@click.option("--limit", type=LIMIT, metavar="N", help="How many hosts.  [default: 20 on a terminal, else all]")
@csv_option
@reporting
def hosts(session: Session, sort: Count, limit: int | None, as_csv: bool) -> None:
    """List hosts, those with most skipped URLs first."""
    kind = _List(
        name="hosts",
        row_type=HostRow,
        header=["HOST", "SKIPPED", "HELD", "FINISHED", "FAILED", "STATE"],
        cells=_host_cells,
        note=_host_note,
        legend=lambda _: [styled("FINISHED and FAILED count what became of the URLs that were released.", FAINT)],
        when_empty="No host has skipped URLs.",
    )
    _print(session, kind, partial(listing.hosts, most_of=sort, limit=limit and limit + 1), limit=limit, as_csv=as_csv)


def _host_cells(row: HostRow, times: Times) -> Sequence[Cell]:
    state = styled(state_words(row), WARNING if row.paused else {"up": OK, "down": ERROR}.get(row.state, FAINT))
    return [row.host, row.skipped, row.held, row.finished, row.failed_again, state]


def _host_note(row: HostRow, times: Times) -> str:
    sentences = list(_error_and_rules(row))
    if row.silent_since and not row.paused:
        sentences.append(f"They have been failing since {times.in_sentence(row.silent_since)}.")
    return " ".join(sentences)


def _error_and_rules(row: HostRow | UrlRow) -> Iterator[str]:
    if row.error and row.error != "-1":  # the default status says nothing
        yield f"Error: {row.error[:_LONGEST_ERROR].rstrip('.')}{'..' * (len(row.error) > _LONGEST_ERROR)}."
    if row.rules:
        yield f"{'Rules: lines' if row.rules[1:] else 'Rule: line'} {', '.join(map(str, row.rules))}."


@subcommand(
    epilog=examples("recrawl urls --host example.com", "recrawl urls --held parked --csv > parked.csv"),
)
@click.option("--held", type=click.Choice(REASONS, case_sensitive=False), help="Only URLs held for this reason.")
@host_option(help="Only this host's URLs. It may be repeated.")
@click.option("--limit", type=LIMIT, metavar="N", help="How many URLs.  [default: 20 on a terminal, else all]")
@csv_option
@reporting
def urls(session: Session, held: Reason | None, hosts: Sequence[Host], limit: int | None, as_csv: bool) -> None:
    """List skipped URLs, and what holds each back."""
    kind = _List(
        name="urls",
        row_type=UrlRow,
        header=["URL", "ATTEMPTS", "HELD BY", "NEXT RELEASE"],
        cells=_url_cells,
        note=lambda row, _: " ".join(_error_and_rules(row)),
        legend=Times.footnote,
        when_empty="No skipped URL matches." if held or hosts else "No URL is skipped.",
    )
    _print(
        session,
        kind,
        partial(listing.skipped_urls, reason=held, hosts=hosts),
        hosts=hosts,
        limit=limit,
        as_csv=as_csv,
    )


def _url_cells(row: UrlRow, times: Times) -> Sequence[Cell]:
    url = row.url if len(row.url) <= _LONGEST_URL else f"{row.url[:_LONGEST_URL]}..."
    return [url, row.attempts, row.reason, times.cell(row.next_release_at)]


def _print(
    session: Session,
    kind: _List[Row],
    read: Callable[[Forecast], Iterator[Row]],
    *,
    hosts: Sequence[Host] = (),
    limit: int | None,
    as_csv: bool,
) -> None:
    if as_csv and session.as_json:
        raise UsageError("--json and --csv are two formats. Choose one.")
    connected, now = connect(session, session.load(), needs=TO_JUDGE_URLS), utc_now()
    rest = read(connected.forecast(now, hosts))
    rows = chain(list(islice(rest, 1)), rest)  # so that a wrong setting is reported before anything is printed
    if session.as_json:
        stdout.write(_as_json(session, kind.name, islice(rows, limit)))
    elif as_csv:
        stdout.write(_as_csv(session, kind.row_type, islice(rows, limit)))
    elif has_screen():
        session.show({}, _as_tables(kind, rows, limit or _ON_A_SCREEN, Times(session.zone, now)))
    else:
        stdout.write(_tab_separated(session, islice(rows, limit)))


def _as_tables(kind: _List[Row], rows: Iterator[Row], limit: int, times: Times) -> Iterator[Block]:
    wanted, shown = islice(rows, limit), 0
    while page := list(islice(wanted, _ROWS_PER_TABLE)):
        shown += len(page)
        notes = {number: styled(note, FAINT) for number, row in enumerate(page) if (note := kind.note(row, times))}
        yield Table(kind.header, [kind.cells(row, times) for row in page], wrapping=[0], notes=notes)
    yield from kind.legend(times) if shown else [kind.when_empty]
    if next(rows, None):
        yield styled("There are more. Raise --limit, or pipe the output to get them all.", FAINT)


def _as_json(session: Session, name: str, rows: Iterator[Row]) -> Iterator[str]:
    yield f'{{"{name}": ['
    try:
        for number, row in enumerate(rows):
            yield f"{', ' if number else ''}{session.json(row._asdict())}"
    except RecrawlError as error:
        yield f'], "error": {session.json(error_json(error))}}}\n'
        session.as_json = False  # The one object is complete, so no other may follow.
        raise
    yield "]}\n"


def _as_csv(session: Session, row_type: type[Row], rows: Iterator[Row]) -> Iterator[str]:
    safe = printable if has_screen() else _inert
    yield ",".join(row_type._fields) + "\r\n"
    for some in _as_texts(session, rows, lambda cell: _not_a_formula(safe(cell))):
        text = io.StringIO()
        csv.writer(text).writerows(some)
        yield text.getvalue()


def _inert(cell: str) -> str:
    """A file may yet be shown on a terminal. Tabs and line ends do no harm there, and CSV can hold them."""
    return cell if cell.isprintable() else re.sub("[^\t\n]+", lambda part: printable(part[0]), cell)


def _not_a_formula(cell: str) -> str:
    return f"'{cell}" if _LIKE_A_FORMULA.match(cell) and not _WHOLE_NUMBER.fullmatch(cell) else cell


def _tab_separated(session: Session, rows: Iterator[Row]) -> Iterator[str]:
    """Write rows with tabs and no header, for `cut` and `wc -l`."""
    for some in _as_texts(session, rows, lambda cell: printable(cell) or "-"):
        yield "\n".join(map("\t".join, some)) + "\n"


def _as_texts(session: Session, rows: Iterator[Row], safe: Callable[[str], str]) -> Iterator[Iterator[Sequence[str]]]:
    """Turn rows into text, a thousand at a time. Most values recur in their column, and are worked out only once."""

    def text(value: object) -> str:
        if isinstance(value, tuple):
            return " ".join(map(str, value))
        if isinstance(value, bool):
            return str(value).lower()
        return (session.time(value) or "") if isinstance(value, datetime) else "" if value is None else str(value)

    def texts(column: Sequence[object]) -> Iterator[str]:
        known = {value: safe(value if isinstance(value, str) else text(value)) for value in set(column)}
        return map(known.__getitem__, column)

    while some := list(islice(rows, _ROWS_PER_TABLE)):
        yield zip(*map(texts, zip(*some, strict=True)), strict=True)
