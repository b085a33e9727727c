"""What is wrong only with both files of jobs and the settings in view: an `@after`, or an option that needs tables."""

from collections.abc import Iterator, Mapping, Sequence

from config.errors import suggest
from config.jobfiles.crontab import Command, is_a_program
from config.jobfiles.sql_script import Script
from config.settings import Settings

_HOUR = 3600


def problems(settings: Settings, jobs: Sequence[Command | Script]) -> Iterator[str]:
    leaders = {job.name: job.schedule.after for job in jobs}
    names = {"reset", *(["cooldown"] if settings.cooldown_enabled else []), *leaders}
    for job in jobs:
        file = f"CRONTAB: {settings.crontab}" if isinstance(job, Command) else f"SQL_JOBS: {settings.sql_jobs}"
        if problem := _with_its_leader(job, names, leaders) or _with_its_options(job, settings):
            yield f"RECRAWL_{file}, line {job.line}: {problem}"


def _with_its_leader(job: Command | Script, names: set[str], leaders: Mapping[str, str | None]) -> str | None:
    if not (after := job.schedule.after):
        return None
    if after not in names:
        return f"there is no job `{after}` for it to follow. {suggest(after, names - {job.name})}"
    if cycle := _cycle(job.name, leaders):
        return f"it would never run, because {' follows '.join(cycle)}. Give one of them times of its own."
    if isinstance(job, Command) and (word := job.script.split()[0]) in names and not is_a_program(word, job.variables):
        return f"`@after` takes one job, so `{word}` would be run as the command. Follow only the later one."
    return None


def _with_its_options(job: Command | Script, settings: Settings) -> str | None:
    options, is_local = job.options, isinstance(job, Command) and not job.needs_a_lease
    needs_our_tables = job.needs_a_lease if isinstance(job, Command) else job.schedule.after
    if needs_our_tables and not (settings.has_database and settings.state_enabled):
        remedy = "Enable RECRAWL_STATE_ENABLED" if settings.has_database else "Set RECRAWL_DATABASE_URL"
        return f"`@after`, `replicas: one` and `catch-up: on` need a database. {remedy}, or do without."
    if not options.retry_wait or is_local or options.catch_up or job.schedule.after:
        return None
    if sum(map(options.wait_after, range(1, (options.retries or 1) + 1))) >= _HOUR:
        return (
            "its waits add up to an hour or more, after which a run is left out. Shorten them, or add `catch-up: on`."
        )
    return None


def _cycle(name: str, leaders: Mapping[str, str | None]) -> list[str]:
    chain = {name: None}  # in order
    current = leaders[name]
    while current and current in leaders and current not in chain:
        chain[current] = None
        current = leaders[current]
    return [*chain, name] if current == name else []
