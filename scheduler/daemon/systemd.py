"""sd_notify(3), which is one datagram."""

import os
import socket
from contextlib import suppress


def notify(message: str) -> None:
    if path := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.sendto(message.encode(), socket.MSG_DONTWAIT, "\0" + path[1:] if path.startswith("@") else path)


def tick_seconds() -> float:
    """A second, or less if the watchdog is that strict."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    return min(1, max(0.05, int(microseconds) / 3e6)) if microseconds.isdecimal() else 1
