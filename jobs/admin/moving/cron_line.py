"""The SQL that a crontab line sends, found in the line itself or in the file that it runs."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import zip_longest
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
    r"(?is)\bupdate\s+(\S+\s+){1,3}set\b|^\W*set\s.*=.*\bwhere\b|\bdelete\s+(\w+\s+)?from\b"
    r"|\b(insert|replace)\s+(\w+\s+)?into\b|\b(truncate|drop|alter|optimize|analyze)\s+table\b"
    r"|^\s*(vacuum|\.backup|\.dump)\b|(?-i:^\s*(CALL|TRUNCATE)\s|\bUPDATE\s+\0)"
)
_FURTHER_SQL = re.compile(r"(?i)(\$\w+|\W)*+(and|or|limit|order by)[\s(]")
_UPDATES_WITHOUT_SQL = re.compile(r"(\.|->|::)update(Many|_all)?\(")
_STARTS_A_PROGRAM = re.compile(r"child_process|subprocess|os\.system|\b(spawn|shell_exec|passthru|fetch)\(|requests\.")
_CLIENT_DOES_MORE = re.compile(r"(?m)^\s*(\.(backup|dump|import|read|shell)|\\(ir?|copy|!))\s")
_DEEPEST = 2  # A line may run a script that runs a file of SQL.
_SHELLS = ("sh", "bash", "ssh", "su", "flock")


@dataclass
class LineContents:
    writes: list[str] = field(default_factory=list)  # texts with SQL that changes something
    file: Path | None = None  # in which some of those stand
    other_programs: list[str] = field(default_factory=list)
    file_does_more: bool = False  # It was seen to start a program, or to call a service.


def contents_of(command: Command) -> LineContents:
    found, home = LineContents(), command.variables.get("HOME") or str(Path.home())
    commands = simple_commands(command.script, {"HOME": home, **command.variables})
    if commands and command.stdin:
        commands[0].words.append(command.stdin)
    _read_commands(commands, found, Path(home), command.variables, depth=0)
    return found


def outline_of(command: Command) -> str:
    """Name a line's programs. Their arguments are left out, because any of them may be a secret."""
    commands = [each for each in simple_commands(command.script, {}) if not each.is_setup]
    return "; ".join(each.program for each in commands) or "sh"


def _read_commands(
    commands: list[SimpleCommand], found: LineContents, folder: Path, variables: Mapping[str, str], *, depth: int
) -> None:
    """Add what the commands do to `found`. `depth` is 0 for those of the line, and 1 for those of its file."""
    is_built = any(_FURTHER_SQL.match(word) for command in commands for word in command.words)
    has_piped_sql = False
    for command, following in zip_longest(commands, commands[1:]):
        if command.words[0] == "cd":
            folder = _path(folder, command.words[-1])
        if command.is_setup and not (is_built or (following and following.is_piped_into)):
            continue
        known = len(found.writes)
        for word in (_BEFORE_THE_TEXT.sub("", word) for word in command.words):
            is_a_script = _is_a_shell(command) and not _WRITES.match(word.lstrip())
            if _WRITES.search(word) and is_a_script and depth < _DEEPEST:
                _read_commands(simple_commands(word, variables), found, folder, variables, depth=depth + 1)
            elif _WRITES.search(word):
                found.writes.append(word + UNKNOWN * is_built)
            elif depth < _DEEPEST:
                _read_file(_path(folder, word), found, folder, variables, depth=depth + 1)
        has_sql = len(found.writes) > known
        if not (has_sql or command.is_setup or (command.is_piped_into and has_piped_sql)):
            if depth:  # Nothing of a file is shown, not even a program's name.
                found.file_does_more = True
            else:
                found.other_programs.append(command.program)
        has_piped_sql = has_sql


def _is_a_shell(command: SimpleCommand) -> bool:
    return any(word.rpartition("/")[2] in _SHELLS for word in command.words)


def _path(folder: Path, word: str) -> Path:
    return folder / (str(Path.home()) + word[1:] if word == "~" or word.startswith("~/") else word)


def _read_file(path: Path, found: LineContents, folder: Path, variables: Mapping[str, str], *, depth: int) -> None:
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
        found.file_does_more |= bool(_CLIENT_DOES_MORE.search(source))
    elif language == "shell":
        _read_commands(simple_commands(source, variables), found, folder, variables, depth=depth)
    else:
        found.writes += _writes_among(list(strings_of(source, get_lexer_by_name(language))))
        if len(found.writes) == known and _UPDATES_WITHOUT_SQL.search(source):
            found.writes.append(f"UPDATE {UNKNOWN}")  # A query builder makes it.
        found.file_does_more |= bool(_STARTS_A_PROGRAM.search(source))
    found.file = path if len(found.writes) > known else found.file


def _writes_among(strings: list[str]) -> Iterator[str]:
    """If another string goes on with a condition, the program builds its SQL from pieces."""
    is_built = any(map(_FURTHER_SQL.match, strings))
    return (text + UNKNOWN * is_built for text in strings if _WRITES.search(text))
