"""From the environment and an env file to settings, or to a list of everything that is wrong with them."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import ValidationError

from config import settings_warnings
from config.characters import plain
from config.database.url import DatabaseUrl
from config.envfile import EnvFile, Given, read_env_file
from config.errors import SettingsError
from config.fragments import set_columns
from config.in_force import Setting, describe
from config.jobfiles import links
from config.jobfiles.crontab import Crontab, read_crontab
from config.jobfiles.sql_file import read_sql_jobs
from config.jobfiles.sql_script import Family, Script, SqlJobFile
from config.retry_rules import Rules, read_rules
from config.settings import AUTO_RETRY, Settings, variable
from config.sources import Source, winning
from config.textfile import is_utf8, unquote
from config.times import parse_zone, system_zone

SQL_JOB_DIGEST = "the digest of the SQL job "  # with the job's name, a key among the public settings
RULES_DIGEST = "the digest of the retry rules"  # likewise
FROM_AUTO = "RECRAWL_RETRY=auto"  # as the source of a setting
_ENV_FILE, _TIMEZONE, _RETRY = map(variable, ("env_file", "timezone", "retry"))
_POINT_ELSEWHERE = tuple(map(variable, ("database_url", "database_url_file", "crontab", "env_file")))


@dataclass(frozen=True)
class Config:
    settings: Settings
    in_force: tuple[Setting, ...]
    given: Mapping[str, Given] = field(repr=False)  # with the secrets
    settings_warnings: tuple[str, ...]
    env_file_remarks: tuple[str, ...]  # only `check` shows them
    reserved_names: tuple[str, ...]  # no job in a file may have one of these names
    family: Family | None  # the dialect of the SQL jobs; None without a database
    crontab: Crontab = field(default_factory=Crontab)
    sql_job_file: SqlJobFile = field(default_factory=SqlJobFile)
    retry_rules: Rules = field(default_factory=Rules)

    @property
    def sql_jobs(self) -> tuple[Script, ...]:
        return self.sql_job_file.scripts

    @property
    def warnings(self) -> tuple[str, ...]:
        warnings = [*self.settings_warnings, *self.crontab.warnings, *self.sql_job_file.warnings]
        if any(command.is_mailed for command in self.crontab.commands) and not self.settings.has_receivers:
            warnings.append("RECRAWL_NOTIFY_URL: set it, or what the crontab's MAILTO asks for is only logged.")
        return tuple(warnings)

    @property
    def given_names(self) -> list[str]:
        """The variables that somebody has set. The zone counts as one, even if it is the system's."""
        return [each.variable for each in self.in_force if each.source not in ("default", FROM_AUTO)]

    def public_settings(self) -> dict[str, str]:
        """The text of each variable that has a value, less the secrets; and digests of the rules and SQL jobs."""
        variables = {each.variable: each.text for each in self.in_force if each.text is not None and not each.is_secret}
        if self.retry_rules:
            variables[RULES_DIGEST] = self.retry_rules.digest
        return variables | {f"{SQL_JOB_DIGEST}{script.name}": script.digest[:12] for script in self.sql_jobs}

    def reloaded(self) -> "Config":
        """The same settings, with the files of jobs and rules read again. Raises SettingsError if one is wrong."""
        settings, config = self.settings, self
        problems: list[str] = []
        if settings.crontab:
            with _noted_in(problems):
                config = replace(config, crontab=read_crontab(settings.crontab, settings.timezone, self.reserved_names))
        if settings.sql_jobs:
            taken = [*self.reserved_names, *(command.name for command in config.crontab.commands)]
            with _noted_in(problems):
                file = read_sql_jobs(settings.sql_jobs, settings.timezone, self.family, taken)
                config = replace(config, sql_job_file=file)
        if not problems:
            problems += links.problems(settings, [*config.crontab.commands, *config.sql_jobs])
        if settings.retry_rules:
            with _noted_in(problems):
                config = replace(config, retry_rules=read_rules(settings.retry_rules))
        if problems:
            raise SettingsError("\n".join(problems))
        return config


def load(
    environ: Mapping[str, str],
    env_file: Path | None = None,
    *,
    needs_database: bool | None = True,
    reserved_names: Collection[str] = (),
    default_env_files: Sequence[Path] = (),
    daemon: Source | None = None,
) -> Config:
    """Read the settings and their files. With `needs_database=None`, the jobs decide whether a database is needed.

    The first of `default_env_files` that exists is read if nothing names a database, a crontab or an env file.
    `daemon` has the variables of a live daemon, which count where the environment and the file have none.
    """
    problems: list[str] = []
    sources, file = _sources(environ, env_file, default_env_files, daemon, problems)
    settings, given = _validated(sources, problems), winning(sources)
    url = _checked_together(settings, needs_database, problems)
    family = url.family if url else None

    try:
        set_columns(settings.urls_set, family or "postgresql")
    except ValueError as error:
        problems.append(f"RECRAWL_URLS_SET: {error}")
    has_own_zone = given[_TIMEZONE].source not in ("TZ", "system")
    warnings = [
        *settings_warnings.unknown_names(given),
        *settings_warnings.ignored_in_file(file, environ, has_own_zone=has_own_zone, family=family),
        *(f"RECRAWL_DATABASE_URL: {warning}" for warning in (url.warnings if url else ())),
    ]
    config = Config(
        settings,
        in_force=tuple(describe(settings, given)),
        given=given,
        settings_warnings=(*warnings, *settings_warnings.without_effect(settings)),
        env_file_remarks=tuple(file.remarks),
        reserved_names=tuple(reserved_names),
        family=family,
    )
    with _noted_in(problems):
        config = config.reloaded()
    if problems:
        raise SettingsError("\n".join(problems + warnings))
    return config


def _sources(
    environ: Mapping[str, str],
    env_file: Path | None,
    default_files: Sequence[Path],
    daemon: Source | None,
    problems: list[str],
) -> tuple[list[Source], EnvFile]:
    """List where variables come from, the strongest first."""
    sources = [Source.named("--env-file", {_ENV_FILE: str(env_file or "")}), Source.named("environment", environ)]
    if winning(sources).keys().isdisjoint(_POINT_ELSEWHERE):
        found = next(filter(os.path.exists, default_files), "")
        sources.append(Source.named("the usual place", {_ENV_FILE: str(found)}))
    file = EnvFile()
    if named := winning(sources).get(_ENV_FILE):
        file = read_env_file(env_file or Path(named.text), "--env-file" if env_file else _ENV_FILE)
    problems += file.problems
    sources += [Source(file.variables), *([daemon] if daemon else [])]

    given = winning(sources)
    if _RETRY in given and plain(given[_RETRY].text).lower() == "auto":
        sources.append(Source.named(FROM_AUTO, {variable(name): text for name, text in AUTO_RETRY.items()}))
    if _TIMEZONE not in given:
        sources.append(Source({_TIMEZONE: _default_zone(environ, problems)}))
    return sources, file


def _default_zone(environ: Mapping[str, str], problems: list[str]) -> Given:
    named = unquote(environ.get("TZ", "").strip())
    try:
        zone = str(parse_zone(named) if named else system_zone())
    except ValueError as error:
        problems.append(f"TZ: {error} Or set RECRAWL_TIMEZONE.")
        return Given("UTC", "TZ")
    return Given("/etc/localtime" if zone == "local" else zone, "TZ" if named else "system")


def _validated(sources: Sequence[Source], problems: list[str]) -> Settings:
    """Read the settings. Wrong values are noted and left out, so that the checks across settings still run."""
    given = winning(sources)
    texts = {name: given[name].text for name in map(variable, Settings.model_fields) if name in given}
    wrong = {}
    try:
        settings = Settings(sources=sources)  # type: ignore[call-arg]
    except ValidationError as invalid:
        for error in invalid.errors(include_input=False):
            message = error["msg"].removeprefix("Value error, ").replace("Input should be", "it should be")
            message = re.sub("a valid boolean.*", "true or false", message)
            wrong[variable(str(error["loc"][0]))] = message if message[-1] in ".?" else f"{message}."
    for name, text in texts.items():
        if not is_utf8(text):
            wrong[name] = "it is not valid UTF-8. Retype it, or save its file as UTF-8."
    if not wrong:
        return settings
    problems += [f"{name}: {message}" for name, message in wrong.items()]
    rest = [*(source.without(wrong) for source in sources), Source.named("default", {_TIMEZONE: "UTC"})]
    return Settings(sources=rest)  # type: ignore[call-arg]


def _checked_together(settings: Settings, needs_database: bool | None, problems: list[str]) -> DatabaseUrl | None:
    """Notes conflicts, and secrets that cannot be read. Returns the database's URL, if there is a usable one."""
    reported = {problem.partition(":")[0] for problem in problems}
    problems += [f"{variable(name)}: {why}" for name, why in settings.conflicts() if variable(name) not in reported]
    for read_secret in (settings.notify_urls, settings.heartbeat):
        with _noted_in(problems):
            read_secret()
    if needs_database is None:
        needs_database = settings.has_queue_jobs or bool(settings.sql_jobs)
    has_a_wrong_url = "RECRAWL_DATABASE_URL" in reported or "RECRAWL_DATABASE_URL_FILE" in reported
    if (needs_database or settings.has_database) and not has_a_wrong_url:
        with _noted_in(problems):
            return settings.connection()
    return None


@contextmanager
def _noted_in(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except SettingsError as error:
        problems.append(str(error))
