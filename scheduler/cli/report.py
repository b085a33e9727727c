"""report."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import click

from config.errors import UsageError
from config.times import format_duration, utc_now
from jobs.queue.forecast import HostRow
from jobs.report import summary
from jobs.report.making import days_of, make_report
from jobs.report.rows import ErrorRow, OutageRow, Report
from jobs.report.totals import DayRow
from scheduler.cli.connecting import TO_FIND_URLS, connect
from scheduler.cli.options import (
    examples,
    reporting,
    subcommand,
)
from scheduler.cli.session import Json, Session, stateful
from scheduler.cli.terminal import FAINT, Block, Cell, Table, Verbatim, styled
from scheduler.cli.times import Times, past_time


@subcommand(epilog=examples("recrawl report", "recrawl report --since 30d --html report.html"))
@click.option("--since", metavar="TIME", default="7d", show_default=True, help="A duration, or an ISO time.")
@click.option("--html", "page", type=click.Path(path_type=Path), metavar="FILE", help="Write a page with charts.")
@reporting
def report(session: Session, since: str, page: Path | None) -> None:
    """Show what became of the releases."""
    connected, now = connect(session, stateful(session.load()), needs=TO_FIND_URLS), utc_now()
    days = days_of(past_time(since, session.zone, now), now)
    found = make_report(connected.queue, days, now)
    if page:
        write_page(found, page)
    session.show(_json(found), [f"The report is in {page}."] if page else _text(found, Times(session.zone, now)))


def write_page(found: Report, path: Path) -> None:
    from scheduler.page.render import render  # the daemon has no use for Jinja and pygal

    try:
        path.write_text(render(found), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"--html: cannot write {path}: {error.strerror}. Give another path.") from None


def _json(found: Report) -> Json:
    data = asdict(found)
    del data["timeline"]
    data["hosts"] = list(map(host_json, found.hosts))
    return {**data.pop("period"), **data}


def host_json(row: HostRow) -> dict[str, object]:
    """The report and `explain HOST` also give the start of a silence as `down_since`."""
    return row._asdict() | {"down_since": row.silent_since}


def _text(found: Report, times: Times) -> Iterator[Block]:
    yield styled(f"The table `{found.queue}`: {summary.title(found)}", "bold")
    yield from ("", *summary.sentences(found), "")
    yield styled(summary.TERMS, FAINT)
    for advice in found.advice:
        yield from section("Advice", advice.message, *map(Verbatim, advice.paste.splitlines()))
    if not found.period.is_empty:
        rows = list(map(_day_cells, found.days))
        yield from section("Days", _table(found, ["DAY", "RELEASED", "FINISHED", "FAILED AGAIN", "PEAK BACKLOG"], rows))
    if found.hosts:
        header = ["HOST", "SKIPPED NOW", "FINISHED", "FAILED AGAIN", "STATE"]
        hosts: list[list[Cell]] = [
            [each.host, each.skipped, each.finished, each.failed_again, summary.state_words(each)]
            for each in found.hosts
        ]
        yield from section("Hosts with the most skipped URLs", _table(found, header, hosts))
    if found.outages:
        yield from section("Their last silences", styled(summary.SILENCES, FAINT), *outage_blocks(found.outages, times))
    yield from error_blocks(found.errors)
    if found.jobs:
        jobs: list[list[Cell]] = [[job.job, job.runs, job.failures, job.missed, job.rows] for job in found.jobs]
        yield from section("Jobs", Table(["JOB", "RUNS", "FAILURES", "MISSED", "ROWS"], jobs, wrapping=[0]))


def _day_cells(day: DayRow) -> list[Cell]:
    outcomes: list[Cell] = [day.finished, day.failed_again] if day.is_tracked else ["not tracked", None]
    return [str(day.day), day.released, *outcomes, day.skipped]


def _table(found: Report, header: Sequence[str], rows: Sequence[Sequence[Cell]]) -> Table:
    """Make a table. Without tracking, the columns that need it are left out."""
    hidden = () if found.tracks_retries else ("FINISHED", "FAILED AGAIN")
    places = [place for place, name in enumerate(header) if name not in hidden]
    return Table([header[place] for place in places], [[row[place] for place in places] for row in rows], wrapping=[0])


def outage_blocks(outages: Sequence[OutageRow], times: Times) -> list[Block]:
    rows: list[list[Cell]] = [
        [
            each.host,
            times.cell(each.began_at, separator="  "),
            format_duration(each.ended_at - each.began_at) if each.ended_at else "until now",
        ]
        for each in outages
    ]
    return [Table(["HOST", "BEGAN", "LASTED"], rows, wrapping=[0]), *times.footnote()]


def error_blocks(errors: Sequence[ErrorRow]) -> list[Block]:
    table = Table(["URLS", "ERROR"], [(each.skipped, each.kind) for each in errors])
    return section("Errors of the URLs that are skipped now", table) if errors else []


def section(heading: str, *blocks: Block) -> list[Block]:
    return ["", styled(heading, "bold"), *blocks]
