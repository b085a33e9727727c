"""Runs a page's `console` blocks in one shell, on a terminal of 80 columns.

`python -m tests.support.transcript` writes the real output into docs/walkthrough.md.
"""

import os
import pty
import re
import select
import signal
import socket
import subprocess
import tempfile
import termios
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from tests.support.processes import EXECUTABLE, ROOT, environment, http_get
from tests.support.screen import visible_lines
from tests.support.servers import free_port, wait_for

WALKTHROUGH = ROOT / "docs" / "walkthrough.md"
_BLOCK = re.compile(r"(?<=^```console\n).*?(?=^```)", re.MULTILINE | re.DOTALL)
_METRICS_PORT, _WEBHOOK_PORT = "9753", "8025"


@dataclass(frozen=True)
class Progress:
    command: str
    output: str
    exit_status: int = 0
    raw: str = ""  # the output with its colours


def shown_steps(page):
    parts = [part for block in _BLOCK.findall(page) for part in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]]
    return [Progress(*part.split("\n", 1)) for part in parts]


class Shell:
    """The page's ports and folder are swapped for free ones on the way in, and swapped back on the way out."""

    def __init__(self, folder):
        (folder / "examples").symlink_to(ROOT / "examples")
        self._ports = {_METRICS_PORT: str(free_port()), _WEBHOOK_PORT: str(free_port())}
        self._folder = folder
        self._ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 80))
        variables = {
            "PATH": f"{Path(EXECUTABLE).parent}:{os.environ['PATH']}",
            "TERM": "xterm",
            # It is about noon in this zone, so none of the page's nightly jobs falls due meanwhile.
            "timezone": f"Etc/GMT{datetime.now(UTC).hour - 12:+d}",
            "metrics_address": f"127.0.0.1:{self._ports[_METRICS_PORT]}",
        }
        self._bash = subprocess.Popen(
            ["bash", "-o", "pipefail"],
            cwd=folder,
            env=environment(variables),
            stdin=subprocess.PIPE,
            stdout=theirs,
            stderr=theirs,
            start_new_session=True,
        )
        os.close(theirs)

    def run(self, command):
        typed = re.sub("|".join(self._ports), lambda port: self._ports[port[0]], command)
        self._bash.stdin.write(f'{typed}\necho "[exit $?]"\n'.encode())
        self._bash.stdin.flush()
        received = b""
        while not (end := re.search(rb"\[exit (\d+)\]\r\n", received)):
            assert select.select([self._ours], [], [], 120)[0], (command, received)
            received += os.read(self._ours, 1 << 16)
        # A reader takes a moment before typing on, and this stands in for that.
        if command.startswith("recrawl serve"):
            wait_for(self._daemon_has_metrics, 120, command)
            self.run("until recrawl status --check &> /dev/null; do sleep 0.1; done")
        elif command.endswith("&"):
            wait_for(self._webhook_listens, 120, command)
        raw = received[: end.start()].decode()
        output = "\n".join(line.rstrip() for line in visible_lines(raw))
        for shown, real in self._ports.items():
            output = output.replace(f":{real}", f":{shown}")
        return Progress(command, output.replace(str(self._folder), "/home/me"), int(end[1]), raw)

    def _daemon_has_metrics(self):
        with suppress(OSError):
            metrics = http_get(f"http://127.0.0.1:{self._ports[_METRICS_PORT]}/metrics")[1]
            return "\nrecrawl_urls{" in metrics and "\nrecrawl_job_failing{" in metrics

    def _webhook_listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(self._ports[_WEBHOOK_PORT]))) == 0

    def close(self):
        os.killpg(self._bash.pid, signal.SIGKILL)
        self._bash.communicate()
        os.close(self._ours)


def real_steps(page) -> Iterator[Progress]:
    with tempfile.TemporaryDirectory() as folder, closing(Shell(Path(folder))) as shell:
        for step in shown_steps(page):
            yield shell.run(step.command)


def with_real_output(page):
    steps = iter(list(real_steps(page)))

    def filled(block):
        ran = [next(steps) for _ in re.findall(r"^\$ ", block[0], re.MULTILINE)]
        return "".join(f"$ {step.command}\n{step.output}" for step in ran)

    return _BLOCK.sub(filled, page)


if __name__ == "__main__":
    WALKTHROUGH.write_text(with_real_output(WALKTHROUGH.read_text()))
