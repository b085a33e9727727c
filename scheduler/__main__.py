"""The entry point. Signals are held back from here on, because the imports take a moment."""

import gc
import os
import sys
from contextlib import suppress

from scheduler import signals


def main() -> None:
    signals.hold()
    if os.getpid() == 1:
        signals.become_init()
    sys.setswitchinterval(0.001)  # a batch that holds locks should not wait 5 ms for the interpreter at each reply
    from scheduler.cli.app import run
    from scheduler.observe import logs

    # A page's short-lived tuples should not start a collection. But only a collection frees a statement and its keys.
    gc.set_threshold(6000)
    status = run(sys.argv[1:])
    logs.flush()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)  # a normal exit would wait for any thread that is still waiting for a silent database


if __name__ == "__main__":
    main()
