"""The files that `recrawl init` writes: the settings, the crontab and a drop-in for systemd."""

import getpass
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import tzinfo
from importlib.resources import files
from pathlib import Path

from config.errors import UsageError
from config.jobfiles.crontab import Command
from config.loading import FROM_AUTO, Config
from config.settings import Settings, variable
from config.textfile import split_lines
from jobs.admin.cron_lines import program_of
from jobs.catalog import BUILT_IN_NAMES

ENV_FILE, CRONTAB, DROP_IN = "recrawl.env", "crontab", "recrawl.conf"
_EMPTY_ZONE = re.compile(r"""\s*CRON_TZ\s*=\s*(""|'')?\s*""")


def users_variables(config: Config) -> dict[str, str]:
    """The variables that were set for this command, with paths that hold in any folder."""
    settings, variables = config.settings, {}
    for field in Settings.model_fields:
        given, value = config.given.get(variable(field)), getattr(settings, field)
        if given and given.source != FROM_AUTO and field not in ("env_file", "crontab"):
            variables[variable(field)] = str(value.absolute()) if isinstance(value, Path) else given.text
    if settings.database_url and settings.database_url.family == "sqlite":
        variables[variable("database_url")] = f"sqlite:///{os.path.abspath(settings.database_url.database)}"
    return variables


def env_file_text(variables: Mapping[str, str]) -> str:
    def quoted(value: str) -> str:
        if re.fullmatch(r"[\w@%+=:,./-]+", value):
            return value
        return '"' + re.sub(r'["\\$`]', r"\\\g<0>", value) + '"' if "'" in value else f"'{value}'"

    return "".join(f"{name}={quoted(value)}\n" for name, value in variables.items())


def with_names(commands: list[Command]) -> Iterator[Command]:
    """A line that has no name is called after its script."""
    taken = {*BUILT_IN_NAMES, *(command.name for command in commands if command.is_named)}
    for command in commands:
        stem = re.sub(r"\.\w+$|^[\W_]+|[^A-Za-z0-9_.-]", "", program_of(command))[:40] or "job"
        names = (stem if number == 1 else f"{stem}-{number}" for number in range(1, len(taken) + 2))
        name = command.name if command.is_named else next(name for name in names if name not in taken)
        taken.add(name)
        yield replace(command, name=name)


def crontab_text(text: str, commands: list[Command], reset: Command | None, zone: tzinfo) -> str:
    """The user's own text, with names added and the reset's line commented out. Cron ran it in `zone`."""
    lines = split_lines(text.rstrip("\r\n"))
    for command in (command for command in commands if not command.is_named):
        lines[command.line - 1] = f"# name: {command.name}\n{lines[command.line - 1]}"
    if reset:
        lines[reset.line - 1] = f"# The built-in reset has taken the place of this line.\n# {lines[reset.line - 1]}"
    if reset and reset.schedule.zone != zone:  # That has become the daemon's zone, which the others must not take.
        lines = [f"CRON_TZ={zone}" if _EMPTY_ZONE.fullmatch(line) else line for line in ["CRON_TZ=", *lines]]
    return "".join(f"{line}\n" for line in lines)


def drop_in_text(folder: Path, *, needs_our_user: bool) -> str:
    """Nobody can tell what a command needs, so it gets what cron gave it."""
    path = str(folder / ENV_FILE).replace("%", "%%")
    text = f"[Service]\nLoadCredential=\nLoadCredential=recrawl.env:{path}\n"
    if needs_our_user:
        text += f"User={getpass.getuser()}\n{files(__package__).joinpath('no-sandbox.conf').read_text()}"
    return text


def refuse_to_overwrite(folder: Path) -> None:
    for path in (folder / name for name in (ENV_FILE, CRONTAB, DROP_IN)):
        if os.path.lexists(path):
            raise UsageError(f"{path} exists, and init overwrites no file. Move it away, or give another --dir.")


def write_files(folder: Path, texts: Mapping[str, str]) -> None:
    """All of them or none. Only their owner may read them, because a crontab can hold passwords too."""
    written = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            (folder / name).touch(mode=0o600, exist_ok=False)
            written.append(folder / name)
            written[-1].write_bytes(text.encode(errors="surrogateescape"))
    except OSError as error:
        for path in written:
            path.unlink()
        raise UsageError(f"Cannot write to {folder}: {error.strerror}. Give another --dir.") from None
