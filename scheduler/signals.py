"""Signals, and the duties of process 1 in a container."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def hold() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)


def release() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)


def listen(callback: Callable[[int], None], *, reloads: bool = False) -> None:
    """`callback` runs in a thread: a handler may interrupt code that holds the very lock that it needs.

    Under nohup, SIGHUP stays ignored, unless it only `reloads`.
    """
    # Python's own handlers wait for the main thread, which may be blocked at a prompt. This pipe does not.
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)

    def deliver() -> None:
        while True:
            callback(os.read(reader, 1)[0])

    for number in _SIGNALS:
        if reloads or number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    release()
    threading.Thread(target=deliver, name="signals", daemon=True).start()


def become_init() -> None:
    """Returns in a child. The parent passes signals on to it, and reaps the orphans that commands leave."""
    if (child := os.fork()) == 0:
        return

    def forward(number: int, _: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(child, number)

    for number in _SIGNALS:
        signal.signal(number, forward)
    release()
    while True:
        pid, status = os.wait()
        if pid == child:
            code = os.waitstatus_to_exitcode(status)
            os._exit(code if code >= 0 else 128 - code)
