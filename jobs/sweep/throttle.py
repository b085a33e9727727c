"""Waiting before the next piece of work, for the sake of a busy server or a lagging replica."""

import time
from dataclasses import dataclass
from typing import NamedTuple

import structlog

from config.settings import ThrottleSettings
from jobs.db.database import Database
from jobs.errors import DatabaseError
from jobs.result import Throttled
from jobs.run.context import RunContext

log = structlog.get_logger()

_CHECK_EVERY = 0.25


class Obstacle(NamedTuple):
    reason: Throttled
    detail: str


@dataclass(frozen=True)
class Throttles:
    """The limits that the operator has set, and the servers on which to measure them."""

    settings: ThrottleSettings
    database: Database
    replica: Database | None

    def obstacle(self) -> Obstacle | None:
        """What a run would wait for now."""
        if limit := self.settings.throttle_max_threads:
            with self.database.connect() as conn:
                if (threads := self.database.dialect.busy_threads(conn)) > limit:
                    return Obstacle(
                        "busy", f"{threads} statements are running, over RECRAWL_THROTTLE_MAX_THREADS={limit}"
                    )
        if replica := self.replica:
            try:
                with replica.connect() as conn:
                    lag = replica.dialect.replica_lag(conn)
            except DatabaseError as error:
                return Obstacle("replica_lag", f"the lag is unknown: {error.cause}")
            if lag is None:
                return Obstacle("replica_lag", f"the lag is unknown: {replica.url} is not replicating")
            if lag > self.settings.throttle_max_lag.total_seconds():
                return Obstacle("replica_lag", f"{replica.url} is {lag:.0f} s behind, over RECRAWL_THROTTLE_MAX_LAG")
        return None


class Throttle:
    """Applies the throttles to one run."""

    def __init__(self, ctx: RunContext, throttles: Throttles) -> None:
        self._ctx, self._throttles = ctx, throttles
        self.idle_share = throttles.settings.throttle_idle
        self._working_since = time.monotonic()
        self._checked_at = float("-inf")
        self._logged: set[Throttled] = set()

    def wait(self) -> None:
        """Returns when the next piece of work may start. Raises if the run should end here."""
        self._ctx.check_in()
        if idle := self.idle_share:
            worked = time.monotonic() - self._working_since
            self._sleep(Obstacle("idle", f"{idle:.0%} of the time"), worked * idle / (1 - idle))
        if time.monotonic() - self._checked_at > _CHECK_EVERY:
            while obstacle := self._throttles.obstacle():
                self._sleep(obstacle, _CHECK_EVERY)
            self._checked_at = time.monotonic()
            if self._logged - {"idle"}:
                log.info("run no longer throttled", job=self._ctx.job)
                self._logged &= {"idle"}
        self._ctx.listener.throttled(self._ctx.job, None)
        self._working_since = time.monotonic()

    def _sleep(self, obstacle: Obstacle, seconds: float) -> None:
        if obstacle.reason not in self._logged:
            self._logged.add(obstacle.reason)
            log.info("run throttled", job=self._ctx.job, reason=obstacle.reason, detail=obstacle.detail)
        self._ctx.listener.throttled(self._ctx.job, obstacle.reason)
        self._ctx.sleep(seconds)
