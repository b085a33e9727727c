"""What a crontab line does, as far as its text shows. Nothing here returns a word that could be a secret."""

import re
import shlex
from typing import NamedTuple

from config.jobfiles.crontab import Command
from config.settings import UrlTableSettings
from jobs.db.table import split_name

_CLIENTS = ("mysql", "mariadb", "psql", "sqlite3")
_OPERATORS = ("&&", "||", ";", "|", "&", "(", ")")
_SETS_THE_SCENE = ("cd", "export", ".", "source", "set", "sleep", "test", "[", "umask", "ulimit", "echo")
_WRAPPERS = ("chronic", "env", "exec", "ionice", "nice", "nohup", "sudo", "time", "timeout")
_SCRIPT = re.compile(r"[\w$~./][\w$./-]*\.([cm]?js|ts|sh|py|php|rb|pl|sql)")
_VALUE = r"""(?:-?\d+|true|false|'[^',]+'|"[^",]+")"""
_PLAIN_UPDATE = re.compile(
    rf"""(?ix) \s* update \s+ (?P<table>[\w.`"]+) \s+ set \s+ (?P<column>[\w`"]+) \s*=\s* (?P<pending>{_VALUE})
    \s+ where \s+ (?P=column) \s* (?: = \s* | in \s* \( \s* ) (?P<skipped>{_VALUE} (?:\s*,\s*{_VALUE})*) [\s);]*"""
)
_UPDATE = re.compile(
    r"(?is)\bupdate\s+(?:(?:only|ignore|low_priority)\s+)*(?:\w+\.)?(?P<table>\w+)(?:\s+(?:as\s+)?\w+)?"
    r"\s+set\s(?P<assignments>[^;]*?)(?:\bwhere\b(?P<condition>[^;]*))?(?:;|\Z)"
)
# A program such as reset.js or bin/requeue-urls, and not reset-passwords.sh, reset.log or `git reset`.
_RESET_SCRIPT = re.compile(
    r"(?i)(?:^|/|\brun\s+|\s(?=\S+\.))(?:reset|requeue)(?:[-_]?(?:urls?|skipped|failed|visited|queue|flags?)[\w-]*)?"
    r"(?:\.(?:[cm]?js|ts|sh|py|php|rb|pl|sql))?(?![\w./-])"
)


class PlainUpdate(NamedTuple):
    """`UPDATE table SET column = pending WHERE column IN (skipped)`, which the reset does just as well."""

    table: str
    column: str
    pending: str
    skipped: str  # with commas between several


def program_of(command: Command) -> str:
    """The file name of the line's script, or else of its program."""
    words = [word for part in _simple_commands(command) for word in part]
    scripts = filter(_SCRIPT.fullmatch, words)
    programs = (
        word for word in words if re.fullmatch(r"[\w$~./-]*[A-Za-z][\w.-]*", word) and word[0] not in "-0123456789"
    )
    names = (word.rpartition("/")[2] for word in (*scripts, *programs) if not word.endswith(".lock"))
    return next((name for name in names if name not in (*_WRAPPERS, "flock")), "sh")


def runs_sql(command: Command) -> bool:
    return program_of(command) in _CLIENTS and bool(re.search(r"(?i)\b(update|delete)\s", command.script))


def plain_update_of(command: Command) -> PlainUpdate | None:
    """None unless the line does nothing else."""
    parts = _simple_commands(command)
    if len(parts) != 1 or command.stdin or program_of(command) not in _CLIENTS:
        return None
    statements = [word.removeprefix("--execute=").removeprefix("--command=") for word in parts[0] if " " in word]
    if len(statements) != 1 or not (match := _PLAIN_UPDATE.fullmatch(statements[0])):
        return None
    skipped = ",".join(value.strip("'\"") for value in re.findall(_VALUE, match["skipped"], re.IGNORECASE))
    table, column, pending = (re.sub("[`'\"]", "", match[part]) for part in ("table", "column", "pending"))
    return PlainUpdate(table, column, pending, skipped)


def is_like_the_reset(command: Command, settings: UrlTableSettings) -> bool:
    """A line that shows its SQL is judged by that. Otherwise there is only the program's name to go by."""
    bare = re.sub(r"""[`'"\\]""", "", f"{command.script}\n{command.stdin}")
    if not (updates := list(_UPDATE.finditer(bare))):
        return _RESET_SCRIPT.search(bare) is not None
    _, table = split_name(settings.urls_table, None)
    column = re.escape(settings.urls_status_column)
    pending = re.escape(settings.urls_status_pending or "NULL")
    skipped = "|".join(re.escape(status or "NULL") for status in settings.urls_status_skipped)
    return any(
        update["table"].lower() == table.lower()
        and re.search(rf"(?i)\b{column}\s*=\s*{pending}(?!\w)", update["assignments"])
        and re.search(rf"(?i)\b{column}\s*(?:(?:=|is\s|in\s*\([^)]*?)\s*(?<![\w-])(?:{skipped})(?!\w)|<)", condition)
        for update in updates
        if (condition := update["condition"])
    )


def _simple_commands(command: Command) -> list[list[str]]:
    """The words of each command that does some work, without variables before it, and without redirections."""
    lexer = shlex.shlex(command.script, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    parts: list[list[str]] = [[]]
    try:
        for word in lexer:
            if word in _OPERATORS:
                parts.append([])
            elif word.startswith((">", "&>")):
                lexer.get_token()
            elif parts[-1] or "=" not in word:
                parts[-1].append(word)
    except ValueError:  # Unbalanced quotes are for the shell to report.
        return []
    return [part for part in parts if part and part[0] not in _SETS_THE_SCENE]
