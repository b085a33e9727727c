"""The released versions, installed from the project's history, for tests and benchmarks that run them beside today's.

`Process("status", launcher=released.LATEST.launcher())` starts one.
"""

import fcntl
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.support.processes import ROOT, OtherCode

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "recrawl")


class NoHistory(Exception):
    """This copy of the project does not hold the released commit."""


class Release(NamedTuple):
    version: str
    commit: str
    revision: str  # of the tables that it stores
    own_libraries: tuple = ()  # that today's code does not need. For the others, it uses today's.

    def command(self):
        """What stands for the release's `recrawl`."""
        return [*_python(_installed(self)), "-m", "scheduler"]

    def launcher(self, first="pass"):
        """The same in a forked process, which is quicker. It runs the code `first` before it starts."""
        return OtherCode(_installed(self), first)

    def evaluate(self, code):
        """What `code` prints when it imports the release's modules."""
        return _output(*_python(_installed(self)), "-c", code)


FIRST, SECOND, THIRD, LATEST = RELEASES = (
    Release("0.1.0", "409cbd5", "0001", ("tqdm",)),
    Release("0.2.0", "2949c7a", "0004"),
    Release("0.3.0", "9baa8b2", "0005"),
    Release("0.4.0", "a93b833", "0006"),
)


@functools.cache
def _installed(release):
    """The folder that holds the release. The first process to ask installs it, and the others wait."""
    _require_history(release.commit)
    target = CACHE / f"release-{release.commit}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(target.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            _install(release, target)
    # Today's packages have the same names, so a wrong import path would compare today's code with itself.
    places = "import config, jobs, scheduler; print(*config.__path__, *jobs.__path__, *scheduler.__path__, sep='\\n')"
    assert {Path(line).parent for line in _output(*_python(target), "-c", places).splitlines()} == {target}
    return target


def _require_history(commit):
    try:
        subprocess.run(["git", "-C", ROOT, "cat-file", "-e", f"{commit}^{{commit}}"], check=True, capture_output=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        raise NoHistory(
            f"the released commit {commit} is not in this copy's git history. To get it: clone the project in full"
        ) from None


def _install(release, target):
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        archive, source, staged = (Path(folder, name) for name in ("source.tar", "source", "staged"))
        source.mkdir()
        _output("git", "-C", ROOT, "archive", "--output", archive, release.commit)
        _output("tar", "-xf", archive, "-C", source)
        install = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable, "--no-deps"]
        pinned = ["--constraints", source / "constraints.txt"]
        _output(*install, "--target", staged, *pinned, source, *release.own_libraries)
        staged.rename(target)  # so that an installation that was cut short is never taken for a whole one


def _python(folder):
    return ["env", f"PYTHONPATH={folder}", sys.executable, "-P"]


def _output(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
