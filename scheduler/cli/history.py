"""history."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import click
from rich.text import Text

from config.times import EPOCH, format_duration, utc_now
from config.wording import counted
from jobs.catalog import find_job
from jobs.result import Counts, Outcomes, Run
from jobs.run.plan import plan
from jobs.run.registry import preview
from jobs.state.history import recent_runs
from scheduler.cli.connecting import connect
from scheduler.cli.options import (
    LIMIT,
    examples,
    reporting,
    subcommand,
)
from scheduler.cli.runs import outcomes_text, run_json, state_text, step_lines
from scheduler.cli.session import Session, stateful
from scheduler.cli.terminal import ERROR, FAINT, WARNING, Block, Cell, Table, has_screen, joined, styled
from scheduler.cli.times import Times, past_time

_LATE = 60  # seconds after its scheduled time
_MOST_RUNS_READ = 50_000


@dataclass
class Fold:
    """A run, and the earlier runs of its job that are folded into it."""

    run: Run
    earlier: int = 0
    since: datetime | None = None  # when the oldest of those started


def folded_history(newest_runs: Callable[[int], Sequence[Run]], limit: int) -> list[Fold]:
    """Fold runs into at most `limit` lines, so that a minutely job that changes nothing hides no other.

    `newest_runs` is asked for more and more runs, until those fill the lines.
    """
    count = limit
    while True:
        runs = newest_runs(count)
        folds = fold(runs)
        if len(folds) > limit or len(runs) < count or count >= _MOST_RUNS_READ:
            return folds[:limit]
        count = min(count * 10, _MOST_RUNS_READ)


def fold(newest_first: Sequence[Run]) -> list[Fold]:
    """Between two runs that changed something or failed, each job's uneventful runs become one line."""
    folds: list[Fold] = []
    open_folds: dict[str, Fold] = {}
    for run in newest_first:
        if run.status != "success" or replace(run.counts, held=Counter(), urls_unparsed=0) != Counts():
            open_folds.clear()
            folds.append(Fold(run))
        elif into := open_folds.get(run.job):
            into.earlier, into.since = into.earlier + 1, run.started_at
        else:
            folds.append(open_folds.setdefault(run.job, Fold(run)))
    return folds


@subcommand(epilog=examples("recrawl history", "recrawl history --job reset --limit 100 --json"))
@click.option("--limit", type=LIMIT, default=20, show_default=True, help="How many runs.")
@click.option("--job", metavar="JOB", help="Only this job's runs.")
@click.option("--since", metavar="TIME", help="Only runs since an ISO time, or in the last 3d, say.")
@reporting
def history(session: Session, limit: int, job: str | None, since: str | None) -> None:
    """List past runs, newest first.

    Runs that changed nothing are folded into one line. --json lists every run.
    """
    connected = connect(session, stateful(session.load()))
    state = connected.assembly.store.for_reading()
    start = past_time(since, session.zone, utc_now()) if since else EPOCH

    def newest_runs(count: int) -> list[Run]:
        with state.database.connect() as conn:
            return recent_runs(state, conn, job=job, limit=count, since=start)

    runs = newest_runs(limit)
    if job and not runs:  # a job that has left the crontab still has its history
        find_job(connected.jobs, job)
    folds = [] if session.as_json else folded_history(newest_runs, limit)
    now = utc_now()
    waiting = [
        f"{name} has a run that is waiting. {decision.reason}"
        for name, decision in plan(preview(state, connected.jobs, now), now).items()
        if decision.reason and job in (None, name)
    ]
    table = _text(folds, Times(session.zone, now)) if runs or not since else ["No runs in that time."]
    session.show({"runs": list(map(run_json, runs))}, [*table, *waiting])


def _text(folds: Sequence[Fold], times: Times) -> Iterator[Block]:
    if not folds:
        yield "No runs yet."
        return
    header = ["STARTED", "JOB", "STATUS", "ROWS", "HELD", "TOOK", *([] if has_screen() else ["SCHEDULED"])]
    notes = {number: joined("\n" if has_screen() else " ", *_notes(fold, times)) for number, fold in enumerate(folds)}
    yield Table(header, [_row(fold.run, times)[: len(header)] for fold in folds], wrapping=[1], notes=notes)
    yield from times.footnote()


def _row(run: Run, times: Times) -> list[Cell]:
    return [
        times.cell(run.started_at, separator="  "),
        run.job,
        state_text(run.state),
        run.counts.rows_affected,
        run.counts.held.total(),
        _took(run),
        times.cell(run.scheduled_at),
    ]


def _took(run: Run) -> str | None:
    if run.duration_seconds is None:
        return None
    seconds = run.duration_seconds
    return f"{seconds:.1f}s" if seconds < 100 else format_duration(timedelta(seconds=seconds))


def _notes(fold: Fold, times: Times) -> Iterator[Text]:
    run = fold.run
    if fold.since:
        yield styled(f"And {counted(fold.earlier, 'run')} like it since {times.in_sentence(fold.since)}.", FAINT)
    delay = run.started_at - (run.scheduled_at or run.started_at)
    if delay.total_seconds() > _LATE and run.state not in ("missed", "left_out"):
        yield styled(f"It started {format_duration(delay)} late.", WARNING)
    if run.counts.cooldowns_expired:
        yield styled(f"{counted(run.counts.cooldowns_expired, 'cooldown')} expired.", FAINT)
    if run.outcomes != Outcomes():
        more = " Each reset updates these counts." if run.outcomes.pending else ""
        yield styled(f"Outcomes: {outcomes_text(run.outcomes)}.{more}", FAINT)
    if run.last_try.rows_failed and not (run.error and run.error.code == "rows_failed"):  # That error has the count.
        yield styled(f"{counted(run.last_try.rows_failed, 'row')} refused.", ERROR)
    yield from step_lines(run)
    if run.error:
        yield styled(run.error.message)
    lines = run.last_try.last_output if run.error else run.last_try.last_output[-1:]
    yield from (styled(f"| {line.expandtabs()}", FAINT) for line in lines)
