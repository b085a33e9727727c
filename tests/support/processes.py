"""recrawl as real processes. They fork from one that has done the imports, which saves a second each."""

import importlib
import json
import multiprocessing
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import threading
import urllib.error
import urllib.request
from pathlib import Path
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from jobs.sweep.throttle import Throttle
from scheduler.__main__ import main
from tests.support.servers import wait_for

EXECUTABLE = str(Path(sys.executable).with_name("recrawl"))
ROOT = Path(__file__).parents[2]


_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["tests.support.warm_up", __name__])
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def environment(variables):
    """Upper-case names are passed as they are; `reset_schedule` becomes RECRAWL_RESET_SCHEDULE."""
    ours = {name if name.isupper() else f"RECRAWL_{name.upper()}": value for name, value in variables.items()}
    base = {"PATH": os.environ["PATH"], "TZ": "UTC", "LANG": "C.UTF-8", "RECRAWL_METRICS_ADDRESS": "127.0.0.1:0"}
    return {name: str(value) for name, value in (base | ours).items() if value is not None}


def http_get(url):
    try:
        with _direct.open(url, timeout=10) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


class LogPipe:
    """A pipe for a process's stderr, such as a log shipper's. What is read from it goes to `file`."""

    def __init__(self, file):
        self._reader, self.writer = _forks.Pipe(duplex=False)
        self._file, self._stopping, self._thread = file, threading.Event(), None

    def read(self):
        self._stopping.clear()
        self._thread = threading.Thread(target=self._copy, daemon=True)
        self._thread.start()

    def stop_reading(self):
        """Fills the pipe too, so that the very next write blocks."""
        self._stop()
        with open(f"/proc/self/fd/{self._reader.fileno()}", "wb", buffering=0) as filler:
            os.set_blocking(filler.fileno(), False)
            while filler.write(bytes(4096)) or filler.write(bytes(1)):
                pass

    def close(self):
        self._stop()
        self._reader.close()

    def _stop(self):
        self._stopping.set()
        if self._thread:
            self._thread.join()

    def _copy(self):
        while not self._stopping.is_set():
            if select.select([self._reader], [], [], 0.05)[0]:
                if not (data := os.read(self._reader.fileno(), 1 << 16)):
                    return
                with open(self._file, "ab") as file:
                    file.write(data.replace(b"\0", b""))


def holders_of(constant):
    """Our modules that define or import this constant."""
    ours = [module for name, module in list(sys.modules.items()) if name.startswith(("jobs.", "scheduler."))]
    holders = [module for module in ours if hasattr(module, constant)]
    assert holders, constant
    return holders


def _hold_after_the_first_batch(gate):
    """The run waits where a throttle would, for as long as the file `gate` exists."""
    wait, passed = Throttle.wait, threading.Event()

    def wait_at_the_gate(throttle):
        wait(throttle)
        if throttle._ctx.checkpoint.counts.rows_affected and not passed.is_set():
            passed.set()
            gate.touch()
            while gate.exists():
                throttle._ctx.sleep(0.1)

    Throttle.wait = wait_at_the_gate


class OtherCode(NamedTuple):
    """As a launcher, it has the forked process import recrawl from `folder`, and run `first` before it starts."""

    folder: Path
    first: str = "pass"

    def main(self):
        for name in [name for name in sys.modules if name.split(".")[0] in ("config", "jobs", "scheduler")]:
            del sys.modules[name]
        sys.path.insert(0, str(self.folder))
        exec(self.first)
        entry_point = importlib.import_module("scheduler.__main__")
        assert Path(entry_point.__file__).is_relative_to(self.folder)
        entry_point.main()


def _child(arguments, env, folder, pipe, waits, is_held, other_code):
    if is_held:
        _hold_after_the_first_batch(folder / "gate")
    for constant, seconds in waits.items():
        for module in holders_of(constant):
            setattr(module, constant, seconds)
    os.environ.clear()
    os.environ.update(env)
    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_APPEND), number)
    if pipe:
        os.dup2(pipe.fileno(), 2)
    sys.argv = ["recrawl", *arguments]
    (other_code.main if other_code else main)()


class Process:
    def __init__(self, *arguments, launcher=None, stderr="file", waits=None, is_held=False, **variables):
        """With a `launcher`, such as [EXECUTABLE], the process is started from scratch. Otherwise `waits` gives other
        values to some of its constants, such as {"LOCK_PATIENCE": 1}.

        `stderr` may be "pipe", which is read until you call `log_pipe.stop_reading()` or `log_pipe.close()`.
        With "unread pipe" or "closed pipe" it is like that from the start.
        """
        self._folder = tempfile.TemporaryDirectory(prefix="recrawl-process-")
        self.folder, env, arguments = Path(self._folder.name), environment(variables), list(map(str, arguments))
        self.log_pipe = pipe = None
        if stderr != "file":
            self.log_pipe = log = LogPipe(self.folder / "err")
            {"pipe": log.read, "unread pipe": log.stop_reading, "closed pipe": log.close}[stderr]()
            pipe = log.writer
        with open(self.folder / "out", "w") as out, open(self.folder / "err", "w") as err:
            if launcher and not isinstance(launcher, OtherCode):
                self._process = subprocess.Popen(
                    [*launcher, *arguments], env=env, stdout=out, stderr=pipe or err, cwd=self.folder
                )
            else:
                self._process = _forks.Process(
                    target=_child, args=(arguments, env, self.folder, pipe, waits or {}, is_held, launcher)
                )
                self._process.start()
        if pipe:
            pipe.close()
        self.pid = self._process.pid

    @property
    def code(self):
        return self._process.poll() if isinstance(self._process, subprocess.Popen) else self._process.exitcode

    @property
    def out(self):
        return (self.folder / "out").read_text()

    @property
    def err(self):
        return (self.folder / "err").read_text()

    @property
    def json(self):
        return json.loads(self.out)

    def wait(self, timeout=90):
        wait_for(lambda: self.code is not None, timeout, "recrawl to exit")
        return self

    def signal(self, number):
        if self.code is None:
            os.kill(self.pid, number)

    def freeze(self):
        """Returns once every thread stands still. Sending the signal alone does not wait for that."""
        self.signal(signal.SIGSTOP)
        threads = ["ps", "-L", "-o", "state=", "-p", str(self.pid)]
        wait_for(lambda: set(subprocess.check_output(threads, text=True).split()) == {"T"}, what="recrawl to freeze")

    def let_go(self):
        """For a process that was started with `is_held`."""
        (self.folder / "gate").unlink()

    def stop(self):
        self.signal(signal.SIGTERM)
        return self.wait().code

    def kill(self):
        self.signal(signal.SIGKILL)
        self.wait()
        if self.log_pipe:
            self.log_pipe.close()

    def close(self):
        self.kill()
        self._folder.cleanup()

    def wait_log(self, pattern, timeout=40):
        def found():
            exited, match = self.code is not None, re.search(pattern, self.err)
            assert match or not exited, self.err
            return match

        return wait_for(found, timeout, f"`{pattern}` in the log")

    @property
    def address(self):
        return self.wait_log(r'metrics(?:=|": ")([\d.]+:\d+)')[1]

    def get(self, path):
        return http_get(f"http://{self.address}{path}")

    def metric(self, name, **labels):
        samples = (s for family in text_string_to_metric_families(self.get("/metrics")[1]) for s in family.samples)
        return next((s.value for s in samples if s.name == name and labels.items() <= s.labels.items()), None)

    def runs(self, status="success", job="reset"):
        return self.metric("recrawl_job_runs_total", job_name=job, status=status)
