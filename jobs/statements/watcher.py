"""Ends a statement that outlasts its time limit, a pause or a stop."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from jobs.db.session import PlainSession
from jobs.errors import DatabaseError, Interrupted, TimedOut
from jobs.run.context import RunContext

_LOOK_EVERY, _CANCEL_AGAIN_AFTER = 0.1, 1  # seconds


class Watcher:
    def __init__(self, ctx: RunContext, *, obeys_a_pause: bool) -> None:
        self._ctx, self._obeys_a_pause = ctx, obeys_a_pause
        self.reason: TimedOut | Interrupted | None = None  # why the run must end
        self.has_ended_the_session = False

    @contextmanager
    def watching(self, session: PlainSession) -> Iterator[None]:
        """Meanwhile a thread cancels the statement if need be. This does not end before that thread has seen it go."""
        has_ended, cancelling = threading.Event(), threading.Lock()

        def watch() -> None:
            while not has_ended.wait(_CANCEL_AGAIN_AFTER if self.reason else _LOOK_EVERY):
                reason = self.reason or self._reason_to_cancel()
                with cancelling:
                    if reason and not has_ended.is_set():
                        self.reason = reason
                        self.has_ended_the_session |= session.cancel()

        threading.Thread(target=watch, name="watch statement", daemon=True).start()
        try:
            yield
        finally:
            with cancelling:
                has_ended.set()

    def raise_if_over(self) -> None:
        if reason := self.reason or self._reason_to_cancel():
            self.reason = reason
            raise reason

    def _reason_to_cancel(self) -> TimedOut | Interrupted | None:
        if self._ctx.stop.time_is_up:
            return Interrupted(
                "It was cancelled because recrawl was told to stop, and it outlasted RECRAWL_STOP_TIMEOUT."
            )
        try:
            self._ctx.check_timeout()
            if self._obeys_a_pause:
                with suppress(DatabaseError):
                    self._ctx.check_pause()
        except (TimedOut, Interrupted) as reason:
            return reason
        return None
