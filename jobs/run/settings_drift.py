"""Compares two processes' settings, each as `Config.public_settings()` gives them."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from config.envfile import PREFIX
from config.loading import RULES_DIGEST, SQL_JOB_DIGEST
from jobs.state.daemons import DaemonRecord

PublicSettings = Mapping[str, str]
THE_DAEMONS = "the daemons"  # as the subject of a conflict, beside the jobs' names, which have no spaces

CONFLICT_REMEDY = (
    "Daemons on one table act as replicas, so each gets only some of the runs. Give them the same settings and "
    "the same SQL jobs. To treat some hosts or errors differently, write a rule in RECRAWL_RETRY_RULES."
)
_LONGEST_VALUE = 60
# The other variables only say how to reach the database, or how to log.
_MATTER = ("URLS_", "RESET_", "RETRY", "COOLDOWN_", "THROTTLE_", "TIMEZONE", "SQL_JOBS", "CRONTAB", "HISTORY_LIMIT")
# Both processes use the same queue, so this one can differ only in its spelling.
_EXCEPT = ("URLS_TABLE",)
# These decide what a reset does. A file of rules counts by its digest, and `auto` by what it implies.
_SHAPE_A_RESET = ("URLS_", "RESET_", "RETRY_", "COOLDOWN_", "TIMEZONE")


class Difference(NamedTuple):
    variable: str
    ours: str | None  # None when it is unset
    theirs: str | None


def differences(ours: PublicSettings, theirs: PublicSettings) -> list[Difference]:
    """The variables that differ in a way that changes what a command says or does."""
    return [
        Difference(variable, ours.get(variable), theirs.get(variable))
        for variable in dict.fromkeys([*ours, *theirs])
        if ours.get(variable) != theirs.get(variable) and _matters(variable.removeprefix(PREFIX), ours, theirs)
    ]


def conflicts(ours: PublicSettings, theirs: PublicSettings) -> list[Difference]:
    """The differences by which two daemons mean different things by one job. Each would get some of its runs."""
    found = [
        Difference(name, digest, theirs[name])
        for name, digest in ours.items()
        if name.startswith(SQL_JOB_DIGEST) and theirs.get(name, digest) != digest
    ]
    if _releases_urls(ours) and _releases_urls(theirs):
        found += [each for each in differences(ours, theirs) if _shapes_a_reset(each.variable.removeprefix(PREFIX))]
        if ours.get(RULES_DIGEST) != theirs.get(RULES_DIGEST):
            found.append(Difference(RULES_DIGEST, ours.get(RULES_DIGEST), theirs.get(RULES_DIGEST)))
    return found


def find_conflict(daemons: Sequence[DaemonRecord]) -> str | None:
    """The cause and the remedy, if two of the live daemons are in conflict."""
    for one, other in combinations(daemons, 2):
        if how := describe(conflicts(one.settings, other.settings), f"on {one.instance}", f"on {other.instance}"):
            return f"{'; '.join(how)}. {CONFLICT_REMEDY}"
    return None


def describe(differing: Sequence[Difference], ours: str, theirs: str) -> list[str]:
    """A phrase for each. `ours` and `theirs` are the words for the two places."""

    def shown(text: str | None) -> str:
        return "unset" if text is None else f"`{text[:_LONGEST_VALUE]}{'...' * (len(text) > _LONGEST_VALUE)}`"

    return [f"{name} is {shown(our)} {ours} and {shown(their)} {theirs}" for name, our, their in differing]


def is_about_the_queue(name: str) -> bool:
    """Whether a variable decides which rows a command reads or changes, and when."""
    name = name.removeprefix(PREFIX)
    return name.startswith(_MATTER) and name not in _EXCEPT


def _shapes_a_reset(name: str) -> bool:
    return name.startswith(_SHAPE_A_RESET) and name != "RETRY_RULES"


def _matters(name: str, ours: PublicSettings, theirs: PublicSettings) -> bool:
    if name.startswith("COOLDOWN_") and name != "COOLDOWN_ENABLED":
        return _has_cooldowns(ours) and _has_cooldowns(theirs)
    return is_about_the_queue(name)


def _has_cooldowns(settings: PublicSettings) -> bool:
    return settings.get(f"{PREFIX}COOLDOWN_ENABLED") == "true"


def _releases_urls(settings: PublicSettings) -> bool:
    return _has_cooldowns(settings) or settings.get(f"{PREFIX}RESET_SCHEDULE") != "off"
