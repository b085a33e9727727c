"""What this process knows of its own runs, with or without a database."""

from collections.abc import Mapping
from datetime import datetime

from jobs.result import Counts, RunResult, Throttled
from jobs.run.listener import Listener


class OwnRuns(Listener):
    """Each attribute is by job. The jobs' threads change them, so copy one before going through it."""

    def __init__(self) -> None:
        self.running: dict[str, Throttled | None] = {}
        self.succeeded: dict[str, datetime] = {}
        self._failed: dict[str, RunResult] = {}

    @property
    def failed(self) -> Mapping[str, RunResult]:
        """The last run of each job that has not succeeded here since."""
        return dict(self._failed)

    def started(self, job: str) -> None:
        self.running[job] = None

    def throttled(self, job: str, reason: Throttled | None) -> None:
        self.running[job] = reason

    def finished(self, result: RunResult, added: Counts) -> None:
        self.running.pop(result.job, None)
        if result.status == "success" and result.finished_at:
            self.succeeded[result.job] = result.finished_at
            self._failed.pop(result.job, None)
        elif result.status != "interrupted":
            self._failed[result.job] = result

    def note_hanging(self, failure: RunResult) -> None:
        """It counts as failing from now until it succeeds."""
        self._failed[failure.job] = failure

    def forget(self, failure: RunResult) -> None:
        """It has been cured elsewhere, or its job has gone."""
        if self._failed.get(failure.job) is failure:
            self._failed.pop(failure.job, None)
