"""The end of what a job says, as history keeps it and as notifications send it."""

import re
from collections import deque

from config.errors import mask_credentials
from config.in_force import MASK

MOST_LINES, _LONGEST_LINE = 20, 300
_TOKEN_AS_USER = re.compile(r"(?i)(?:(?<=http://)|(?<=https://))[^:/?#\s@]+(?=@)")


class Output:
    def __init__(self) -> None:
        self._lines = deque[str](maxlen=MOST_LINES)

    def add(self, line: str) -> None:
        self._lines.append(line)

    @property
    def last_lines(self) -> tuple[str, ...]:
        """The lines as they leave the machine, with whatever looks like a login inside a URL masked."""
        lines = (_TOKEN_AS_USER.sub(MASK, mask_credentials(line)) for line in self._lines)
        return tuple(line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}..." for line in lines)
