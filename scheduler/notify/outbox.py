"""Messages on their way. No message holds up another, and no receiver does."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import structlog

from config.errors import SettingsError
from config.settings import NotifySettings
from jobs.state.checkpoint import retry_delay
from scheduler.notify.messages import Message
from scheduler.notify.receivers import Receiver, read_receivers

log = structlog.get_logger()

_MOST_MESSAGES = 100
_KEPT_FOR = 24 * 3600  # seconds; by then a reminder has taken its place
_MOST_COPIES = 2  # of a message that may have arrived although its send failed
SECOND_COPY_AFTER = 30  # seconds


@dataclass
class _Delivery:
    """Of one message to one receiver."""

    failures: int = 0
    unsure_sends: int = 0
    due_at: float = 0
    is_over: bool = False


@dataclass
class _Waiting:
    message: Message
    on_delivery: Callable[[], None]
    added_at: float = field(default_factory=time.monotonic)
    deliveries: dict[Receiver, _Delivery] = field(default_factory=dict)


class Outbox:
    def __init__(self, settings: NotifySettings, wake: Callable[[], None]) -> None:
        """Raises SettingsError if a URL cannot be used. `wake` asks for a call of `deliver`."""
        self._settings, self._wake = settings, wake
        self._receivers = read_receivers(settings)
        self._added: deque[_Waiting] = deque(maxlen=_MOST_MESSAGES)
        self._waiting: list[_Waiting] = []  # only `deliver` touches it
        self._senders: dict[Receiver, threading.Thread] = {}

    def add(self, message: Message, on_delivery: Callable[[], None]) -> None:
        """`on_delivery` is called whenever a receiver has taken it, or must not get it again."""
        self._added.append(_Waiting(message, on_delivery))
        self._wake()

    def deliver(self) -> float | None:
        """A task. Each receiver that has something due gets a thread, which goes through its messages in order."""
        while self._added:
            self._waiting.append(self._added.popleft())
        now = time.monotonic()
        self._waiting = [each for each in self._waiting[-_MOST_MESSAGES:] if self._is_open(each, now)]
        if not self._waiting:
            return None
        if any(self._due(receiver, now) for receiver in self._receivers):
            self._reload_receivers()
        for receiver in self._receivers:
            sender = self._senders.get(receiver)
            if not (sender and sender.is_alive()) and (due := self._due(receiver, now)):
                self._senders[receiver] = threading.Thread(target=_send, args=(receiver, due), daemon=True)
                self._senders[receiver].start()
        return 1

    def wait(self, seconds: float) -> None:
        """For the sends that are under way."""
        deadline = time.monotonic() + seconds
        for sender in filter(threading.Thread.is_alive, list(self._senders.values())):
            sender.join(max(0, deadline - time.monotonic()))

    def _is_open(self, waiting: _Waiting, now: float) -> bool:
        is_over = all(waiting.deliveries.get(receiver, _Delivery()).is_over for receiver in self._receivers)
        return not is_over and now - waiting.added_at < _KEPT_FOR

    def _due(self, receiver: Receiver, now: float) -> list[_Waiting]:
        """A new message also brings forward those that were refused, so that they keep their order if they can."""
        deliveries = [(each, each.deliveries.setdefault(receiver, _Delivery())) for each in self._waiting]
        left = [(each, delivery) for each, delivery in deliveries if not delivery.is_over]
        if not any(delivery.due_at <= now for _, delivery in left):
            return []
        return [each for each, delivery in left if delivery.due_at <= now or not delivery.unsure_sends]

    def _reload_receivers(self) -> None:
        try:
            self._receivers = read_receivers(self._settings)  # the file may have a new URL
        except SettingsError as error:
            log.error("receivers not reloaded", error=str(error), action="keeping the old ones")


def _send(receiver: Receiver, messages: list[_Waiting]) -> None:
    failure = None
    for each in messages:
        delivery = each.deliveries[receiver]
        if not (failure and failure.kind == "unreachable"):
            failure = receiver.send(each.message)
            delivery.unsure_sends += failure is not None and failure.kind == "unsure"
            delivery.is_over = failure is None or delivery.unsure_sends == _MOST_COPIES
            if failure is None:
                log.info("notification sent", to=receiver.name, title=each.message.title)
            else:
                action = "giving up, because it may have arrived twice" if delivery.is_over else "retrying"
                log.warning("notification not sent", to=receiver.name, error=failure.reason, action=action)
        if delivery.is_over:
            each.on_delivery()
        delivery.failures += 1
        wait = max(retry_delay(delivery.failures + 1), SECOND_COPY_AFTER * delivery.unsure_sends)
        delivery.due_at = time.monotonic() + wait
