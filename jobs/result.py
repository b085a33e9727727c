"""What a run reports."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple

from config.errors import RecrawlError
from jobs.errors import Interrupted

RunStatus = Literal["running", "success", "partial", "failure", "interrupted"]
Throttled = Literal["idle", "busy", "replica_lag"]


@dataclass(frozen=True)
class Counts:
    """What a run has done so far. Each batch adds to them in its own transaction, so they are exact."""

    rows_affected: int = 0
    held: Counter[str] = field(default_factory=Counter)  # URLs, by the reason
    urls_unparsed: int = 0
    cooldowns_expired: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __sub__(self, other: "Counts") -> "Counts":
        return Counts(*(a - b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


@dataclass(frozen=True)
class Outcomes:
    """What the crawler made of released URLs."""

    finished: int = 0
    failed_again: int = 0
    pending: int = 0


@dataclass(frozen=True, kw_only=True)
class StepResult:
    """One statement of an SQL job. A step that may not be repeated is stored as `in_doubt` before it is sent."""

    line: int
    status: Literal["success", "failure", "rolled_back", "running", "in_doubt"]
    rows: int = 0  # that the server reports as changed, or as returned
    duration_seconds: float = 0


class Failure(NamedTuple):
    code: str
    message: str
    exit_status: int = 1
    is_final: bool = False  # the run gets no further try

    @classmethod
    def of(cls, error: RecrawlError) -> "Failure":
        return cls(error.code, str(error), error.exit_status, error.is_final)

    @property
    def status(self) -> RunStatus:
        return "interrupted" if self.code == Interrupted.code else "failure"


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a job returns at the end of a try, beside the counts that it has committed on the way."""

    rows_locked: int = 0  # rows that someone else held for as long as we kept coming back
    rows_failed: int = 0  # rows that the server refused to change
    refusal: str | None = None  # the first of those rows, and the server's message
    gave_up: bool = False  # so many rows were refused that the rest were not tried
    outcomes_noted: Outcomes = Outcomes()  # of earlier runs' releases
    released_by_host: Mapping[str, int] = field(default_factory=dict)  # only in a dry run
    held_by_host: Mapping[str, int] = field(default_factory=dict)  # only in a dry run
    last_output: tuple[str, ...] = ()  # of a crontab command, as are the next two
    failure: Failure | None = None
    last_step: StepResult | None = None  # It is stored with the run's end, so that neither is without the other.
    remarks: tuple[str, ...] = ()  # sentences for the person who started the run


@dataclass(frozen=True, kw_only=True)
class RunResult:
    job: str
    status: RunStatus
    started_at: datetime
    finished_at: datetime | None = None
    scheduled_at: datetime | None = None
    duration_seconds: float | None = None
    dry_run: bool = False
    instance: str | None = None
    counts: Counts = field(default_factory=Counts)
    outcomes: Outcomes = Outcomes()  # of this run's releases, as far as later runs have noted them
    steps: tuple[StepResult, ...] = ()  # those that have been begun
    report: Report = field(default_factory=Report)
    error: Failure | None = None

    @classmethod
    def refused(cls, job: str, error: RecrawlError, now: datetime, scheduled_at: datetime | None = None) -> "RunResult":
        """A run that could not even be claimed."""
        failure = Failure.of(error)
        return cls(job=job, status="failure", scheduled_at=scheduled_at, started_at=now, finished_at=now, error=failure)


class Finding(NamedTuple):
    """One line of `recrawl check`."""

    level: Literal["ok", "warning", "error"]
    topic: str
    message: str
    error: RecrawlError | None = None
