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


def run_json(result: Run) -> Json:
    duration, error = result.duration_seconds, result.error
    data: dict[str, object] = {
        "job": result.job,
        "status": result.status,
        "state": result.state,
        "dry_run": result.dry_run,
        "rows_affected": result.counts.rows_affected,
        "rows_locked": result.report.rows_locked,
        "rows_failed": result.report.rows_failed,
        "held": by_reason(result.counts.held),
        "outcomes": vars(result.outcomes),
        "urls_unparsed": result.counts.urls_unparsed,
        "cooldowns_expired": result.counts.cooldowns_expired,
        "steps": [vars(step) for step in result.steps],
        "output": "\n".join(result.report.last_output),
        "scheduled_at": result.scheduled_at,
        "started_at": result.started_at,
        "finished_at": result.finished_at,
        "duration_seconds": None if duration is None else round(duration, 3),
        "instance": result.instance,
        "error": error and {"code": error.code, "message": error.message},
    }
    if result.dry_run:
        data["top_hosts"] = _top_hosts(result)
    return data


def run_text(job: Job, result: Run) -> Iterator[Block]:
    opening = f"{result.job}:{' dry run,' if result.dry_run else ''}"
    ending = joined(" ", opening, state_text(result.state), f"in {result.duration_seconds or 0:.1f}s.")
    first, *more = job.summary(result) or [""]
    yield joined("\n" if has_screen() else " ", joined(" ", ending, first), *more)
    yield from step_lines(result)
    if not job.is_command:  # whose output has been logged
        yield from (styled(f"| {line.expandtabs()}", FAINT) for line in result.report.last_output)
    for name, hosts in _top_hosts(result).items():
        if hosts:
            yield ""
            yield Table(["HOST", name.upper()], list(hosts.items()), wrapping=[0])


def step_lines(result: Run) -> Iterator[Text]:
    """A job of one statement needs none, unless that is in doubt."""
    if len(result.steps) == 1 and result.steps[0].status != "in_doubt":
        return
    for number, step in enumerate(result.steps, start=1):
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
    return f"{outcomes.finished} finished, {outcomes.failed_again} failed again, {outcomes.pending} pending"


def _top_hosts(result: Run) -> Mapping[str, Mapping[str, int]]:
    return {"released": result.report.released_by_host, "held": result.report.held_by_host}
