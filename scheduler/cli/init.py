"""init: from a crontab and a database URL to a service."""

import os
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import click

from config.errors import SettingsError, UsageError
from config.jobfiles import links
from config.jobfiles.crontab import Command, scan_crontab
from config.jobfiles.sql_script import Family
from config.settings import Settings, variable
from config.textfile import read_text
from config.wording import counted
from jobs.admin.moving import files
from jobs.admin.moving.cron_line import LineContents, contents_of, outline_of
from jobs.admin.moving.old_reset import OldReset, Unreadable, read_old_reset
from jobs.admin.moving.unit import unit_text
from jobs.catalog import BUILT_IN_NAMES
from jobs.errors import MappingError
from scheduler.cli.init_mapping import TABLE, Mapped, Mapper
from scheduler.cli.options import examples, reporting, subcommand
from scheduler.cli.session import ENV_FILE, Session, config_folder
from scheduler.cli.terminal import Block, Table, Verbatim, styled

_SCHEDULE, _ZONE = map(variable, ("reset_schedule", "timezone"))
_UNLIKE_CRON = (
    "Unlike under cron, a restart of the service cuts off a command after a minute, and a line is not started while "
    "its last run goes on. docs/crontab.md lists each difference."
)


@subcommand(
    epilog=examples("recrawl init", "recrawl init --crontab old-crontab --line 3", "recrawl init --all --dir config")
)
@click.option("--crontab", type=click.Path(path_type=Path), metavar="FILE", help="[default: what `crontab -l` prints]")
@click.option("--line", type=click.IntRange(0), metavar="N", help="The line that is the reset, or 0 for none.")
@click.option("--all", "moves_all", is_flag=True, help="Move the other lines into the daemon too.")
@click.option("--dir", "folder", type=click.Path(path_type=Path), metavar="DIR", help="[default: ~/.config/recrawl]")
@reporting
def init(session: Session, crontab: Path | None, line: int | None, moves_all: bool, folder: Path | None) -> None:
    """Write the files that take over from a crontab's reset.

    It changes nothing in the database or in cron, and overwrites no file.
    """
    folder, session.default_env_files = (folder or config_folder()).resolve(), []
    os.environ.pop("TZ", None)  # Cron goes by the system's zone, whatever this shell has.
    files.refuse_to_overwrite(folder, [ENV_FILE, files.UNIT, *[files.CRONTAB] * moves_all])
    text, variables = _crontab_text(crontab), _users_variables(session)
    settings = session.load_with(variables).settings
    url = settings.connection()
    found, problems = scan_crontab(text, settings.timezone, crontab or Path("crontab -l"), BUILT_IN_NAMES)
    problems = [problem.removeprefix("RECRAWL_CRONTAB: ") for problem in problems]
    if problems and (moves_all or not found.commands):
        raise SettingsError("\n".join(problems))
    for problem in problems:
        session.remark("warning", f"{problem} It is passed over.")

    reset = _choose_the_reset(session, found.commands, line, url.family)
    mapper, contents = Mapper(session, variables), contents_of(reset) if reset else LineContents()
    mapped, old = _map(session, mapper, contents, url.family, has_a_table=TABLE in variables)
    variables, remarks = mapper.with_the_rest(mapped, may_ask=session.can_ask)
    if reset and settings.retry != "auto":  # `auto` needs its hourly reset.
        variables |= {_SCHEDULE: reset.schedule.text, _ZONE: str(reset.schedule.zone)}
    zone, settings = settings.timezone, session.load_with(variables).settings
    more = _what_else(contents, old)
    remarks = [*_about_the_reset(settings, reset, contents, more, has_read_it=old is not None), *remarks]

    others = [command for command in found.commands if moves_all and command is not reset]
    moved = list(files.with_names([command for command in others if not command.at_start]))
    texts = {}
    if moved:
        if problems := list(links.problems(settings.model_copy(update={"crontab": crontab}), moved)):
            raise SettingsError("\n".join(problems))
        variables[variable("crontab")] = str(folder / files.CRONTAB)
        variables.setdefault(variable("stop_timeout"), "1m")
        texts[files.CRONTAB] = files.crontab_text(text, found.commands, moved, zone, settings.timezone)
        remarks += [warning.removeprefix("RECRAWL_CRONTAB: ") for warning in found.warnings]
        remarks += _about_moved_lines(others, settings)
    sqlite_file = Path(url.database) if url.family == "sqlite" else None
    texts[ENV_FILE] = files.env_file_text(variables)
    texts[files.UNIT] = unit_text(folder / ENV_FILE, os.environ, runs_commands=bool(moved), sqlite_file=sqlite_file)
    files.write_files(folder, texts)

    data = {
        "files": [str(folder / name) for name in sorted(texts)],
        "reset_line": reset and reset.line,
        "statement": mapped.urls.as_a_statement(),
        "rows": mapped.rows,
        "remarks": remarks,
    }
    deleted = [command.line for command in (*moved, *[reset] * (not more)) if command]
    steps = _what_is_left(folder, crontab, deleted, edited=reset.line if reset and more else None)
    session.show(data, [*([] if session.can_ask else _shown(mapped)), "", *remarks, *_jobs_text(moved), *steps])


def _crontab_text(path: Path | None) -> str:
    """Read the crontab. Without a path it is the user's own, if there is one."""
    if path:
        try:
            return read_text(path)
        except ValueError as error:
            raise UsageError(f"--crontab: {error}") from None
    with suppress(FileNotFoundError):  # This machine has no cron.
        listed = subprocess.run(["crontab", "-l"], capture_output=True, env={**os.environ, "LC_ALL": "C"})
        if listed.returncode and b"no crontab for" not in listed.stderr:
            cause = " ".join(os.fsdecode(listed.stderr).split())
            raise UsageError(f"`crontab -l` failed: {cause} Copy the crontab to a file, and give --crontab FILE.")
        return os.fsdecode(listed.stdout)
    return ""


def _users_variables(session: Session) -> dict[str, str]:
    answers = {}
    if not session.load(needs_database=False, warn=False).settings.has_database and session.can_ask:
        question = "The database's URL, such as mysql://user:password@host/crawler (not shown)"
        answers[variable("database_url")] = click.prompt(question, hide_input=True).strip()
    return files.users_variables(session.load_with(answers), os.environ)


def _choose_the_reset(
    session: Session, commands: Sequence[Command], line: int | None, family: Family
) -> Command | None:
    timed = {command.line: command for command in commands if not (command.at_start or command.schedule.after)}
    if line is None and timed:
        changes = {number: _change_made(command, family) for number, command in timed.items()}
        if not session.can_ask:
            hint = "".join(f" Line {number} {change}." for number, change in changes.items() if change)
            raise UsageError(f"Say which line is the reset with --line N, or give --line 0 for none.{hint}")
        rows = [
            (number, command.schedule.text, ": ".join(filter(None, [outline_of(command), changes[number]])))
            for number, command in timed.items()
        ]
        session.show({}, [Table(["LINE", "SCHEDULE", "RUNS"], rows), ""])
        likely = [str(number) for number in timed if changes[number]]
        choices, default = click.Choice([*map(str, timed), "0"]), likely[0] if len(likely) == 1 else None
        line = int(click.prompt("Which line is the reset (0 for none)?", default, type=choices, show_choices=False))
    if line and line not in timed:
        raise UsageError(
            f"--line: line {line} is no job with times. These are: {', '.join(map(str, timed)) or 'none'}."
        )
    return timed.get(line or 0)


def _change_made(command: Command, family: Family) -> str | None:
    with suppress(Unreadable):
        if old := read_old_reset(contents_of(command).writes, family):
            skipped = " or ".join(status or "NULL" for status in old.skipped)
            return f"changes {old.table}.{old.column} from {skipped} to {old.pending or 'NULL'}"
    return None


def _map(
    session: Session, mapper: Mapper, contents: LineContents, family: Family, *, has_a_table: bool
) -> tuple[Mapped, OldReset | None]:
    """Find the mapping. On a terminal, the person then confirms it or changes it."""
    old = mapped = None
    try:
        old = read_old_reset(contents.writes, family)
        mapped = mapper.from_the_update(old) if old else None
    except (Unreadable, MappingError) as error:
        problem = f"The line cannot be read, because {error}." if isinstance(error, Unreadable) else str(error)
        if not (session.can_ask or (has_a_table and old is None)):
            raise MappingError(
                f"{problem} Run init on a terminal, or set {TABLE} and the rest of the mapping."
            ) from None
        session.remark("warning", problem)
    if not session.can_ask:
        return mapped or mapper.from_the_settings(), old
    mapped = mapped or mapper.by_asking({})
    while True:
        session.show({}, ["", *_shown(mapped)])
        if click.confirm("Is that right?", default=True):
            return mapped, old
        mapped = mapper.by_asking(mapped.variables)


def _shown(mapped: Mapped) -> list[Block]:
    return [
        f"In the database `{Path(mapped.urls.database.url.database).name}`, the reset equals:",
        f"  {mapped.urls.as_a_statement()}",
        f"That matches {counted(mapped.rows, 'row')} now.",
    ]


def _what_else(contents: LineContents, old: OldReset | None) -> list[str]:
    """Say what a line was seen to do beside its reset."""
    programs = contents.other_programs if contents.writes or contents.other_programs[1:] else []
    more = [f"runs {', '.join(dict.fromkeys(programs))}"] if programs else []
    more += ["sends other SQL"] if old and old.has_other_statements else []
    return [*more, "runs a script that does other things too"] if contents.file_does_more else more


def _about_the_reset(
    settings: Settings, reset: Command | None, contents: LineContents, more: list[str], *, has_read_it: bool
) -> Iterator[str]:
    if not (schedule := settings.reset_schedule).is_off:
        place = f"in place of line {reset.line}" if reset else "and replaces no line"
        yield f"It runs at `{schedule.text}` ({schedule.zone}), {place}."
    if reset and more:
        yield f"Line {reset.line} does more than reset: it {' and '.join(more)}. recrawl will not do that."
    if reset and not has_read_it:
        yield f"That statement does not come from line {reset.line}, whose UPDATE could not be read. Compare the two."
    elif reset and contents.file:
        yield f"Only the UPDATE of {contents.file.name} was read. recrawl always runs it, and does no more."
    if settings.state_enabled and not settings.state_schema:
        apart = (
            ""
            if settings.connection().family == "sqlite"
            else " To keep them apart, add RECRAWL_STATE_SCHEMA=recrawl to recrawl.env."
        )
        yield f"The daemon creates its own tables, named recrawl_*, beside the crawler's.{apart}"


def _about_moved_lines(commands: Sequence[Command], settings: Settings) -> Iterator[str]:
    yield _UNLIKE_CRON
    for command in commands:
        if command.at_start:
            yield f"Line {command.line} stays in cron, because recrawl would run `@reboot` at each of its own starts."
        elif contents_of(command).writes:
            yield f"Line {command.line} sends SQL. As an SQL job it would have batches, and would wait for the reset."
    if any(command.is_mailed for command in commands) and not settings.has_receivers:
        yield "To get what MAILTO asks for, add RECRAWL_NOTIFY_URL to recrawl.env."


def _jobs_text(commands: Sequence[Command]) -> Iterator[Block]:
    if commands:
        yield from ("", "These lines move into the daemon:")
        yield Table(["LINE", "JOB", "SCHEDULE"], [(each.line, each.name, each.schedule.text) for each in commands])


def _what_is_left(folder: Path, crontab: Path | None, deleted: list[int], *, edited: int | None) -> Iterator[Block]:
    yield from ("", styled(f"The files are in {folder}.", "bold"))
    if folder != config_folder().resolve():
        yield f"Give other commands --env-file {shlex.quote(str(folder / ENV_FILE))}"
    where = "in cron" if crontab else "with `crontab -e`"
    if deleted:
        yield f"Delete line{'s' * (len(deleted) > 1)} {', '.join(map(str, sorted(deleted)))} {where}."
    if edited:
        yield f"Take the reset out of line {edited} {where}, and keep the rest of that line."
    yield "Then start the service:" if deleted or edited else "To start the service:"
    yield Verbatim(f"  sudo install -m 644 {shlex.quote(str(folder / files.UNIT))} /etc/systemd/system/")
    yield Verbatim("  sudo systemctl enable --now recrawl")
