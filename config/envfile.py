"""Reads an env file that other programs may share. Nothing is expanded, and no message quotes a value."""

import io
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dotenv.parser import parse_stream

from config.characters import INVISIBLE, plain
from config.textfile import read_text, split_lines

PREFIX = "RECRAWL_"
_OURS = re.compile(rf"[^#=]*?({PREFIX}\w+)", re.IGNORECASE)


class Given(NamedTuple):
    """A variable's text, and where it was found."""

    text: str
    source: str


@dataclass
class EnvFile:
    variables: dict[str, Given] = field(default_factory=dict, repr=False)  # other programs' too
    problems: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # lines that we can read, but that may not do what was meant


def read_env_file(path: Path, named_by: str) -> EnvFile:
    try:
        text = read_text(path)
    except ValueError as error:
        return EnvFile(problems=[f"{named_by}: {error}"])
    if "\0" in text:
        return EnvFile(problems=[f"{named_by}: {path} is not a text file. Save it as UTF-8."])
    file = EnvFile()
    # One line at a time, so that another program's unclosed quote cannot swallow our variables.
    for number, line in enumerate(split_lines(text), start=1):
        if line.strip() and not plain(line).lstrip().startswith(("#", ";")):
            _read_line(file, line, path, number)
    return file


def _read_line(file: EnvFile, line: str, path: Path, number: int) -> None:
    start, equals, _ = plain(line).partition("=")
    rest = _with_backslashes_kept(line[len(start + equals) :])
    binding = next(parse_stream(io.StringIO(f"{start.lstrip().lstrip(INVISIBLE)}{equals}{rest}\n")))
    name, value, ours = binding.key, binding.value, _OURS.match(start)
    if name and value is not None and (not ours or name == ours[1] or name.isidentifier()):
        source, earlier = f"{path}, line {number}", file.variables.get(name)
        if ours and earlier and earlier.text != value:
            file.remarks.append(f"{source}: it replaces the {name} of {earlier.source}. Delete one of the two lines.")
        file.variables[name] = Given(value, source)
    elif ours and rest.lstrip().startswith(("'", '"')):
        file.problems.append(
            f"{ours[1]}: the quote on line {number} of {path} does not close at the end of the value. "
            "Put the whole value in one pair of quotes."
        )
    elif ours:
        file.problems.append(f"{ours[1]}: line {number} of {path} is not an assignment. Write NAME=value.")


def _with_backslashes_kept(value: str) -> str:
    r"""Quotes work as in a shell. python-dotenv by itself would turn the `\t` of a password into a tab."""
    if value.lstrip().startswith("'"):
        return value.replace("\\", "\\\\")
    if value.lstrip().startswith('"'):
        return re.sub(r'(\\["\\])|\\([$`])|\\', lambda found: found[1] or found[2] or "\\\\", value)
    return value
