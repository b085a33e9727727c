"""From the environment and an env file to settings, or to a list of everything that is wrong with them."""

import re
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import ValidationError
from pydantic_settings import EnvSettingsSource

from config import doubts
from config.characters import INVISIBLE
from config.database.url import DatabaseUrl
from config.envfile import PREFIX, EnvFile, Given, read_env_file
from config.errors import SettingsError
from config.in_force import Setting, describe
from config.jobfiles import links
from config.jobfiles.crontab import Crontab, read_crontab
from config.jobfiles.sql_file import read_sql_jobs
from config.jobfiles.sql_script import Family, Script, SqlJobFile
from config.retry_rules import Rule, read_rules
from config.settings import AUTO_RETRY, Settings, variable
from config.textfile import is_utf8, unquote
from config.times import parse_zone, system_zone

SQL_JOB_DIGEST = "the digest of the SQL job "  # with the job's name, a key among the public settings
FROM_AUTO = "RECRAWL_RETRY=auto"  # as the source of a setting
_ENV_FILE, _TIMEZONE = variable("env_file"), variable("timezone")


class Source(EnvSettingsSource):
    """Our variables from one place. It remembers where each was found, for messages and for `recrawl config`."""

    def __init__(self, variables: Mapping[str, Given]) -> None:
        super().__init__(Settings)
        self.variables = {
            name: Given(text, given.source)
            for name, given in variables.items()
            if name.upper().startswith(PREFIX) and (text := _cleaned(name, given.text))
        }
        # A name in lower case is another variable, and only gets a warning.
        self.env_vars = {name.lower(): given.text for name, given in self.variables.items() if name.isupper()}

    @classmethod
    def of(cls, values: Mapping[str, str], source: str) -> "Source":
        return cls({name: Given(text, source) for name, text in values.items()})

    def leave_out(self, names: Collection[str]) -> None:
        self.env_vars = {name: text for name, text in self.env_vars.items() if name.upper() not in names}


def zone_source(environ: Mapping[str, str]) -> Source:
    """The zone for when RECRAWL_TIMEZONE is not set. Raises ValueError for a wrong TZ."""
    named = unquote(environ.get("TZ", "").strip())
    zone = str(parse_zone(named) if named else system_zone())
    return Source.of({variable("timezone"): "/etc/localtime" if zone == "local" else zone}, "TZ" if named else "system")


def _cleaned(name: str, text: str) -> str:
    """`docker --env-file` leaves the quotes on a value, a CRLF file the CR, and a web page invisible characters."""
    if name == variable("database_password"):
        return text
    text = text.strip().strip(INVISIBLE).strip()
    if text == "'NULL'" and "_STATUS_" in name:  # these quotes make it a label
        return text
    return unquote(text).strip()


@dataclass(frozen=True)
class Config:
    settings: Settings
    in_force: tuple[Setting, ...]
    settings_warnings: tuple[str, ...]
    env_file_remarks: tuple[str, ...]  # only `check` shows them
    reserved_names: tuple[str, ...]  # no job in a file may have one of these names
    family: Family | None  # the dialect of the SQL jobs; None without a database
    crontab: Crontab = field(default_factory=Crontab)
    sql_job_file: SqlJobFile = field(default_factory=SqlJobFile)
    retry_rules: tuple[Rule, ...] = ()

    @property
    def sql_jobs(self) -> tuple[Script, ...]:
        return self.sql_job_file.scripts

    @property
    def warnings(self) -> tuple[str, ...]:
        return (*self.settings_warnings, *self.crontab.warnings, *self.sql_job_file.warnings)

    def public_settings(self) -> dict[str, str]:
        """The text of each variable that is set or has a default, less the secrets; and a digest of each SQL job."""
        variables = {each.variable: each.text for each in self.in_force if each.text is not None and not each.is_secret}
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
            problems += links.problems(settings, config.crontab.commands, config.sql_jobs)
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
) -> Config:
    """With `needs_database=None`, a database is required only if a built-in job or an SQL job needs one."""
    problems: list[str] = []
    sources, file = _sources(environ, env_file, problems)
    settings = _validated(sources, problems)
    if settings.retry == "auto":
        sources.append(Source.of({variable(name): text for name, text in AUTO_RETRY.items()}, FROM_AUTO))
        settings = _validated(sources, problems)
    given = ChainMap(*(source.variables for source in sources))
    url = _checked_together(settings, needs_database, problems)
    family = url.family if url else None

    has_own_zone = given[_TIMEZONE].source not in ("TZ", "system")
    warnings = [
        *doubts.unknown_names(given),
        *doubts.ignored_in_file(file, environ, has_own_zone=has_own_zone, family=family),
        *(f"RECRAWL_DATABASE_URL: {warning}" for warning in (url.warnings if url else ())),
    ]
    config = Config(
        settings,
        in_force=tuple(describe(settings, given)),
        settings_warnings=(*warnings, *doubts.without_effect(settings)),
        env_file_remarks=tuple(file.remarks),
        reserved_names=tuple(reserved_names),
        family=family,
    )
    with _noted_in(problems):
        config = config.reloaded()
    if problems:
        raise SettingsError("\n".join(problems + warnings))
    return config


def _sources(environ: Mapping[str, str], env_file: Path | None, problems: list[str]) -> tuple[list[Source], EnvFile]:
    """The sources, strongest first."""
    sources = [
        Source.of({_ENV_FILE: str(env_file or "")}, "--env-file"),
        environment := Source.of(environ, "environment"),
    ]
    file = EnvFile()
    if env_file:
        file = read_env_file(env_file, "--env-file")
    elif named := environment.variables.get(_ENV_FILE):
        file = read_env_file(Path(named.text), _ENV_FILE)
    problems += file.problems
    sources.append(Source(file.variables))
    if not any(_TIMEZONE in source.variables for source in sources):
        try:
            sources.append(zone_source(environ))
        except ValueError as error:
            problems.append(f"TZ: {error} Or set RECRAWL_TIMEZONE.")
            sources.append(Source.of({_TIMEZONE: "UTC"}, "TZ"))
    return sources, file


def _validated(sources: Sequence[Source], problems: list[str]) -> Settings:
    """Wrong values are noted and left out, so that the checks across settings still run."""
    wrong = {}
    try:
        settings = Settings.from_sources(sources)
    except ValidationError as invalid:
        for error in invalid.errors(include_input=False):
            message = error["msg"].removeprefix("Value error, ").replace("Input should be", "it should be")
            message = re.sub("a valid boolean.*", "true or false", message)
            wrong[variable(str(error["loc"][0]))] = message if message[-1] in ".?" else f"{message}."
    given = ChainMap(*(source.variables for source in sources))
    in_use = {name for source in sources for name in source.env_vars}
    for name in map(variable, Settings.model_fields):
        if name in given and name.lower() in in_use and not is_utf8(given[name].text):
            wrong[name] = "it is not valid UTF-8. Retype it, or save its file as UTF-8."
    if not wrong:
        return settings
    problems += [f"{name}: {message}" for name, message in wrong.items()]
    for source in sources:
        source.leave_out(wrong)
    return Settings.from_sources([*sources, Source.of({_TIMEZONE: "UTC"}, "default")])


def _checked_together(settings: Settings, needs_database: bool | None, problems: list[str]) -> DatabaseUrl | None:
    """Notes conflicts, and secrets that cannot be read. Returns the database's URL, if there is a usable one."""
    reported = {problem.partition(":")[0] for problem in problems}
    problems += [f"{variable(name)}: {why}" for name, why in settings.conflicts() if variable(name) not in reported]
    for read_secret in (settings.notify_urls, settings.heartbeat):
        with _noted_in(problems):
            read_secret()
    if needs_database is None:
        needs_database = settings.has_queue_jobs or bool(settings.sql_jobs)
    if (needs_database or settings.has_database) and not reported & {
        "RECRAWL_DATABASE_URL",
        "RECRAWL_DATABASE_URL_FILE",
    }:
        with _noted_in(problems):
            return settings.connection()
    return None


@contextmanager
def _noted_in(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except SettingsError as error:
        problems.append(str(error))
