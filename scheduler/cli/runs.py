"""A run, as JSON and as text."""

from collections.abc import Iterator, Mapping

from rich.text import Text

from config.wording import counted
from jobs.queue.policy.rules import by_reason
from jobs.result import Outcomes, Run, RunState
from jobs.run.job import Job
from scheduler.cli.session import Json
from scheduler.cli.terminal import ERROR, FAINT, OK, WARNING, Block, Table, has_screen, joined, styled

_STYLES = {"running": "", "success": OK, "failure": ERROR}


def run_json(run: Run) -> Json:
    duration, error = run.duration_seconds, run.error
    data: dict[str, object] = {
        "job": run.job,
        "status": run.status,
        "state": run.state,
        "dry_run": run.dry_run,
        "rows_affected": run.counts.rows_affected,
        "rows_locked": run.last_try.rows_locked,
        "rows_failed": run.last_try.rows_failed,
        "held": by_reason(run.counts.held),
        "outcomes": vars(run.outcomes),
        "urls_unparsed": run.counts.urls_unparsed,
        "cooldowns_expired": run.counts.cooldowns_expired,
        "steps": [vars(step) for step in run.steps],
        "output": "\n".join(run.last_try.last_output),
        "scheduled_at": run.scheduled_at,
        "started_at": run.started_at,
        "finished_at": run.finished_at,
        "duration_seconds": None if duration is None else round(duration, 3),
        "instance": run.instance,
        "error": error and {"code": error.code, "message": error.message},
    }
    if run.dry_run:
        data["top_hosts"] = _top_hosts(run)
    return data


def run_text(job: Job, run: Run) -> Iterator[Block]:
    opening = f"{run.job}:{' dry run,' if run.dry_run else ''}"
    ending = joined(" ", opening, state_text(run.state), f"in {run.duration_seconds or 0:.1f}s.")
    first, *more = job.summary(run) or [""]
    yield joined("\n" if has_screen() else " ", joined(" ", ending, first), *more)
    yield from step_lines(run)
    if not job.is_command:  # whose output has been logged
        yield from (styled(f"| {line.expandtabs()}", FAINT) for line in run.last_try.last_output)
    for name, hosts in _top_hosts(run).items():
        if hosts:
            yield ""
            yield Table(["HOST", name.upper()], list(hosts.items()), wrapping=[0])


def step_lines(run: Run) -> Iterator[Text]:
    """A job of one statement needs none, unless that is in doubt."""
    if len(run.steps) == 1 and run.steps[0].status != "in_doubt":
        return
    for number, step in enumerate(run.steps, start=1):
        done = f"{counted(step.rows, 'row')} in {step.duration_seconds:.1f}s"
        text, style = {
            "success": (done, FAINT),
            "rolled_back": (f"{done}, rolled back", FAINT),
            "failure": (f"failed after {step.duration_seconds:.1f}s", ERROR),
            "running": ("running", OK),
            "in_doubt": ("in doubt", WARNING),
        }[step.status]
        yield styled(f"Step {number} (line {step.line}): {text}.", style)


def state_text(state: RunState) -> Text:
    return styled(state.replace("_", " "), _STYLES.get(state, WARNING))


def outcomes_text(outcomes: Outcomes) -> str:
    return f"{outcomes.finished:,} finished, {outcomes.failed_again:,} failed again, {outcomes.pending:,} pending"


def _top_hosts(run: Run) -> Mapping[str, Mapping[str, int]]:
    return {"released": run.last_try.released_by_host, "held": run.last_try.held_by_host}
