"""Writes the log's lines from a thread of its own, so that a reader who has gone or has stopped holds up no job."""

import os
import select
import sys
import threading
import time
from collections import deque
from collections.abc import Callable

_FULL_FOR_OUTPUT = 1_000_000  # characters; a command's output waits here, which leaves room for our own lines
_FULL = 4_000_000
_STALLED_AFTER = 2.0  # seconds for which the reader has taken nothing
_AT_ONCE = select.PIPE_BUF  # a pipe keeps a write of this size in one piece


class LogWriter:
    def __init__(self, describe_loss: Callable[[int], str]) -> None:
        """`describe_loss` makes the line that says how many lines were dropped."""
        self._describe_loss = describe_loss
        self.redirect: Callable[[str], None] | None = None  # takes each line in the place of stderr
        self.dropped = 0
        self._mentioned = 0
        self._lines: deque[str] = deque()
        self._unwritten = 0  # characters, including those that are being written
        self._moved_at = 0.0
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def add(self, line: str, *, is_command_output: bool = False) -> None:
        """A command's output waits for a reader that is merely slow, as in any pipe. No other line ever waits."""
        limit = _FULL_FOR_OUTPUT if is_command_output else _FULL
        with self._changed:
            while is_command_output and self._unwritten > limit and (patience := self._patience()) > 0:
                self._changed.wait(patience)
            if self._unwritten > limit:
                self.dropped += 1
                return
            if not self._unwritten:
                self._moved_at = time.monotonic()
            self._lines.append(line)
            self._unwritten += len(line) + 1
            self._changed.notify_all()
            if self._thread is None:
                self._thread = threading.Thread(target=self._write_for_ever, name="log", daemon=True)
                self._thread.start()

    def flush(self, within: float) -> None:
        """Wait until every line is written, the reader has stalled, or `within` seconds have passed."""
        deadline = time.monotonic() + within
        with self._changed:
            while self._unwritten and (patience := min(self._patience(), deadline - time.monotonic())) > 0:
                self._changed.wait(patience)

    def _patience(self) -> float:
        return self._moved_at + _STALLED_AFTER - time.monotonic()

    def _write_for_ever(self) -> None:
        while True:
            lines, size = self._take()
            is_written = self._write(lines)
            loss = self.dropped
            if is_written and loss > self._mentioned and not self._lines:
                self._write([self._describe_loss(loss - self._mentioned)])
                self._mentioned = loss
            with self._changed:
                self.dropped += 0 if is_written else len(lines)
                self._unwritten -= size
                self._moved_at = time.monotonic()
                self._changed.notify_all()

    def _take(self) -> tuple[list[str], int]:
        lines: list[str] = []
        size = 0
        with self._changed:
            self._changed.wait_for(lambda: self._lines)
            while self._lines and (not lines or size + len(self._lines[0]) < _AT_ONCE):
                lines.append(self._lines.popleft())
                size += len(lines[-1]) + 1
        return lines, size

    def _write(self, lines: list[str]) -> bool:
        try:
            if redirect := self.redirect:
                for line in lines:
                    redirect(line)
            else:
                self._write_to_stderr("".join(f"{line}\n" for line in lines))
        except Exception:  # there is nowhere to report it, and this thread must go on
            return False
        return True

    def _write_to_stderr(self, text: str) -> None:
        """Not through `sys.stderr`'s buffer, whose lock we would hold for as long as the reader has stopped."""
        descriptor, data = sys.stderr.fileno(), text.encode(sys.stderr.encoding, "backslashreplace")
        while data:
            try:
                data = data[os.write(descriptor, data[:_AT_ONCE]) :]
                self._moved_at = time.monotonic()
            except BlockingIOError:  # another process has made the shared pipe non-blocking
                select.select([], [descriptor], [])
