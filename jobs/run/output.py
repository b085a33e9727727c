"""The end of what a job says, as history keeps it and as notifications send it."""

from collections import deque

from config.secrets import mask_logins

MOST_LINES, _LONGEST_LINE = 20, 300


class Output:
    def __init__(self) -> None:
        self._lines = deque[str](maxlen=MOST_LINES)

    def add(self, line: str) -> None:
        self._lines.append(line)

    @property
    def last_lines(self) -> tuple[str, ...]:
        """The lines as they leave the machine, with whatever looks like a login inside a URL masked."""
        lines = map(mask_logins, self._lines)
        return tuple(line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}..." for line in lines)
