"""The commands of a crontab line or a shell script, as far as their text shows."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

UNKNOWN = "\0"  # stands for text that is known only when the command runs

_PIECE = r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|`[^`]*`|\$\([^)]*\)|[^\s'"\\`;&|<>()$]+|\$"""
_TOKEN = re.compile(
    rf"""(?P<ignored>\#[^\n]*|\\\n|\d?>&[\d-]|(?:\d|&)?>>?[ \t]*(?:{_PIECE})++)
    |<<-?[ \t]*(?P<quote>['"\\]?)(?P<tag>\w+)['"]?[^\n]*\n(?P<document>.*?)^\t*(?P=tag)$
    |(?P<word>(?:{_PIECE})++)
    |(?P<end>[;&|()\n]+)
    |(?P<unclosed>['"`].*)""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_EXPANSION = re.compile(r"\\(?P<escaped>[\\$`\"\n])|\$\{?(?P<name>\w+)\}?|`[^`]*`|\$\([^)]*\)|\$[@*#?{]")
_ASSIGNMENT = re.compile(r"\w+=")
_SETUP = ("cd", "export", ".", "source", "set", "umask", "ulimit", "echo", "date", "cat", "tee", "logger", "exit")
_WRAPPERS = ("chronic", "env", "exec", "flock", "ionice", "nice", "nohup", "sudo", "time", "timeout")
_PATH = re.compile(r"(?![-\d])[\w\0~./-]*[A-Za-z][\w.-]*")
_INTERPRETER = re.compile(r"node|bun|python[\d.]*|php[\d.]*|(ba)?sh|ruby|perl")
_SCRIPT = re.compile(r".*\.([cm]?js|ts|sh|py|php|rb|pl)")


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
        paths = (word for word in self.words if _PATH.fullmatch(word) and not word.endswith(".lock"))
        names = (path.rpartition("/")[2] for path in paths)
        program = next((name for name in names if name not in _WRAPPERS), "sh").replace(UNKNOWN, "")
        script = next(names, "")
        return script if _INTERPRETER.fullmatch(program) and _SCRIPT.fullmatch(script) else program


def simple_commands(script: str, variables: Mapping[str, str]) -> list[SimpleCommand]:
    commands = [SimpleCommand()]
    for token in _TOKEN.finditer(script):
        words = commands[-1].words
        if token["end"]:
            commands.append(SimpleCommand(is_piped_into=token["end"].strip() == "|"))
        elif token["tag"]:
            words.append(token["document"] if token["quote"] else _expanded(token["document"], variables))
        elif token["unclosed"]:
            words.append(token["unclosed"] + UNKNOWN)
        elif token["word"] and (words or not _ASSIGNMENT.match(token["word"])):
            words.append("".join(_unquoted(token["word"], variables)))
        elif token["word"]:  # A script may keep its SQL in a variable.
            name, _, value = token["word"].partition("=")
            variables = {**variables, name: "".join(_unquoted(value, variables)) + UNKNOWN * (name in variables)}
    return [command for command in commands if command.words]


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
