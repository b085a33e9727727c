"""recrawl as real processes. They fork from one that has done the imports, which saves a second each."""

import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.servers import wait_for

EXECUTABLE = str(Path(sys.executable).with_name("recrawl"))
ROOT = Path(__file__).parents[2]

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["scheduler.cli.app", "jobs.sql.postgres", "alembic.command", __name__])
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


def _child(arguments, env, folder):
    from scheduler.__main__ import main

    os.environ.clear()
    os.environ.update(env)
    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_APPEND), number)
    sys.argv = ["recrawl", *arguments]
    main()


class Process:
    def __init__(self, *arguments, launcher=None, **variables):
        """With a `launcher`, such as [EXECUTABLE], the process is started from scratch."""
        self._folder = tempfile.TemporaryDirectory(prefix="recrawl-process-")
        self.folder, env, arguments = Path(self._folder.name), environment(variables), list(map(str, arguments))
        with open(self.folder / "out", "w") as out, open(self.folder / "err", "w") as err:
            if launcher:
                self._process = subprocess.Popen(
                    [*launcher, *arguments], env=env, stdout=out, stderr=err, cwd=self.folder
                )
            else:
                self._process = _forks.Process(target=_child, args=(arguments, env, self.folder))
                self._process.start()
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

    def stop(self):
        self.signal(signal.SIGTERM)
        return self.wait().code

    def close(self):
        self.signal(signal.SIGKILL)
        self.wait()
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
