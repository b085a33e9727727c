"""The live daemons' settings: what a command takes from them, and how its own still differ."""

from collections.abc import Sequence
from dataclasses import dataclass

from config.in_force import MASK
from config.loading import Config
from config.settings import variable
from jobs.assembly import Assembly
from jobs.run.settings_drift import Difference, describe, differences, is_about_the_queue
from jobs.state.daemons import DaemonRecord, live_daemons
from jobs.state.migrate import REVISIONS, stored_revision

REMEDY = "Give this command the daemon's settings, for example with --env-file. If you edited them, restart the daemon."
# The crawler's account may be able to write our tables. So they must not choose our SQL, or who gets the password.
_NEVER_BORROWED = set(map(variable, ("urls_where", "urls_set", "urls_url_sql", "throttle_replica_url")))


@dataclass(frozen=True)
class Drift:
    daemon: DaemonRecord
    differences: list[Difference]

    def __str__(self) -> str:
        details = "; ".join(describe(self.differences, "here", "there"))
        return f"The daemon {self.daemon.instance} has other settings: {details}."


def can_see_daemons(assembly: Assembly) -> bool:
    """Whether daemons have a table in which to say that they are alive."""
    return assembly.settings.has_database and assembly.settings.state_enabled


def read_daemons(assembly: Assembly) -> list[DaemonRecord]:
    """List this queue's live daemons, the oldest first."""
    if not can_see_daemons(assembly) or stored_revision(assembly.database, assembly.store.schema) != REVISIONS[-1]:
        return []
    state = assembly.readable_state()
    with state.database.connect() as conn:
        return [daemon for daemon in live_daemons(state, conn) if daemon.queue == state.queue]


def find_drift(config: Config, daemons: Sequence[DaemonRecord]) -> list[Drift]:
    """Compare our settings with each daemon's, the newest first. Replicas that differ in the same way count as one."""
    found: list[Drift] = []
    for daemon in reversed(daemons):
        differing = differences(config.public_settings(), daemon.settings)
        if differing and all(differing != drift.differences for drift in found):
            found.append(Drift(daemon, differing))
    return found


def variables_to_borrow(daemon: DaemonRecord) -> dict[str, str]:
    """Pick what a command may take from the variables that the daemon was given."""
    given = {name: daemon.settings[name] for name in daemon.given if name in daemon.settings}
    return {
        name: text
        for name, text in given.items()
        if is_about_the_queue(name) and name not in _NEVER_BORROWED and MASK not in text
    }
