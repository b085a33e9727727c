"""Reads our variables from an env file that other programs may share.

python-dotenv is not used: it expands `${x}` inside passwords, and drops a key whose quote is not closed.
"""

import re
from pathlib import Path

from config.textfile import read_text, split_lines

PREFIX = "RECRAWL_"
_ASSIGNMENT = re.compile(r"\s*(?:export\s+)?([\w.-]+)\s*=(.*)")
_QUOTED = re.compile(r"""\s*(?:'([^']*)'|"((?:[^"\\]|\\.)*)")(?:\s+#.*)?\s*""")
_OURS = re.compile(rf"[^#=]*?({PREFIX}\w+)", re.IGNORECASE)


def read_env_file(path: Path) -> tuple[dict[str, str], list[str]]:
    """Our variables in the file, and its problems. No value is ever quoted in a problem."""
    try:
        text = read_text(path)
    except ValueError as error:
        return {}, [f"--env-file: {error}"]
    if "\0" in text:
        return {}, [f"--env-file: {path} is not a text file. Save it as UTF-8."]
    values, problems = {}, []
    for number, line in enumerate(split_lines(text), start=1):
        assignment = _ASSIGNMENT.fullmatch(line)
        if not assignment:
            if ours := _OURS.match(line):
                problems.append(f"{ours[1]}: line {number} of {path} is not an assignment. Write NAME=value.")
        elif assignment[1].upper().startswith(PREFIX):
            name, rest = assignment.groups()
            if quoted := _QUOTED.fullmatch(rest):
                values[name] = quoted[1] if quoted[1] is not None else re.sub(r'\\(["\\$`])', r"\1", quoted[2])
            elif rest.lstrip().startswith(("'", '"')):
                problems.append(
                    f"{name}: the quote on line {number} of {path} does not close at the end of the value. "
                    "Put the whole value in one pair of quotes."
                )
            else:
                values[name] = re.split(r"\s#", rest)[0].strip()
    return values, problems
