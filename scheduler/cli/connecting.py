"""Opening the database for a command. A shell often lacks some of the daemon's settings, and must be told."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

import structlog

from config.errors import SettingsError
from config.loading import Config
from jobs.admin.drift import REMEDY, Drift, can_see_daemons, find_drift, read_daemons, variables_to_borrow
from jobs.assembly import Assembly
from jobs.catalog import all_jobs
from jobs.errors import Denied, StateError
from jobs.queue.crawl_queue import CrawlQueue
from jobs.queue.forecast import Forecast
from jobs.queue.tables.hosts import Host
from jobs.run.job import Job
from jobs.run.settings_drift import describe
from jobs.state.daemons import DaemonRecord
from scheduler.cli.session import Session

log = structlog.get_logger()


@dataclass(frozen=True)
class Connected:
    config: Config
    assembly: Assembly
    drift: list[Drift]  # between `config` and the daemons

    @property
    def jobs(self) -> list[Job]:
        return all_jobs(self.config, self.assembly)

    @property
    def queue(self) -> CrawlQueue:
        return self.assembly.queue(self.config.retry_rules)

    def forecast(self, now: datetime, hosts: Sequence[Host] = ()) -> Forecast:
        return Forecast(self.queue, now, hosts)

    @property
    def lacks_a_daemon(self) -> bool:
        """Whether we know that none is alive."""
        with suppress(Denied, StateError):
            return can_see_daemons(self.assembly) and not read_daemons(self.assembly)
        return False


def connect(session: Session, config: Config, *, writes: bool = True) -> Connected:
    """Connect for a command that changes things. A variable that this shell leaves unset takes the daemon's value."""
    assembly = session.open(config)
    if writes:
        assembly.store.upgrade()  # only then can the daemons' settings be read
    return _borrowing(session, config, assembly, only_unset=True)


def connect_as_the_daemon(session: Session, config: Config) -> Connected:
    """Connect with all of the daemon's values, for a command that says what the daemon will do."""
    return _borrowing(session, config, session.open(config), only_unset=False)


def _borrowing(session: Session, config: Config, assembly: Assembly, *, only_unset: bool) -> Connected:
    if not (drift := find_drift(config, _daemons(assembly))):
        return Connected(config, assembly, [])
    borrowed = _load_first_usable(session, variables_to_borrow(config, drift[0].daemon, only_unset=only_unset))
    if borrowed:
        assembly.close()
        config, assembly = borrowed, session.open(borrowed)
    elif only_unset:
        raise SettingsError(f"{drift[0]} They do not go together with this shell's. {REMEDY}")
    if left := find_drift(config, [drift[0].daemon]):
        names = ", ".join(difference.variable for difference in left[0].differences)
        note = f"This command does not use the daemon's {names}. {REMEDY}"
    else:
        note = "This command uses the daemon's."
    _warn(session, drift[0], note)
    for other in drift[1:]:
        _warn(session, other, "The daemons differ from each other too. See `recrawl check`.")
    return Connected(config, assembly, left)


def _load_first_usable(session: Session, choices: Iterable[Mapping[str, str]]) -> Config | None:
    for variables in choices:
        with suppress(SettingsError):
            return session.load_with(variables)
    return None


def warn_of_drift(session: Session, config: Config, assembly: Assembly) -> None:
    for drift in find_drift(config, _daemons(assembly)):
        _warn(session, drift, REMEDY)


def _daemons(assembly: Assembly) -> list[DaemonRecord]:
    """A command that needs none of our tables must still work for an account that may not read them."""
    with suppress(Denied, StateError):
        return read_daemons(assembly)
    return []


def _warn(session: Session, drift: Drift, advice: str) -> None:
    if session.logs_json:
        variables = [difference.variable for difference in drift.differences]
        log.warning("settings differ", variables=variables, detail=f"{drift} {advice}")
    else:
        details = describe(drift.differences, "here", "there")
        session.remark("warning", f"The daemon {drift.daemon.instance} has other settings. {advice}", details)
