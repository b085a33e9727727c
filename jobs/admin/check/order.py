"""Which jobs take turns, and what a daemon would do with the times that have passed."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from config.times import format_duration
from jobs.assembly import Assembly
from jobs.errors import StateError
from jobs.result import Finding
from jobs.run.job import Job
from jobs.run.plan import Decision, missed_because, plan
from jobs.run.registry import preview
from jobs.state.snapshot import JobState


def findings(assembly: Assembly, jobs: Sequence[Job], now: datetime) -> Iterator[Finding]:
    try:
        state = assembly.readable_state()
    except StateError:  # Another topic says so.
        state = assembly.store.scratch()
    snapshot = preview(state, jobs, now, with_tables=True)
    for group in _groups([snapshot.ours[job.name] for job in jobs if not job.schedule.is_off]):
        if any(job.fingerprint for job in group):
            yield Finding("ok", "order", _turns_of(group))
    for name, decision in plan(snapshot, now).items():
        if news := _what_is_due(decision, now):
            yield Finding("warning" if decision.missed or decision.refusal else "ok", "order", f"{name}: {news}")


def _groups(jobs: Sequence[JobState]) -> list[list[JobState]]:
    """The jobs that are tied to each other by their tables, each group in the order of the file."""
    groups: list[list[JobState]] = []
    for job in jobs:
        tied = [
            group
            for group in groups
            if any(job.definition.footprint.overlaps(each.definition.footprint) for each in group)
        ]
        groups = [group for group in groups if group not in tied] + [[*(each for group in tied for each in group), job]]
    return [sorted(group, key=lambda job: job.definition.rank) for group in groups if len(group) > 1]


def _turns_of(group: Sequence[JobState]) -> str:
    sentence = f"These jobs take turns, because they share tables: {', '.join(job.name for job in group)}."
    cleanups = [job.name for job in group if job.definition.footprint.is_cleanup]
    if cleanups and any(job.definition.footprint.changes_rows for job in group):
        return (
            f"{sentence} These only delete, and are left out unless the others have succeeded: {', '.join(cleanups)}."
        )
    return sentence


def _what_is_due(decision: Decision, now: datetime) -> str | None:
    if decision.missed:
        return f"A time is not made up. {missed_because(decision.job.name, decision.missed.last, now).message}"
    if decision.refusal:
        return f"A run is left out. {decision.refusal.message}"
    if times := decision.job.queued:
        due = f"Its run was due {format_duration(now - times.last)} ago."
        return f"{due} {decision.reason or 'A daemon makes it up as soon as it starts.'}"
    return None
