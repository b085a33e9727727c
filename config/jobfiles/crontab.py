"""A user's crontab(5) file, read as Debian's cron reads it. No problem quotes a command: it may hold a secret."""

import hashlib
import os
import pwd
import re
import shlex
import shutil
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from datetime import tzinfo
from functools import partial
from pathlib import Path

from config.characters import INVISIBLE, ascii_only, plain
from config.errors import MOST_PROBLEMS, SettingsError
from config.jobfiles.options import FOR_COMMANDS, Options, parse_option
from config.schedule import NeverFires, Schedule
from config.textfile import read_text, split_lines
from config.times import DURATION_PART, parse_zone

DEFAULT_PATH = "/usr/bin:/bin"
_MOST_JOBS = 1000
_VARIABLE = re.compile(r"([A-Za-z_][\w.-]*)[ \t]*=[ \t]*(.*?)[ \t]*")
_NAME_COMMENT = re.compile(r"#[ \t]*name:[ \t]*(.*?)[ \t]*")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_DISABLED_JOB = re.compile(
    r"#+[ \t]*(@(reboot|yearly|annually|monthly|weekly|daily|midnight|hourly|minutely|every\w*|after)\b"
    r"|([0-9*][-0-9*/,]*[ \t]+){3}([-\w*/,]+[ \t]+){2}\S)"
)
_JOB = re.compile(
    rf"(?P<when>@every(?:[ \t]+(?:{DURATION_PART})+)+|@(?:every|(?i:after))[ \t]+[^ \t]+"
    r"|@[^ \t]+|(?:[^ \t]+[ \t]+){4}[^ \t]+)"
    r"(?:[ \t]+(?P<command>.*))?"
)
_WEEKDAYS = re.compile(r"(?i)(sun|mon|tue|wed|thu|fri|sat)([-,/#](sun|mon|tue|wed|thu|fri|sat|[0-9]))*")
_SHELL_WORDS = re.compile(
    r"[.[]|case|cd|command|eval|exec|exit|export|for|if|set|source|time|trap|ulimit|umask|until|while"
)


@dataclass(frozen=True)
class Command:
    name: str
    line: int
    schedule: Schedule
    script: str = field(repr=False)
    stdin: str = field(repr=False)
    variables: dict[str, str] = field(repr=False)
    options: Options
    is_named: bool  # by a comment

    @property
    def at_start(self) -> bool:
        return self.schedule.text == "@reboot"

    @property
    def is_mailed(self) -> bool:
        return bool(self.variables.get("MAILTO"))

    @property
    def needs_a_lease(self) -> bool:
        """Whether it runs on one daemon, which takes our tables."""
        return bool(self.options.replicas == "one" or self.options.catch_up or self.schedule.after)


@dataclass(frozen=True)
class Crontab:
    commands: tuple[Command, ...] = ()
    warnings: tuple[str, ...] = ()


def read_crontab(path: Path, zone: tzinfo, reserved_names: Collection[str] = ()) -> Crontab:
    try:
        text = read_text(path)
    except ValueError as error:
        raise SettingsError(f"RECRAWL_CRONTAB: {error}") from None
    return parse_crontab(text, zone, path, reserved_names)


def parse_crontab(text: str, default_zone: tzinfo, path: Path, reserved_names: Collection[str] = ()) -> Crontab:
    crontab, problems = scan_crontab(text, default_zone, path, reserved_names)
    if problems:
        raise SettingsError("\n".join(problems))
    return crontab


def scan_crontab(
    text: str, default_zone: tzinfo, path: Path, reserved_names: Collection[str]
) -> tuple[Crontab, list[str]]:
    """Read the lines that can be used, and say what is wrong with each of the others."""
    reader, problems, warnings = _Reader(default_zone, path, reserved_names), [], []
    lines = [*split_lines(text), ""]
    for number, line in enumerate(lines, start=1):
        where = f"RECRAWL_CRONTAB: {path}, line {number}"
        try:
            if not line.strip() and (stray := reader.drop_stray_options(is_last=number == len(lines))):
                advice = "this is only a comment, because no job follows it at once. Put an option just above its job."
                warnings.append(f"RECRAWL_CRONTAB: {path}, line {stray}: {advice}")
            warnings += [f"{where}: {warning}" for warning in reader.read(line, number)]
        except ValueError as error:
            problems.append(f"{where}: {error}")
        if len(reader.commands) > _MOST_JOBS:
            raise SettingsError(f"{where}: a crontab may have {_MOST_JOBS:,} jobs. Leave the others in cron.")
        if len(problems) == MOST_PROBLEMS:
            break
    commands = tuple(reader.commands.values())
    if not commands:
        warnings.append(f"RECRAWL_CRONTAB: {path} holds no job.")
    if any(command.variables.get("RANDOM_DELAY") for command in commands):
        warnings.append(f"RECRAWL_CRONTAB: {path} sets RANDOM_DELAY, but no job is delayed. Choose other minutes.")
    return Crontab(commands, tuple(warnings)), problems


class _Reader:
    """Takes the lines in order, because a variable, a zone or a name applies to the lines after it.

    Its methods yield warnings, and raise ValueError for a line that cannot be used.
    """

    def __init__(self, default_zone: tzinfo, path: Path, reserved_names: Collection[str]) -> None:
        self.commands: dict[str, Command] = {}
        self._default_zone = self._zone = default_zone
        self._path = path
        self._reserved_names = reserved_names
        self._variables: dict[str, str] = {}
        self._next_name: str | None = None
        self._next_options, self._options_line = Options(), 0
        self._derived_names: Counter[str] = Counter()

    def read(self, written: str, number: int) -> Iterator[str]:
        if "\0" in written:
            raise ValueError("it holds a NUL byte. Save the file as UTF-8 text.")
        # The syntax is read from a plain copy of the same length. Values and commands are cut from what was written.
        written = re.sub(rf"^[\s{INVISIBLE}]+", "", written)
        line = plain(written)
        if comment := _NAME_COMMENT.fullmatch(line):
            self._next_name = None
            if _NAME.fullmatch(comment[1]):
                self._next_name = self._unused(comment[1])
            else:
                rule = "A name is one word of up to 64 letters, digits, `_`, `.` and `-`."
                yield f"this comment names no job. {rule} It starts with a letter or a digit."
        elif _DISABLED_JOB.match(line):
            self._next_name, self._next_options = None, Options()  # They belonged to the line that is commented out.
        elif line.startswith("#"):
            yield from self._read_option(line, number)
        elif variable := _VARIABLE.fullmatch(line):
            value = _value(written[variable.start(2) : variable.end(2)])
            self._variables = self._variables | {variable[1]: value}
            if variable[1] == "CRON_TZ":
                self._zone = parse_zone(value) if value else self._default_zone
        elif line:
            yield from self._read_job(written, number)

    def drop_stray_options(self, *, is_last: bool) -> int | None:
        """Drop options that an empty line follows, as they may be meant for the job above. Returns their line."""
        if self._next_options == Options() or (self._next_name and not is_last):
            return None
        self._next_options = Options()
        return self._options_line

    def _read_option(self, line: str, number: int) -> Iterator[str]:
        try:
            option = parse_option(line, FOR_COMMANDS)
        except ValueError as error:
            yield str(error)
            return
        if option:
            self._next_options, self._options_line = self._next_options.with_option(option), number

    def _read_job(self, written: str, number: int) -> Iterator[str]:
        name, self._next_name, line = self._next_name, None, plain(written)
        options, self._next_options = self._next_options, Options()
        match = _JOB.fullmatch(line) if line[0] in "@*~0123456789" else None
        if not match:
            ascii_only(line[0])
            raise ValueError(
                "it is neither NAME=value nor five time fields and a command. Correct it, or comment it out."
            )
        when = match["when"]
        try:
            schedule = Schedule(when, self._zone) if when == "@reboot" else Schedule.parse(when, self._zone)
        except NeverFires:
            schedule = Schedule(" ".join(when.lower().split()), self._zone)
            yield "its date never comes, so it runs only when it is started by hand."
        command = written[match.start("command") :] if match["command"] else ""
        if user := _user_column(command.split(), self._variables, self._path):
            if user != _own_user():
                raise ValueError(
                    f"`{user}` is a user column, as in /etc/crontab and cron.d. "
                    "Remove that column, and run recrawl as that user."
                )
            command = command.split(maxsplit=1)[1]
            yield f"`{user}` is read as a user column, and names the user that recrawl runs as. You can remove it."
        yield from _check_command(command)
        is_named = name is not None
        if name is None:
            self._derived_names[stem := _derived_name(schedule, command)] += 1
            count = self._derived_names[stem]
            name = self._unused(stem if count == 1 else f"{stem}-{count}")
        script, stdin = _split_stdin(command)
        self.commands[name] = Command(name, number, schedule, script, stdin, self._variables, options, is_named)
        _check_options(self.commands[name])

    def _unused(self, name: str) -> str:
        if name in self._reserved_names or name in self.commands:
            owner = f"line {self.commands[name].line}" if name in self.commands else "a built-in job"
            raise ValueError(f"the name `{name}` belongs to {owner}. Choose another.")
        return name


def _value(text: str) -> str:
    if not text.startswith(("'", '"')):
        return text
    if len(text) < 2 or text[-1] != text[0]:
        raise ValueError("the value's quote does not close at the end of the line. Close it, and move any comment.")
    return text[1:-1]


def _check_options(command: Command) -> None:
    if command.needs_a_lease and command.options.replicas == "each":
        raise ValueError("with `@after` or `catch-up: on` it runs on one daemon. Drop `replicas: each`.")
    if command.options.retry_wait and command.options.retries is None:
        raise ValueError("it has `retry-wait`, but no further try to wait for. Add `# retries: 3`.")
    if command.needs_a_lease and command.at_start:
        raise ValueError("`@reboot` runs at each daemon's start. Drop `replicas: one` and `catch-up: on`.")


def _check_command(command: str) -> Iterator[str]:
    """Yields warnings, and raises ValueError for a command that cannot be one."""
    words = command.split()
    if not words or command.startswith(("%", "#")):
        raise ValueError("it has a schedule but no command. Add one, or comment the line out.")
    if re.fullmatch(r"[*?](/[0-9]+)?|[0-9][-0-9,/]*", plain(words[0])):
        raise ValueError("it has six time fields, but cron has five, without seconds or years. Drop one.")
    if command.startswith("-"):
        raise ValueError(
            "its command starts with a flag, such as cronie's `-n`, which the shell would refuse. Drop it."
        )
    if _WEEKDAYS.fullmatch(words[0]):
        yield f"`{words[0]}` is run as the command. If it is a sixth time field, drop the first one, the seconds."
    if "%" in re.sub(r"\\.", "", command):
        yield r"a bare `%` ends the command, as in cron, and the rest is its input. For a percent sign, write `\%`."
    if "\u00a0" in command:
        yield "its command has a no-break space (U+00A0), which the shell does not take for a space. Retype it."


def _own_user() -> str | None:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # a container may run under a number that has no account
        return None


def _is_account(name: str) -> bool:
    try:
        pwd.getpwnam(name)
    except KeyError:
        return False
    return True


def is_a_program(word: str, variables: dict[str, str]) -> bool:
    search_path = variables.get("PATH") or os.environ.get("PATH", DEFAULT_PATH)
    return bool(_SHELL_WORDS.fullmatch(word) or shutil.which(word[:255], path=search_path))


def _user_column(words: list[str], variables: dict[str, str], path: Path) -> str | None:
    """`node` and `mysql` name both accounts and programs, so a word that can be run is usually a program."""
    runs = partial(is_a_program, variables=variables)
    if len(words) < 2 or not re.fullmatch(r"[a-z_][a-z0-9_-]*", words[0]):
        return None
    first, second = words[:2]
    is_account = _is_account(first)
    is_system_file = path == Path("/etc/crontab") or path.parent.name == "cron.d"
    if runs(first):
        is_user = is_account and (second in (first, "cd") or (is_system_file and runs(second)))
    elif is_system_file or first in ("root", "www-data", "nobody", _own_user()):
        is_user = True
    else:
        is_user = runs(second) if is_account else second == "cd"
    return first if is_user else None


def _split_stdin(command: str) -> tuple[str, str]:
    """The first bare `%` starts the input, and later ones end its lines. Quotes do not protect it."""
    parts = [""]
    for token in re.findall(r"\\.|%|[^\\%]+|\\", command, re.DOTALL):
        if token == "%":
            parts.append("")
        elif token == r"\%" or (token == "\\\\" and len(parts) == 1):
            parts[-1] += token[1]
        else:
            parts[-1] += token
    stdin = "\n".join(parts[1:])
    return parts[0], stdin + "\n" if stdin and not stdin.endswith("\n") else stdin


def _derived_name(schedule: Schedule, command: str) -> str:
    """The program's name and a digest of the line, such as `node-3fa2c1`."""
    program = ""
    try:
        words = shlex.shlex(_split_stdin(command)[0], posix=True, punctuation_chars=True)
        words.whitespace_split = True
        program = next((word for word in words if "=" not in word or "`" in word), "")
    except ValueError:
        pass  # unbalanced quotes are for the shell to report
    program = program.rpartition("/")[2] if "=" not in program else ""
    stem = program[:24] if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", program) else "job"
    digest = hashlib.sha256(f"{schedule.text} {command.strip()}".encode(errors="backslashreplace")).hexdigest()
    return f"{stem}-{digest[:6]}"
