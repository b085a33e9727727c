"""How a command's settings differ from those of the daemons that are alive."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from config.in_force import MASK
from config.loading import FROM_AUTO, Config
from config.settings import AUTO_RETRY, variable
from jobs.assembly import Assembly
from jobs.run.settings_drift import Difference, describe, differences
from jobs.state.daemons import DaemonRecord, live_daemons
from jobs.state.migrate import REVISIONS, stored_revision

REMEDY = "Give this command the daemon's settings, for example with --env-file. If you edited them, restart the daemon."
# Text from the database must not choose which commands we start, or to which server we send the password.
_NEVER_ACTED_ON = {variable("crontab"), variable("throttle_replica_url")}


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
    if not can_see_daemons(assembly) or stored_revision(assembly.database, assembly.store.schema) != REVISIONS[-1]:
        return []
    state = assembly.readable_state()
    with state.database.connect() as conn:
        return [daemon for daemon in live_daemons(state, conn) if daemon.queue == state.queue]


def find_drift(config: Config, daemons: Sequence[DaemonRecord]) -> list[Drift]:
    """Replicas that differ from us in the same way count as one. The newest daemon comes first."""
    found: list[Drift] = []
    for daemon in reversed(daemons):
        differing = differences(config.public_settings(), daemon.settings)
        if differing and all(differing != drift.differences for drift in found):
            found.append(Drift(daemon, differing))
    return found


def variables_to_borrow(config: Config, daemon: DaemonRecord, *, only_unset: bool) -> Iterator[dict[str, str]]:
    """What to set in order to see the queue as the daemon does. Then the same without its files.

    Those files may be on another host.
    """
    ours, switch = config.public_settings(), variable("cooldown_enabled")
    # The other cooldown settings are compared only when both sides have cooldowns on.
    ours_with_cooldowns = ours | {switch: daemon.settings.get(switch, ours[switch])}
    differing = [*differences(ours, daemon.settings), *differences(ours_with_cooldowns, daemon.settings)]
    borrowed = {name: text for name, _, text in differing if text is not None and MASK not in text}
    if variable("retry") in borrowed:  # It changes the defaults of these, which the daemon may have overridden.
        borrowed |= {name: daemon.settings[name] for name in map(variable, AUTO_RETRY) if name in daemon.settings}
    if only_unset:
        unset = {each.variable for each in config.in_force if each.source in ("default", "system", "TZ", FROM_AUTO)}
        borrowed = {name: text for name, text in borrowed.items() if name in unset - _NEVER_ACTED_ON}
    yield borrowed
    # A command that changes rows must not go without the rules.
    files = set(map(variable, ["crontab", "sql_jobs"] if only_unset else ["crontab", "sql_jobs", "retry_rules"]))
    yield {name: text for name, text in borrowed.items() if name not in files}
