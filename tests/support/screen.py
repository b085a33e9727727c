"""A command on a pseudo-terminal, as a person would run it."""

import os
import pty
import re
import select
import subprocess
import termios
import time
from contextlib import closing

from tests.support.processes import EXECUTABLE, environment

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def visible_lines(raw):
    """What stays on the screen: no colours, and nothing that was drawn over."""
    lines = raw.replace("\r\n\x1b[?25h\r\x1b[1A", "\r").split("\r\n")
    return [_ESCAPE.sub("", line.rpartition("\x1b[2K")[2]) for line in lines]


class Screen:
    def __init__(self, *arguments, columns=80, stdout=None, **variables):
        self._ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, columns))
        self.process = subprocess.Popen(
            [EXECUTABLE, *map(str, arguments)],
            env=environment({"TERM": "xterm"} | variables),
            stdin=theirs,
            stdout=stdout or theirs,
            stderr=theirs,
        )
        os.close(theirs)
        self._received = b""

    @property
    def raw(self):
        return self._received.decode(errors="replace")

    @property
    def lines(self):
        return visible_lines(self.raw)

    @property
    def words(self):
        """The text, however it was wrapped."""
        return " ".join(" ".join(self.lines).split())

    def read_until(self, text=None, *, after=0):
        """With no `text`, until the command has ended."""
        deadline = time.monotonic() + 90
        while text is None or text not in self.raw[after:]:
            assert select.select([self._ours], [], [], max(0, deadline - time.monotonic()))[0], self.raw
            try:
                self._received += os.read(self._ours, 1 << 16)
            except OSError:  # Linux's way to say that the other side has closed
                assert text is None, self.raw
                self.process.wait()
                break
        return self

    def type(self, text):
        os.write(self._ours, text.encode())
        return self

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)


def on_a_screen(crawl, *arguments, code=0, **options):
    with closing(Screen(*arguments, **crawl.settings | options)) as screen:
        assert screen.read_until().process.returncode == code and "Traceback" not in screen.raw, screen.raw
    return screen
