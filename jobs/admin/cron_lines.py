"""What a crontab line does, as far as its text shows. Nothing here returns a word that could be a secret."""

import argparse
import re
import shlex
from dataclasses import replace
from pathlib import Path
from string import Template
from typing import NamedTuple

from config.database.url import DEFAULT_PORTS, DatabaseUrl
from config.jobfiles.crontab import Command
from config.settings import UrlTableSettings
from jobs.db.table import split_name

_CLIENTS = ("mysql", "mariadb", "psql", "sqlite3")
_OPERATORS = ("&&", "||", ";", "|", "&", "(", ")")
_SETUP_COMMANDS = ("cd", "export", ".", "source", "set", "sleep", "test", "[", "umask", "ulimit", "echo")
_WRAPPERS = ("chronic", "env", "exec", "flock", "ionice", "nice", "nohup", "sudo", "time", "timeout")
_PATH = re.compile(r"(?![-\d])[\w$~./-]*[A-Za-z][\w.-]*")
_INTERPRETER = re.compile(r"node|bun|python[\d.]*|php[\d.]*|(ba)?sh|ruby|perl")
_SCRIPT = re.compile(r".*\.([cm]?js|ts|sh|py|php|rb|pl)")
_SERVER_VARIABLES = re.compile(r"\b(PGHOST|PGPORT|PGSERVICE|PGOPTIONS|MYSQL_HOST|MYSQL_TCP_PORT)\b")
_OPTIONS = {  # by client. Each entry is our name for an option, and then its flags.
    "mysql": (
        "sql -e --execute",
        "database -D --database",
        "host -h --host",
        "port -P --port",
        "login -u --user -p --password",
    ),
    "postgresql": (
        "sql -c --command",
        "database -d --dbname",
        "host -h --host",
        "port -p --port",
        "login -U --username",
    ),
}
_QUIET_FLAG = re.compile(r"-[ABNXqstw]+|--(batch|quiet|silent|no-psqlrc)")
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
    """The file name of the line's program, or of the script that this interprets."""
    parts = (part for part in _simple_commands(command) if part[0] not in _SETUP_COMMANDS)
    names = (
        word.rpartition("/")[2] for word in next(parts, []) if _PATH.fullmatch(word) and not word.endswith(".lock")
    )
    program = next((name for name in names if name not in _WRAPPERS), "sh")
    script = next(names, "")
    return script if _INTERPRETER.fullmatch(program) and _SCRIPT.fullmatch(script) else program


def runs_sql(command: Command) -> bool:
    return program_of(command) in _CLIENTS and bool(re.search(r"(?i)\b(update|delete)\s", command.script))


def plain_update_of(command: Command, url: DatabaseUrl) -> PlainUpdate | None:
    """None unless the line sends that one statement to that very database, and does nothing else."""
    if command.stdin or re.search(r"\|\||\$\(", command.script) or not (parts := _simple_commands(command)):
        return None
    *before, (client, *arguments) = parts
    if Path(client).name not in _CLIENTS or [part[0] for part in before] not in ([], ["cd"]):
        return None
    arguments = [Template(word).safe_substitute(command.variables) for word in arguments]
    if Path(client).name == "sqlite3":
        folder = Path(command.variables.get("HOME") or Path.home(), *(part[-1] for part in before))
        is_ours = len(arguments) == 2 and (folder / arguments[0]).resolve() == Path(url.database).resolve()
        sql = arguments[-1] if is_ours else None
    elif _SERVER_VARIABLES.search(f"{command.script} {[*command.variables]}"):  # It may go to another server.
        return None
    else:
        sql = _sql_for_a_server("postgresql" if Path(client).name == "psql" else "mysql", arguments, url)
    if not (match := _PLAIN_UPDATE.fullmatch(sql or "")):
        return None
    skipped = ",".join(value.strip("'\"") for value in re.findall(_VALUE, match["skipped"], re.IGNORECASE))
    table, column, pending = (re.sub("[`'\"]", "", match[part]) for part in ("table", "column", "pending"))
    return PlainUpdate(table, column, pending, skipped)


def _sql_for_a_server(family: str, arguments: list[str], url: DatabaseUrl) -> str | None:
    """The client's one statement, if we know all of its options and they name that database."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("name", nargs="?")
    for flags in _OPTIONS[family]:
        parser.add_argument(*flags.split()[1:], dest=flags.split()[0], action="append", default=[])
    try:
        given, unknown = parser.parse_known_args([word for word in arguments if not _QUIET_FLAG.fullmatch(word)])
        name, host, port = given.name or "".join(given.database), "".join(given.host), "".join(given.port)
        theirs = DatabaseUrl.parse(name) if "://" in name else replace(url, host=host, port=port, database=name)
    except (argparse.ArgumentError, ValueError):
        return None
    is_ours = family == url.family and _place(theirs) == _place(url)
    return str(given.sql[0]) if is_ours and len(given.sql) == 1 and not unknown else None


def _place(url: DatabaseUrl) -> tuple[str, str, str]:
    host = "" if url.host in (None, "localhost", "127.0.0.1", "::1") or url.host.startswith("/") else url.host
    return host, str(url.port or DEFAULT_PORTS.get(url.family)), url.database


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


def deletes_urls(command: Command, settings: UrlTableSettings) -> bool:
    """Whether the line's own text has a DELETE on the URL table."""
    bare = re.sub(r"""[`'"\\]""", "", f"{command.script}\n{command.stdin}")
    table = re.escape(split_name(settings.urls_table, None)[1])
    return bool(re.search(rf"(?i)\bdelete\s+(\w+\s+)*?from\s+(only\s+)?(\w+\.)?{table}\b", bare))


def _simple_commands(command: Command) -> list[list[str]]:
    """The words of each command, without the variables before it, substitutions and redirections."""
    script = re.sub(r"(?<==)\"?(`[^`]*`|\$\([^)]*\))\"?|\d?>&\d", " ", command.script)
    lexer = shlex.shlex(script, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    parts: list[list[str]] = [[]]
    try:
        for word in lexer:
            if word in _OPERATORS:
                parts.append([])
            elif word.startswith((">", "&>")):
                lexer.get_token()
                parts[-1] = parts[-1][:-1] if parts[-1][-1:] == ["2"] else parts[-1]
            elif parts[-1] or "=" not in word:
                parts[-1].append(word)
    except ValueError:  # Unbalanced quotes are for the shell to report.
        return []
    return list(filter(None, parts))
