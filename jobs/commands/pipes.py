"""A command's input and output."""

import codecs
import os
import selectors
import subprocess
import time
from collections import deque
from collections.abc import Callable

import structlog

from config.jobfiles.crontab import Command
from jobs.run.output import Output

log = structlog.get_logger()

LONGEST_LINE = 8192  # characters; a longer line is logged in pieces
_LONGEST_SECRET = 2000


class Pipes:
    """Feeds the input and logs the output without blocking on either, in bounded memory."""

    def __init__(
        self,
        selector: selectors.BaseSelector,
        process: subprocess.Popen[bytes],
        command: Command,
        mask: Callable[[str], str],
    ) -> None:
        self._mask, self.output = mask, Output()
        self._unlogged: deque[tuple[str, str]] = deque()  # streams and lines, from one read at most
        assert process.stdin and process.stdout and process.stderr
        self._selector, self._job, self._stdin = selector, command.name, process.stdin
        self._input = command.stdin.encode(errors="surrogateescape")
        self._unfinished = {"stdout": "", "stderr": ""}
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in self._unfinished}
        os.set_blocking(process.stdin.fileno(), False)
        selector.register(process.stdin, selectors.EVENT_WRITE)
        selector.register(process.stdout, selectors.EVENT_READ, "stdout")
        selector.register(process.stderr, selectors.EVENT_READ, "stderr")

    @property
    def are_open(self) -> bool:
        return bool(self._unfinished or self._unlogged)

    def pump(self, timeout: float) -> None:
        """It returns after about `timeout` even if the log is slow, so that a stop or a time-out is not missed."""
        deadline = time.monotonic() + timeout
        if not self._unlogged:
            self._read(timeout)
        self._log_until(deadline)

    def _read(self, timeout: float) -> None:
        for key, _ in self._selector.select(timeout):
            if key.data is None:
                self._feed()
            elif data := os.read(key.fd, 65536):
                self._split(key.data, self._decoders[key.data].decode(data))
            else:
                self._selector.unregister(key.fileobj)
                self._finish(key.data)

    def close(self) -> None:
        for stream in list(self._unfinished):
            self._finish(stream)
        self._log_until(float("inf"))

    def _log_until(self, deadline: float) -> None:
        while self._unlogged:
            stream, line = self._unlogged.popleft()
            log.info("output", job=self._job, stream=stream, line=line)
            if time.monotonic() > deadline:
                return

    def _feed(self) -> None:
        try:
            self._input = self._input[self._stdin.write(self._input) or 0 :]
        except BrokenPipeError:
            self._input = b""
        if not self._input:
            self._selector.unregister(self._stdin)
            self._stdin.close()

    def _split(self, stream: str, text: str) -> None:
        *lines, rest = self._mask(self._unfinished[stream] + text).split("\n")
        while len(rest) > LONGEST_LINE + _LONGEST_SECRET:  # The rest of a secret may be still to come.
            lines.append(rest[:LONGEST_LINE])
            rest = rest[LONGEST_LINE:]
        self._unfinished[stream] = rest
        for line in lines:
            for start in range(0, len(line), LONGEST_LINE):
                self.output.add(piece := line[start : start + LONGEST_LINE].rstrip("\r"))
                self._unlogged.append((stream, piece))

    def _finish(self, stream: str) -> None:
        self._split(stream, self._decoders[stream].decode(b"", final=True) + "\n")
        del self._unfinished[stream]
