"""The entry point. Signals are held back from here on, because the imports take a moment."""

import os
import sys

from scheduler import signals


def main() -> None:
    signals.hold()
    if os.getpid() == 1:
        signals.become_init()
    sys.setswitchinterval(0.001)  # a batch that holds locks should not wait 5 ms for the interpreter at each reply
    from scheduler.cli.app import run

    sys.exit(run(sys.argv[1:]))


if __name__ == "__main__":
    main()
