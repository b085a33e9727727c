"""What is wrong only with both files of jobs and the settings in view: an `@after`, or an option that needs tables."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from config.errors import suggest
from config.jobfiles.crontab import Command
from config.jobfiles.sql_script import Script
from config.settings import Settings


class _Entry(NamedTuple):
    place: str
    after: str | None
    needs_our_tables: bool


def problems(settings: Settings, commands: Sequence[Command], scripts: Sequence[Script]) -> Iterator[str]:
    entries = {
        each.name: _Entry(
            f"RECRAWL_CRONTAB: {settings.crontab}, line {each.line}", each.schedule.after, each.needs_a_lease
        )
        for each in commands
    }
    for script in scripts:
        after = script.schedule.after
        entries[script.name] = _Entry(f"RECRAWL_SQL_JOBS: {settings.sql_jobs}, line {script.line}", after, bool(after))
    names = {"reset", *(["cooldown"] if settings.cooldown_enabled else []), *entries}
    for name, (place, after, needs_our_tables) in entries.items():
        if after and after not in names:
            yield f"{place}: there is no job `{after}` for it to follow. {suggest(after, names - {name})}"
        elif cycle := _cycle(name, entries):
            yield f"{place}: it would never run, because {' follows '.join(cycle)}. Give one of them times of its own."
        elif needs_our_tables and not (settings.has_database and settings.state_enabled):
            remedy = "Enable RECRAWL_STATE_ENABLED" if settings.has_database else "Set RECRAWL_DATABASE_URL"
            yield f"{place}: `@after`, `replicas: one` and `catch-up: on` need a database. {remedy}, or do without."


def _cycle(name: str, entries: dict[str, _Entry]) -> list[str]:
    chain = {name: None}  # in order
    current = entries[name].after
    while current in entries and current not in chain:
        chain[current] = None
        current = entries[current].after
    return [*chain, name] if current == name else []
