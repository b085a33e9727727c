"""init: from a crontab and a database URL to the files that the daemon needs."""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import click

from config.errors import SettingsError, UsageError
from config.jobfiles import links
from config.jobfiles.crontab import Command, parse_crontab
from config.loading import Config
from config.settings import Settings, variable
from config.textfile import read_text
from config.wording import counted
from jobs.admin import moving
from jobs.admin.check.guess import Guess, guess_mapping
from jobs.admin.cron_lines import PlainUpdate, is_like_the_reset, plain_update_of, program_of, runs_sql
from jobs.catalog import BUILT_IN_NAMES
from jobs.errors import MappingError
from scheduler.cli.options import (
    examples,
    reporting,
    subcommand,
)
from scheduler.cli.session import Session, config_folder
from scheduler.cli.terminal import Block, Table, Verbatim, has_screen, styled

_TABLE, _COLUMN, _SCHEDULE, _ZONE = map(variable, ("urls_table", "urls_status_column", "reset_schedule", "timezone"))
_STATUSES = {
    "pending": variable("urls_status_pending"),
    "finished": variable("urls_status_visited"),
    "skipped": variable("urls_status_skipped"),
}


@subcommand(epilog=examples("recrawl init", "recrawl init --crontab old-crontab --dir /etc/recrawl"))
@click.option("--crontab", type=click.Path(path_type=Path), metavar="FILE", help="[default: what `crontab -l` prints]")
@click.option("--dir", "folder", type=click.Path(path_type=Path), metavar="DIR", help="[default: ~/.config/recrawl]")
@reporting
def init(session: Session, crontab: Path | None, folder: Path | None) -> None:
    """Write the files that take over from a crontab.

    It changes nothing in the database or in cron, and overwrites no file.
    """
    folder, session.default_env_files = (folder or config_folder()).absolute(), []
    moving.refuse_to_overwrite(folder)
    setup, text = _Setup(session), _crontab_text(crontab)
    zone = setup.settings.timezone
    try:
        found = parse_crontab(text, zone, crontab or Path("crontab -l"), BUILT_IN_NAMES)
    except SettingsError as error:
        raise SettingsError(str(error).replace("RECRAWL_CRONTAB: ", "")) from None
    reset = setup.find_the_reset(found.commands)
    commands = list(moving.with_names([command for command in found.commands if command is not reset]))

    variables = setup.variables | ({variable("crontab"): str(folder / moving.CRONTAB)} if commands else {})
    needs_our_user = bool(commands or setup.settings.sql_jobs or setup.settings.retry_rules or setup.is_on_sqlite)
    files = {
        moving.ENV_FILE: moving.env_file_text(variables),
        moving.CRONTAB: moving.crontab_text(text, commands, reset, zone),
        moving.DROP_IN: moving.drop_in_text(folder, needs_our_user=needs_our_user),
    }
    if problems := "\n".join(links.problems(setup.settings.model_copy(update={"crontab": crontab}), commands)):
        raise SettingsError(problems)
    moving.write_files(folder, files)
    warnings = (each.removeprefix("RECRAWL_CRONTAB: ") for each in found.warnings if found.commands)
    remarks = [*setup.remarks, *warnings, *_remarks_on(commands, setup.settings)]
    data = {"files": [str(folder / name) for name in files], "reset_line": reset and reset.line, "remarks": remarks}
    session.show(data, [*remarks, *_jobs_text(commands), *_what_is_left(folder, crontab)])


class _Setup:
    """The settings, as they are found one by one."""

    def __init__(self, session: Session) -> None:
        self._session, self._may_ask = session, has_screen() and sys.stdin.isatty() and not session.as_json
        self.variables: dict[str, str] = {}
        self.remarks: list[str] = []
        if not session.load(needs_database=False, warn=False).settings.has_database and self._may_ask:
            question = "The database's URL, such as mysql://user:password@host/crawler (not shown)"
            self.variables[variable("database_url")] = click.prompt(question, hide_input=True).strip()
        self.variables = moving.users_variables(self._config())
        self._assembly = session.open(self._config())
        self.is_on_sqlite = self._assembly.database.url.family == "sqlite"

    @property
    def settings(self) -> Settings:
        return self._config().settings

    def find_the_reset(self, commands: Sequence[Command]) -> Command | None:
        """Map the URL table, and give the built-in reset the times of the line that it replaces."""
        followed, url = {command.schedule.after for command in commands}, self._assembly.database.url
        timed = [each for each in commands if not (each.at_start or each.schedule.after or each.name in followed)]
        sure = self._map_the_table({each.line: update for each in timed if (update := plain_update_of(each, url))})
        settings = self.settings
        self._session.open(self._config()).queue(self._config().retry_rules).verified_urls()
        self.remarks.append(
            f"The URL table is `{settings.urls_table}`. The reset changes `{settings.urls_status_column}` from "
            f"{' or '.join(map(str, settings.urls_status_skipped))} to {settings.urls_status_pending}."
        )
        alike = [command for command in commands if is_like_the_reset(command, settings)]
        candidates = [command for command in alike if command in timed]
        reset = next((each for each in timed if each.line == sure), None) or next(
            filter(self._is_confirmed, candidates), None
        )
        if reset and settings.retry != "auto":  # `auto` needs its hourly reset.
            self.variables |= {_SCHEDULE: reset.schedule.text, _ZONE: str(reset.schedule.zone)}
        elif alike and not reset and not (self._may_ask and candidates):
            self.variables[_SCHEDULE] = "off"
            self.remarks.append(
                f"Line {alike[0].line} may be the old reset, but init cannot be sure. It stays in, and the built-in "
                f"reset is off. To change over, delete the line and set {_SCHEDULE}='{alike[0].schedule.text}'."
            )
        if not (schedule := self.settings.reset_schedule).is_off:
            place = f"in place of line {reset.line}" if reset else "and no line was found that it replaces"
            self.remarks.append(f"The reset runs at `{schedule.text}` ({schedule.zone}), {place}.")
        return reset

    def _map_the_table(self, updates: dict[int, PlainUpdate]) -> int | None:
        """Find the URL table and its statuses. If a line's plain UPDATE shows them, return that line's number."""
        guess = self._guess({})
        for line, update in updates.items():
            table = update.table.removeprefix(f"{self._assembly.database.url.database}.")
            its_own = self._guess({_TABLE: table, _COLUMN: update.column})
            if not its_own or its_own.table.casefold() != table.rpartition(".")[2].casefold():
                continue
            mapping = {_TABLE: table, _COLUMN: update.column} | its_own.variables
            statuses = {_STATUSES["pending"]: update.pending, _STATUSES["skipped"]: update.skipped}
            guessed = self._session.load_with(self.variables | mapping).public_settings()
            agrees = (
                len(updates) == 1 if name in its_own.unknown else set(value.split(",")) & set(guessed[name].split(","))
                for name, value in statuses.items()
            )
            if all(agrees) and (guess is None or guess.table == its_own.table):
                self.variables |= mapping | statuses
                self._ask_about_statuses(self._guess({}) or its_own)
                return line
        while not guess and self._may_ask:
            self.variables[_TABLE] = click.prompt("No URL table was found. What is its name?")
            self.variables[_COLUMN] = click.prompt("Which of its columns holds the status?")
            guess = self._guess({})
        if not guess:
            raise MappingError(f"No table looks like a queue of URLs. Set {_TABLE} and {_COLUMN}, and try again.")
        self.variables |= guess.variables
        self._ask_about_statuses(guess)
        return None

    def _ask_about_statuses(self, guess: Guess) -> None:
        in_force = self._config().public_settings()
        placed = {
            kind: in_force[name].split(",") if name in self.variables or name not in guess.unknown else []
            for kind, name in _STATUSES.items()
        }
        kinds = {label: kind for kind, labels in placed.items() for label in labels}
        unplaced = [label for label in guess.unplaced if label not in kinds]
        if unplaced and self._may_ask:
            rows = [(label, guess.counts[label], kinds.get(label, "?")) for label in (*kinds, *unplaced)]
            about = "Skipped means failed for now, and the reset makes such a row pending. It leaves all others alone."
            self._session.show({}, [Table([guess.status_column, "ROWS", "MEANS"], rows), "", about])
            for label in unplaced:
                choices = click.Choice([*(kind for kind in placed if kind != "pending" or not placed[kind]), "other"])
                placed.get(click.prompt(f"What does {label!r} mean?", "other", type=choices), []).append(label)
        elif unplaced:
            self.remarks.append(f"The reset leaves these statuses alone: {', '.join(unplaced)}.")
        for kind, name in _STATUSES.items():
            if not placed[kind] and self._may_ask:
                placed[kind].append(click.prompt(f"Which status means {kind}?"))
            if placed[kind]:
                self.variables[name] = ",".join(placed[kind])
            elif kind != "finished":
                raise MappingError(f"No status of `{guess.table}` clearly means {kind}. Set {name}, and try again.")

    def _is_confirmed(self, command: Command) -> bool:
        question = f"Line {command.line} runs {program_of(command)} at {command.schedule.text}.\n"
        return self._may_ask and click.confirm(f"{question}Does it only put skipped URLs back to pending?", None)

    def _guess(self, variables: dict[str, str]) -> Guess | None:
        return guess_mapping(self._assembly.database, self._session.load_with(self.variables | variables).settings)

    def _config(self) -> Config:
        return self._session.load_with(self.variables)


def _crontab_text(path: Path | None) -> str:
    """Read the crontab. Without a path it is the user's own, if there is one."""
    try:
        if path:
            return read_text(path)
    except ValueError as error:
        raise UsageError(f"--crontab: {error}") from None
    with suppress(OSError):
        return os.fsdecode(subprocess.run(["crontab", "-l"], capture_output=True).stdout)
    return ""


def _remarks_on(commands: Sequence[Command], settings: Settings) -> Iterator[str]:
    for command in commands:
        if is_like_the_reset(command, settings):
            yield f"If job {command.name} releases URLs, it obeys no retry rule, cooldown or paused host."
        elif runs_sql(command):
            yield f"Job {command.name} would gain from being an SQL job, which has batches and waits for the reset."
    if any(command.is_mailed for command in commands) and not settings.has_receivers:
        yield "To get what MAILTO asks for, add RECRAWL_NOTIFY_URL to recrawl.env."


def _jobs_text(commands: Sequence[Command]) -> Iterator[Block]:
    if commands:
        yield from ("", f"{counted(len(commands), 'line')} will run as under cron:")
        rows = [(command.line, command.name, command.schedule.text) for command in commands]
        yield Table(["LINE", "JOB", "SCHEDULE"], rows)


def _what_is_left(folder: Path, crontab: Path | None) -> Iterator[Block]:
    env_file, drop_in = (shlex.quote(str(folder / name)) for name in (moving.ENV_FILE, moving.DROP_IN))
    yield from ("", styled(f"The files are in {folder}. These commands are left:", "bold"))
    yield Verbatim(f"  export RECRAWL_ENV_FILE={env_file}")
    yield Verbatim("  recrawl check")
    yield Verbatim("  recrawl run reset --dry-run")
    yield Verbatim(f"  {'# Take the lines out of cron,' if crontab else 'crontab -r  #'} or both would run them.")
    yield Verbatim("  recrawl serve")
    yield from ("", "To run it as a service, install the unit as in docs/deployment.md, and this:")
    yield Verbatim(f"  sudo install -D -m 644 {drop_in} \\")
    yield Verbatim("    /etc/systemd/system/recrawl.service.d/init.conf")
