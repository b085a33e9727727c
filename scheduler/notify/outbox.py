"""Messages on their way. Each has a thread of its own, and one for each receiver, so nothing holds up anything else."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import structlog

from config.errors import SettingsError
from config.settings import NotifySettings
from scheduler.notify.messages import Message
from scheduler.notify.receivers import Receiver, read_receivers

log = structlog.get_logger()

WAITS = (0, 5, 60, 900, 4 * 3600)  # seconds before each try
_WHOLE_TRIES, _SHORT = 2, 500  # Later tries send only that many characters, in case the length is to blame.
_MOST_MESSAGES = 300


class Outbox:
    def __init__(self, settings: NotifySettings) -> None:
        """Raises SettingsError if a URL cannot be used."""
        self._settings, self._receivers = settings, read_receivers(settings)
        self._room = threading.Semaphore(_MOST_MESSAGES)
        self._latest: dict[str, Message] = {}  # by subject
        self._sending: set[threading.Thread] = set()

    def add(self, subject: str, message: Message, on_delivery: Callable[[], None] = lambda: None) -> None:
        """Send a message in place of any earlier one on the subject. Each delivery calls `on_delivery`."""
        self._latest[subject] = message
        if self._room.acquire(blocking=False):
            threading.Thread(target=self._deliver, args=(subject, message, on_delivery), daemon=True).start()
        else:
            error = "too many messages are waiting"
            log.warning("notification not sent", title=message.title, error=error, action="giving up")

    def wait(self, seconds: float) -> None:
        """Wait for the sends that are under way."""
        deadline = time.monotonic() + seconds
        while self._sending and time.monotonic() < deadline:
            time.sleep(0.02)

    def _deliver(self, subject: str, message: Message, on_delivery: Callable[[], None]) -> None:
        """Try until each receiver that the settings name at that time has taken the message once."""
        delivered: set[str] = set()  # the receivers' URLs
        for tries, wait in enumerate(WAITS, start=1):
            threading.Event().wait(wait)
            if tries > 1 and self._latest[subject] is not message:
                break
            self._sending.add(threading.current_thread())
            with suppress(SettingsError):  # After a wrong edit of the file, we keep the old receivers.
                self._receivers = read_receivers(self._settings) or self._receivers
            receivers = [receiver for receiver in self._receivers if receiver.url not in delivered]
            with ThreadPoolExecutor(len(self._receivers), "notify") as threads:
                results = list(threads.map(partial(_send, message, tries, on_delivery), receivers))
            self._sending.remove(threading.current_thread())
            delivered.update(receiver.url for receiver, is_sent in zip(receivers, results, strict=True) if is_sent)
            if all(results):
                break
        self._room.release()


def _send(message: Message, tries: int, on_delivery: Callable[[], None], receiver: Receiver) -> bool:
    """Make one try, and return whether the receiver has taken the message."""
    if failure := receiver.send(message, None if tries <= _WHOLE_TRIES else _SHORT):
        action = "retrying" if tries < len(WAITS) else "giving up"
        log.warning("notification not sent", to=receiver.name, error=failure, action=action)
        return False
    on_delivery()
    log.info("notification sent", to=receiver.name, title=message.title)
    return True
