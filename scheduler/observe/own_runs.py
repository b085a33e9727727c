"""What this process knows of its own runs, with or without a database."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime

from jobs.result import Counts, Run, Throttled
from jobs.run.listener import Listener
from jobs.state.snapshot import JobState, Snapshot


class OwnRuns(Listener):
    """What this process knows of its runs, by job. The jobs' threads change these, so go through a copy."""

    def __init__(self) -> None:
        self.running: dict[str, Throttled | None] = {}
        self._succeeded: dict[str, datetime] = {}
        self._failed: dict[str, Run] = {}

    @property
    def failed(self) -> Mapping[str, Run]:
        """The failures that our tables may not show: those of local commands, and runs that found no database."""
        return dict(self._failed)

    def started(self, job: str) -> None:
        self.running[job] = None

    def throttled(self, job: str, reason: Throttled | None) -> None:
        self.running[job] = reason

    def finished(self, run: Run, added: Counts) -> None:
        self.running.pop(run.job, None)
        if run.state == "success" and run.finished_at:
            self._succeeded[run.job] = run.finished_at
            self._failed.pop(run.job, None)
        elif run.state == "failure" and not run.id:
            self.note_failure(run)

    def note_failure(self, run: Run) -> None:
        self._failed[run.job] = run

    def laid_over(self, snapshot: Snapshot) -> Snapshot:
        """The snapshot, with what has happened here since it was read or could not be stored."""

        def with_own(job: JobState) -> JobState:
            here, stored = self._succeeded.get(job.name), job.last_success_at
            # A local command's success on another host says nothing of this one.
            succeeded_at = here if here and (job.definition.is_local or not stored or here > stored) else stored
            is_cured = here and job.failure and here >= (job.failure.finished_at or job.failure.started_at)
            failure = self._failed.get(job.name) or (None if is_cured else job.failure)
            return replace(job, last_success_at=succeeded_at, failure=failure)

        return replace(snapshot, jobs=[with_own(job) if job.is_ours else job for job in snapshot.jobs])

    def forget_what_is_over(self, snapshot: Snapshot) -> None:
        for name, failure in self.failed.items():
            if _is_over(failure, snapshot.ours.get(name)) and self._failed.get(name) is failure:
                self._failed.pop(name, None)


def _is_over(failure: Run, job: JobState | None) -> bool:
    if job is None or not job.has_daemon:
        return True
    if job.definition.is_local:  # It runs on every host, so only a run by hand speaks for a host other than its own.
        return job.succeeded_by_hand_at is not None and job.succeeded_by_hand_at > (
            failure.finished_at or failure.started_at
        )
    if job.last_success_at and job.last_success_at > failure.started_at:
        return True
    return job.served_until is not None and job.served_until >= (failure.scheduled_at or failure.started_at)
