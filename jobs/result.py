"""A run: how far it has got, what it has counted, and how it has ended."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, ClassVar, Literal, NamedTuple

from config.errors import RecrawlError
from jobs.errors import ORPHANED, ROWS_LOCKED, TRANSIENT, DeletesHeld, Interrupted, LeaseLost

RunStatus = Literal["running", "success", "partial", "failure", "interrupted"]
ENDINGS: tuple[RunStatus, ...] = ("success", "partial", "failure", "interrupted")
# Programs are shown the last three as `interrupted`. Unlike a run that is, they do not go on.
RunState = Literal[RunStatus, "cut_off", "missed", "left_out"]
Throttled = Literal["idle", "busy", "replica_lag"]


@dataclass(frozen=True)
class Cursor:
    """The rows in (after, upto] are still to do. `upto` is fixed at the start, so every run comes to an end."""

    key_names: tuple[str, ...]
    after: Any  # a key, or None, as is the next
    upto: Any

    @property
    def is_finished(self) -> bool:
        return bool(self.after == self.upto)


@dataclass(frozen=True)
class Position:
    """How far a run has got. It is stored with each commit, so that another process can go on from there."""

    step: int = 0  # how many statements are done
    cursor: Cursor | None = None  # within the next one, if that runs in batches and has begun


START = Position()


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
    def is_transient(self) -> bool:
        return self.code in (*(kind.code for kind in (*TRANSIENT, Interrupted, LeaseLost)), ORPHANED, ROWS_LOCKED)

    @property
    def state(self) -> RunState:
        """The state of a run that ends with this failure."""
        if self.code == Interrupted.code:
            return "cut_off" if self.is_final else "interrupted"
        return "left_out" if self.code == DeletesHeld.code else "failure"


@dataclass(frozen=True, kw_only=True)
class TryResult:
    """What a job returns at the end of a try, beside the counts that it has committed on the way."""

    rows_locked: int = 0  # rows that someone else held for as long as we kept coming back
    rows_failed: int = 0  # rows that the server refused to change
    refusal: str | None = None  # the first of those rows, and the server's message
    gave_up: bool = False  # so many rows were refused that the rest were not tried
    outcomes_noted: Outcomes = Outcomes()  # of earlier runs' releases
    released_by_host: Mapping[str, int] = field(default_factory=dict)  # A dry run's largest.
    held_by_host: Mapping[str, int] = field(default_factory=dict)  # A dry run's largest.
    failure: Failure | None = None
    stall: str | None = None  # the cause and the remedy, if its runs succeed but nobody takes up their work
    last_output: tuple[str, ...] = ()
    is_mailed: bool = False  # Cron would have mailed that output.
    last_step: StepResult | None = None  # A command's is stored with the run's end, so neither lacks the other.
    remarks: tuple[str, ...] = ()  # sentences for the person who started the run


@dataclass(frozen=True, kw_only=True)
class Run:
    """A job's work for one scheduled time, or for one `recrawl run`. It may take several tries."""

    id: int = 0  # of its row in history; 0 until it has one
    job: str
    state: RunState
    only_host: str | None = None  # or several, with spaces between them
    fingerprint: str | None = None  # of the job's SQL when the run began
    dry_run: bool = False
    scheduled_at: datetime | None = None
    started_at: datetime
    finished_at: datetime | None = None
    duration_seconds: float | None = None
    instance: str | None = None
    tries: int = 1
    seconds_until_retry: float = 0
    position: Position = START
    counts: Counts = field(default_factory=Counts)
    outcomes: Outcomes = Outcomes()  # of this run's releases, as far as later runs have noted them
    steps: tuple[StepResult, ...] = ()  # those that have been begun
    last_try: TryResult = field(default_factory=TryResult)
    error: Failure | None = None

    # A job's last failure is stored as the JSON of its run, in which `last_try` was released as "report".
    __pydantic_config__: ClassVar[dict[str, object]] = {
        "alias_generator": lambda name: "report" if name == "last_try" else name,
        "serialize_by_alias": True,
    }

    @classmethod
    def refused(cls, job: str, failure: Failure, now: datetime, scheduled_at: datetime | None = None) -> "Run":
        """A run that could not even begin."""
        return cls(job=job, state="failure", scheduled_at=scheduled_at, started_at=now, finished_at=now, error=failure)

    @property
    def status(self) -> RunStatus:
        match self.state:
            case "cut_off" | "missed" | "left_out":
                return "interrupted"
            case status:
                return status

    @property
    def has_gone_wrong(self) -> bool:
        return self.state not in ("running", "success", "interrupted")

    @property
    def is_half_done(self) -> bool:
        """Whether some rows have had their batch, and others have yet to be tried."""
        has_tried_every_row = self.state in ("success", "partial") or self.last_try.rows_failed > 0
        return self.position.cursor is not None and not has_tried_every_row


class Finding(NamedTuple):
    """One line of `recrawl check`."""

    level: Literal["ok", "warning", "error"]
    topic: str
    message: str
    error: RecrawlError | None = None
