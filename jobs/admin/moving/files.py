"""The files that `recrawl init` writes: the settings, and with `--all` the crontab."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import tzinfo
from pathlib import Path

from config.errors import UsageError
from config.jobfiles.crontab import Command
from config.jobfiles.options import FOR_COMMANDS, parse_option
from config.loading import FROM_AUTO, Config
from config.settings import Settings, variable
from config.textfile import split_lines
from jobs.admin.moving.shell import program_of
from jobs.catalog import BUILT_IN_NAMES

CRONTAB, UNIT = "crontab", "recrawl.service"
_EMPTY_ZONE = re.compile(r"""\s*CRON_TZ\s*=\s*(""|'')?\s*""")


def users_variables(config: Config, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that were set for this command, with paths that hold in any folder."""
    settings, variables = config.settings, {}
    for field in Settings.model_fields:
        given, value = config.given.get(variable(field)), getattr(settings, field)
        if given and given.source != FROM_AUTO and field not in ("env_file", "crontab"):
            variables[variable(field)] = os.path.abspath(value) if isinstance(value, Path) else given.text
    if settings.database_url and settings.database_url.family == "sqlite":
        variables[variable("database_url")] = f"sqlite:///{os.path.abspath(settings.database_url.database)}"
    has_a_password = settings.connection().password or settings.database_password_file
    if config.family == "postgresql" and environ.get("PGPASSWORD") and not has_a_password:
        variables[variable("database_password")] = environ["PGPASSWORD"]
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
        stem = re.sub(r"\.\w+$|^[\W_]+|[^A-Za-z0-9_.-]", "", program_of(command.script))[:40] or "job"
        names = (stem if number == 1 else f"{stem}-{number}" for number in range(1, len(taken) + 2))
        name = command.name if command.is_named else next(name for name in names if name not in taken)
        taken.add(name)
        yield replace(command, name=name)


def crontab_text(text: str, commands: Sequence[Command], moved: Sequence[Command], zone: tzinfo, ours: tzinfo) -> str:
    """Give the user's own text, with the `moved` lines named and the other `commands` commented out.

    Cron ran it in `zone`, and the daemon's zone is `ours`.
    """
    lines = list(map(_as_a_plain_comment, split_lines(text.rstrip("\r\n"))))
    names = {command.line: command.name for command in moved}
    for command in commands:
        line = lines[command.line - 1]
        if command.line not in names:
            lines[command.line - 1] = f"# recrawl does not run this line.\n# {line}"
        elif not command.is_named:
            lines[command.line - 1] = f"# name: {names[command.line]}\n{line}"
    if str(zone) != str(ours):
        lines = [f"CRON_TZ={zone}" if _EMPTY_ZONE.fullmatch(line) else line for line in ["CRON_TZ=", *lines]]
    return "".join(f"{line}\n" for line in lines)


def _as_a_plain_comment(line: str) -> str:
    """Under cron, a comment such as `# timeout: 30s` did nothing. So it must not become an option."""
    with suppress(ValueError):
        if line.lstrip().startswith("#") and parse_option(line.strip(), FOR_COMMANDS):
            return f"# (only a comment) {line.strip().lstrip('# ')}"
    return line


def refuse_to_overwrite(folder: Path, names: Sequence[str]) -> None:
    for path in (folder / name for name in names):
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
