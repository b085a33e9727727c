"""The commands of a crontab line or a shell script, as far as their text shows."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

UNKNOWN = "\0"  # stands for text that is known only when the command runs

_PIECE = r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|`[^`]*`|[$=]\((?:"[^"]*"|[^)"])*+\)|[^\s'"\\`;&|<>()$=]+|[$=]"""
_TOKEN = re.compile(
    rf"""(?P<ignored>\#[^\n]*|\\\n|\d?>&[\d-]|(?:\d|&)?>>?[ \t]*(?:{_PIECE})++)
    |<<-?[ \t]*(?P<quote>['"\\]?)(?P<tag>\w+)['"]?(?P<rest>[^\n]*)\n(?P<document>.*?)^\t*(?P=tag)$
    |(?P<word>(?:{_PIECE})++)
    |(?P<end>[;&|()\n]+)
    |(?P<unclosed>['"`].*)""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_EXPANSION = re.compile(r"\\(?P<escaped>[\\$`\"\n])|\$\{?(?P<name>\w+)\}?|`[^`]*`|\$\((?s:.*)\)|\$[@*#?{]")
_ASSIGNMENT = re.compile(r"(?s)(?P<name>\w+)\+?=(?P<value>.*)")
_SUBSTITUTION = re.compile(r"(?s)\"?\$\((?P<script>.*)\)\"?")
_KEYWORDS = ("if", "then", "else", "elif", "fi", "do", "done", "!", "{", "}", "export", "local", "readonly")
_SETUP = ("cd", ".", "source", "set", "umask", "ulimit", "echo", "date", "tee", "logger", "exit")
_WRAPPERS = ("chronic", "env", "exec", "flock", "ionice", "nice", "nohup", "sudo", "time", "timeout")
_PATH = re.compile(r"(?![-\d])[\w\0~./-]*[A-Za-z][\w.-]*")
_INTERPRETER = re.compile(r"node|bun|python[\d.]*|php[\d.]*|(ba)?sh|ruby|perl")
_SCRIPT = re.compile(r"[\w.-]*\.([cm]?js|ts|sh|py|php|rb|pl)")


@dataclass
class SimpleCommand:
    """One program with its arguments. The variables before it and its output's redirections are left out."""

    words: list[str] = field(default_factory=list)  # with what it reads from a file or a here-document
    is_piped_into: bool = False

    @property
    def is_setup(self) -> bool:
        """Whether it only prepares another command, or passes text on."""
        return self.words[0] in _SETUP

    @property
    def program(self) -> str:
        """The file name of its program, or of the script that this interprets. It is never a secret word."""
        words = iter(self.words)
        program = next(words)
        while _file_name(program) in _WRAPPERS:  # Pass over its options, its numbers and its lock file.
            program = next(filter(_may_be_a_program, words), "sh")
        if not _PATH.fullmatch(program):
            return "test" if program in ("[", "[[") else "sh"
        script = _file_name(next((word for word in words if not word.startswith("-")), ""))
        is_interpreted = _INTERPRETER.fullmatch(_file_name(program)) and _SCRIPT.fullmatch(script)
        return script if is_interpreted else _file_name(program)


def simple_commands(script: str, variables: Mapping[str, str]) -> list[SimpleCommand]:
    commands, variables = [SimpleCommand()], dict(variables)
    for token in _TOKEN.finditer(script):
        words = commands[-1].words
        if token["end"]:
            commands.append(SimpleCommand(is_piped_into=token["end"].strip() == "|"))
        elif token["tag"]:
            words.append(token["document"] if token["quote"] else _expanded(token["document"], variables))
            commands += [*simple_commands(token["rest"], variables), SimpleCommand()]
        elif token["unclosed"]:
            words.append(token["unclosed"] + UNKNOWN)
        elif not token["word"] or (not words and token["word"] in _KEYWORDS):
            continue
        elif not words and (assignment := _ASSIGNMENT.fullmatch(token["word"])):
            if substitution := _SUBSTITUTION.fullmatch(assignment["value"]):
                commands[-1:-1] = simple_commands(substitution["script"], variables)
            # A script may keep its SQL in a variable. If it sets that twice, we cannot tell which value counts.
            name, value = assignment["name"], "".join(_unquoted(assignment["value"], variables))
            variables[name] = variables[name] + UNKNOWN + value if name in variables else value
        else:
            words.append("".join(_unquoted(token["word"], variables)))
    return [command for command in commands if command.words]


def _may_be_a_program(word: str) -> bool:
    """A variable may name the program too, and the words after it are then its arguments."""
    return bool(UNKNOWN in word or _PATH.fullmatch(word)) and not word.endswith(".lock")


def _file_name(path: str) -> str:
    return path.rpartition("/")[2].replace(UNKNOWN, "")


def program_of(script: str) -> str:
    """Name the first program of a line that does more than prepare."""
    return next((command.program for command in simple_commands(script, {}) if not command.is_setup), "sh")


def _unquoted(word: str, variables: Mapping[str, str]) -> Iterator[str]:
    for piece in re.findall(rf"\$\{{?\w+\}}?|{_PIECE}", word, re.DOTALL):
        if piece[0] == "'":
            yield piece[1:-1]
        elif piece[0] == "\\":
            yield piece[1].strip("\n")
        else:
            yield _expanded(piece[1:-1] if piece[0] == '"' else piece, variables)


def _expanded(text: str, variables: Mapping[str, str]) -> str:
    def value(match: re.Match[str]) -> str:
        return match["escaped"].strip("\n") if match["escaped"] else variables.get(match["name"], UNKNOWN)

    return _EXPANSION.sub(value, text)
