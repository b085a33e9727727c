"""The SQL that a crontab line sends, found in the line itself or in the file that it runs."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pygments.lexers import get_lexer_by_name

from config.jobfiles.crontab import Command
from config.textfile import read_text, split_lines
from jobs.admin.moving.literals import strings_of
from jobs.admin.moving.shell import UNKNOWN, SimpleCommand, simple_commands

_LANGUAGES = {  # by a file's ending, or by the interpreter that its first line names
    "javascript": ("js", "mjs", "cjs", "node", "bun"),
    "typescript": ("ts",),
    "python": ("py", "python"),
    "php": ("php",),
    "ruby": ("rb", "ruby"),
    "perl": ("pl", "perl"),
    "shell": ("sh", "bash", "dash"),
    "sql": ("sql",),
}
_BEFORE_THE_TEXT = re.compile(r"^(-[a-zA-Z]*[ec](?=(?i:update)\s)|--\w+=|\.read |source |\\[.i] )")
_WRITES = re.compile(
    r"\bUPDATE\s|(?i:\bupdate\s+(\S+\s+){1,3}set\b|\bdelete\s+(\w+\s+)?from\b|\b(insert|replace)\s+(\w+\s+)?into\b"
    r"|\b(truncate|drop|alter|optimize|analyze)\s+table\b)|^\s*(CALL|VACUUM|TRUNCATE)\b"
)
_FURTHER_SQL = re.compile(r"\W*((AND|OR|LIMIT|ORDER BY)\s|(?i:(and|or)\s+\w+\s*[<>=!]|limit\s+\d))")
_STARTS_A_PROGRAM = re.compile(r"child_process|subprocess|os\.system|\b(spawn|shell_exec|passthru|fetch)\(|requests\.")
_SHELLS = ("sh", "bash", "ssh", "su", "flock")


@dataclass
class LineContents:
    writes: list[str] = field(default_factory=list)  # texts with SQL that changes something
    file: Path | None = None  # in which some of those stand
    other_programs: list[str] = field(default_factory=list)
    starts_something: bool = False  # The file seems to start a program, or to call a service.


def contents_of(command: Command) -> LineContents:
    found, home = LineContents(), command.variables.get("HOME") or str(Path.home())
    commands = simple_commands(command.script, {"HOME": home, **command.variables})
    if commands and command.stdin:
        commands[0].words.append(command.stdin)
    _read_commands(commands, found, Path(home), command.variables)
    return found


def outline_of(command: Command) -> str:
    """Name a line's programs. Their arguments are left out, because any of them may be a secret."""
    commands = [each for each in simple_commands(command.script, {}) if not each.is_setup]
    return "; ".join(each.program for each in commands) or "sh"


def _read_commands(
    commands: list[SimpleCommand], found: LineContents, folder: Path | None, variables: Mapping[str, str]
) -> None:
    """`folder` is where files are looked for. It is None inside a file, because we follow no further."""
    has_piped_sql = False
    for command in commands:
        if folder and command.words[0] == "cd":
            folder = _path(folder, command.words[-1])
        known = len(found.writes)
        for word in (_BEFORE_THE_TEXT.sub("", word) for word in command.words):
            if _WRITES.search(word) and _is_a_shell(command) and not _WRITES.match(word.lstrip()):
                _read_commands(simple_commands(word, variables), found, folder, variables)
            elif _WRITES.search(word):
                found.writes.append(word)
            elif folder and command.words[0] not in (".", "source"):
                _read_file(_path(folder, word), found, variables)
        has_sql = len(found.writes) > known
        if not (has_sql or command.is_setup or (command.is_piped_into and has_piped_sql)):
            found.other_programs.append(command.program)
        has_piped_sql = has_sql


def _is_a_shell(command: SimpleCommand) -> bool:
    return any(word.rpartition("/")[2] in _SHELLS for word in command.words)


def _path(folder: Path, word: str) -> Path:
    return folder / (str(Path.home()) + word[1:] if word == "~" or word.startswith("~/") else word)


def _read_file(path: Path, found: LineContents, variables: Mapping[str, str]) -> None:
    """A file that cannot be read, or that is over 1 MB, has no SQL for us."""
    source, known = "", len(found.writes)
    with suppress(OSError, ValueError):
        source = "\n".join(split_lines(read_text(path))) if path.is_file() else ""
    names = [path.suffix[1:].lower(), *re.findall("[a-z]+", source.partition("\n")[0] * source.startswith("#!"))]
    language = next((key for name in names for key, its_names in _LANGUAGES.items() if name in its_names), None)
    if language is None:
        return
    if language == "sql":
        found.writes += filter(_WRITES.search, [source])
    elif language == "shell":
        _read_commands(simple_commands(source, variables), found, None, variables)
    else:
        found.writes += _writes_among(list(strings_of(source, get_lexer_by_name(language))))
        found.starts_something |= bool(_STARTS_A_PROGRAM.search(source))
    found.file = path if len(found.writes) > known else found.file


def _writes_among(strings: list[str]) -> Iterator[str]:
    """If another string goes on with a condition, the program builds its SQL from pieces."""
    is_built = any(map(_FURTHER_SQL.match, strings))
    return (text + UNKNOWN * is_built for text in strings if _WRITES.search(text))
