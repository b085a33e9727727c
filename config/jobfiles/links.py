"""What is wrong only with both files of jobs and the settings in view: an `@after`, or an option that needs tables."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from config.errors import suggest
from config.jobfiles.crontab import Command, is_a_program
from config.jobfiles.sql_script import Script
from config.settings import Settings

_HOUR = 3600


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
    for command in (command for command in commands if command.schedule.after):
        if (word := command.script.split()[0]) in names and not is_a_program(word, command.variables):
            yield f"{entries[command.name].place}: `@after` takes one job, so `{word}` would be run as the command."
    in_line: list[Script | Command] = [*scripts, *(command for command in commands if command.needs_a_lease)]
    for job in in_line:
        options = job.options
        waits = sum(map(options.wait_after, range(1, (options.retries or 1) + 1)))
        if options.retry_wait and not (options.catch_up or job.schedule.after) and waits >= _HOUR:
            cause = "its waits add up to an hour or more, after which a run is left out"
            yield f"{entries[job.name].place}: {cause}. Shorten `retry-wait`, or add `catch-up: on`."


def _cycle(name: str, entries: dict[str, _Entry]) -> list[str]:
    chain = {name: None}  # in order
    current = entries[name].after
    while current in entries and current not in chain:
        chain[current] = None
        current = entries[current].after
    return [*chain, name] if current == name else []
