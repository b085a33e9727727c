"""What can go wrong in a job. `code` and `exit_status` are public."""

from collections.abc import Iterator
from contextlib import contextmanager

from config.errors import RecrawlError


class MappingError(RecrawlError):
    """The settings do not fit the crawler's tables."""

    code = "mapping"
    exit_status = 2


class StateError(RecrawlError):
    """Our own tables cannot be created, or are from a later release."""

    code = "state"
    exit_status = 2


class MigrationDue(StateError):
    """Our own tables are from an earlier release, and the command at hand may not write."""


class WouldStopSubscribers(StateError):
    """A publication would include our new tables."""


class DatabaseError(RecrawlError):
    """Keeps the cause apart from the remedy, for a caller that knows a better remedy."""

    code = "database"
    remedy = "Look for the cause in the server's log."

    def __init__(self, cause: str, remedy: str | None = None) -> None:
        self.cause, self.remedy = cause, remedy or self.remedy
        super().__init__(f"{self.cause} {self.remedy}")


class Unreachable(DatabaseError):
    code = "database_unreachable"
    remedy = "Check that the server is up, and the host and port in RECRAWL_DATABASE_URL."


class LimitReached(Unreachable):
    """The server, or the account, allows no more connections or statements for now."""

    remedy = "Raise that limit on the server, or lower RECRAWL_DATABASE_MAX_CONNECTIONS."


class TooSlow(DatabaseError):
    """The server ended a statement that had used up its time."""

    code = "database_timeout"
    remedy = "Look at the server's load, or raise RECRAWL_DATABASE_TIMEOUT."


class LoginRefused(DatabaseError):
    code = "database_login"
    exit_status = 2
    remedy = "Check the user, password, database name and TLS options in RECRAWL_DATABASE_URL."


class Denied(DatabaseError):
    code = "database_denied"
    exit_status = 2
    remedy = "Grant it to this account; docs/deployment.md lists the grants."


class ReadOnly(DatabaseError):
    code = "database_read_only"
    remedy = "Point RECRAWL_DATABASE_URL at the primary, or make it writable again."


class NoSuchTable(DatabaseError):
    remedy = "Run `recrawl check` to see which table is missing."


class RowRefused(DatabaseError):
    """A constraint, a trigger or a value stands in the way of one row. Other rows may well be written."""

    remedy = "Correct the row, or the constraint or trigger that refuses it."


class Contention(DatabaseError):
    """We gave way to someone else's lock."""

    code = "database_locked"
    remedy = "Look for a long transaction, a table lock or a pending ALTER TABLE."


class Bug(RecrawlError):
    """An exception that recrawl did not expect. Its text is left out, because it may quote a secret."""

    code = "internal"

    def __init__(self, error: Exception) -> None:
        super().__init__(f"A bug in recrawl ({type(error).__name__}). Please report it.")

    @property
    def traceback(self) -> dict[str, BaseException | None]:
        return {"exc_info": self.__cause__}


@contextmanager
def reporting_bugs() -> Iterator[None]:
    """Turn an unexpected exception into an error of ours, so that it counts as trouble like any other."""
    try:
        yield
    except RecrawlError:
        raise
    except Exception as error:
        raise Bug(error) from error


class NotFound(RecrawlError):
    code = "not_found"


class Busy(RecrawlError):
    code = "running_elsewhere"
    exit_status = 75

    def __init__(self, message: str, job: str | None = None) -> None:
        super().__init__(message)
        self.job = job


class Interrupted(RecrawlError):
    code = "interrupted"


class LeaseLost(Interrupted):
    code = "lease_lost"

    def __init__(self) -> None:
        super().__init__(
            "This process has lost its lease: it stalled for too long, or the database has moved. "
            "If that happens often, raise RECRAWL_LEASE_DURATION."
        )


class DeletesHeld(RecrawlError):
    """A clean-up could delete URLs that a rule is holding."""

    code = "deletes_held"
    is_final = True


class TimedOut(RecrawlError):
    code = "timeout"
    is_final = True


class InDoubt(RecrawlError):
    """Nobody can tell whether a step of a script took effect."""

    code = "in_doubt"
    is_final = True


class NotResumed(RecrawlError):
    code = "not_resumed"
    is_final = True


# These codes belong to no exception, because only a stored run has them.
TOO_LATE, OUT_OF_TURN, ORPHANED, ROWS_LOCKED = "too_late", "out_of_turn", "orphaned", "rows_locked"
TRANSIENT = (Unreachable, Contention, ReadOnly)
