"""The daemons that are alive, and whether they agree with each other and with us."""

from collections.abc import Iterator

from config.loading import Config
from jobs.admin.drift import REMEDY, describe, find_drift, read_daemons
from jobs.assembly import Assembly
from jobs.errors import MappingError
from jobs.result import Finding
from jobs.settings_drift import CONFLICT_REMEDY, conflicts
from jobs.state.daemons import DaemonRecord


def findings(config: Config, parts: Assembly) -> Iterator[Finding]:
    if not (daemons := read_daemons(parts)):
        return
    yield Finding("ok", "daemons", f"Alive: {', '.join(daemon.instance for daemon in daemons)}.")
    for drift in find_drift(config, daemons):
        advice = REMEDY
        if conflicts(config.public_settings(), drift.daemon.settings):
            advice += f" Do not start a second daemon with these. {CONFLICT_REMEDY}"
        yield Finding("warning", "daemons", f"{drift} {advice}")
    if conflict := next(_conflicts(daemons), None):
        yield Finding("error", "daemons", conflict, MappingError(conflict))


def _conflicts(daemons: list[DaemonRecord]) -> Iterator[str]:
    for position, first in enumerate(daemons):
        for second in daemons[position + 1 :]:
            if differing := conflicts(first.settings, second.settings):
                how = "; ".join(describe(differing, f"on {first.instance}", f"on {second.instance}"))
                yield f"Two daemons are in conflict: {how}. {CONFLICT_REMEDY}"
