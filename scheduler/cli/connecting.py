"""Opening the database for a command, under one rule for its settings.

What the shell or its env file sets wins. What that leaves unset comes from what the live daemon was given.
"""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

import structlog

from config.errors import SettingsError
from config.loading import Config
from config.settings import variable
from config.sources import Source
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

# What a command needs. If the daemon has one of these variables and the command cannot get it, it is refused.
TO_FIND_URLS = tuple(map(variable, ("urls_where", "urls_url_sql")))
TO_JUDGE_URLS = (*TO_FIND_URLS, variable("retry_rules"))
TO_RELEASE_URLS = (*TO_JUDGE_URLS, variable("urls_set"))
_FILES = tuple(map(variable, ("crontab", "sql_jobs", "retry_rules")))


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


def connect(
    session: Session, config: Config, *, writes: bool = False, needs: Collection[str] = (), warn: bool = True
) -> Connected:
    """Connect, and fill in from the live daemon what `config` leaves unset. A command that `writes` migrates first."""
    assembly = session.open(config)
    if writes:
        assembly.store.upgrade()  # only then can the daemons' settings be read
    if not (daemons := _daemons(assembly)):
        return Connected(config, assembly, [])
    newest = daemons[-1]
    config = _with_the_daemons_variables(session, newest)
    assembly.close()
    for name in needs:
        if name in newest.given and name not in config.given:
            why = "Its file is not on this machine" if name in _FILES else "SQL is never taken from recrawl's tables"
            raise SettingsError(
                f"{name}: the daemon {newest.instance} has it, and this command needs it. {why}. "
                "Set it here too, for example with --env-file."
            )
    drift = find_drift(config, daemons)
    for each in drift if warn else ():
        _warn(session, each)
    return Connected(config, session.open(config), drift)


def _with_the_daemons_variables(session: Session, daemon: DaemonRecord) -> Config:
    borrowed = variables_to_borrow(daemon)
    usable = {name: text for name, text in borrowed.items() if name not in _FILES or os.access(text, os.R_OK)}
    try:
        return session.load_with(daemon=Source.named(f"the daemon {daemon.instance}", usable))
    except SettingsError as error:
        raise SettingsError(f"{error}\nWhat this shell leaves unset comes from the daemon {daemon.instance}.") from None


def _daemons(assembly: Assembly) -> list[DaemonRecord]:
    """A command that needs none of our tables must still work for an account that may not read them."""
    with suppress(Denied, StateError):
        return read_daemons(assembly)
    return []


def _warn(session: Session, drift: Drift) -> None:
    if session.logs_json:
        variables = [difference.variable for difference in drift.differences]
        log.warning("settings differ", variables=variables, detail=f"{drift} {REMEDY}")
    else:
        details = describe(drift.differences, "here", "there")
        opening = f"This command's settings differ from those of the daemon {drift.daemon.instance}."
        session.remark("warning", opening, details)
