"""The receivers in RECRAWL_NOTIFY_URL. Apprise is imported only when that is set, because it is large."""

import logging
import re
import sys
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from config.errors import SettingsError
from config.settings import NotifySettings, variable
from scheduler.notify.messages import Message
from scheduler.notify.sending import NotSent, attempt, because_of, because_of_status

if TYPE_CHECKING:
    from apprise import Apprise


_READ_TIME_OUT = 30  # seconds. After Apprise's own 4, a slow receiver would get each message twice.
_TITLE_MARGIN = 30  # characters that a service may add around the title


@dataclass
class _Heard:
    """What Apprise has logged during one send."""

    failures: list[NotSent] = field(default_factory=list)
    has_reached_someone: bool = False


class _Complaints(logging.Handler):
    """Apprise says why a send failed only in its log, which also quotes URLs. This keeps the reason and no more."""

    def emit(self, record: logging.LogRecord) -> None:
        heard, error = _heard.get(_Heard()), sys.exception()  # there is one if it is logging from an `except` block
        if error and (record.levelno >= logging.WARNING or isinstance(error, OSError)):
            heard.failures.append(because_of(error))
        elif record.levelno >= logging.WARNING and (status := re.search(r"error=(\d{3})\b", record.getMessage())):
            heard.failures.append(because_of_status(int(status[1])))
        elif record.levelno == logging.INFO and str(record.msg).startswith("Sent "):
            heard.has_reached_someone = True


_complaints = _Complaints()
_heard: ContextVar[_Heard] = ContextVar("heard")  # Apprise hands the context on to its threads


@dataclass(frozen=True)
class Receiver:
    name: str  # such as "receiver 2 (Slack)"
    url: str = field(repr=False)
    _apprise: "Apprise" = field(repr=False, compare=False)

    def send(self, message: Message) -> NotSent | None:
        """None if the receiver took it. One that seems to find it too long is offered ever shorter forms."""
        service = self._apprise[0]
        room = service.body_maxlen - len(message.title) - _TITLE_MARGIN
        body = message.cut_to(room if service.notify_format == "text" else room // 2)  # Escaping makes it longer.
        while (failure := attempt(partial(self._send, message, body))) and failure.kind == "too long":
            if (shorter := message.cut_to(len(body) // 2)) == body:
                return failure._replace(kind="refused")
            body = shorter
        return failure

    def _send(self, message: Message, body: str) -> NotSent | None:
        _heard.set(heard := _Heard())
        # Told that this is text, Apprise escapes it for a receiver that takes HTML or Markdown.
        if self._apprise.notify(body, message.title, notify_type=message.tone, body_format="text"):
            return None
        failure = heard.failures[0] if heard.failures else NotSent("it did not take the message")
        return failure._replace(kind="unsure") if heard.has_reached_someone else failure


def read_receivers(settings: NotifySettings) -> list[Receiver]:
    """Empty if the variable is unset. Raises SettingsError if a URL cannot be used. It sends nothing."""
    if not (text := settings.notify_urls()):
        return []
    source = variable("notify_url_file" if settings.notify_url_file else "notify_url")
    for library in map(logging.getLogger, ("apprise", "urllib3", "requests", "requests_oauthlib")):
        library.propagate = False
        library.addHandler(_complaints)
    logging.getLogger("apprise").setLevel(logging.DEBUG)  # only there does it tell of a mail server's refusal
    try:
        from apprise import Apprise, AppriseAsset, OverflowMode
        from apprise.utils.parse import parse_urls
    except ImportError:
        raise SettingsError(
            f"{source}: notifications need the `notify` extra. Install recrawl again as '.[notify]'."
        ) from None

    urls: list[str] = list(dict.fromkeys(parse_urls(text))) or [text]  # type: ignore[no-untyped-call]
    receivers = []
    asset = AppriseAsset(app_id="recrawl", app_desc="recrawl", async_mode=False, image_url_mask="", image_url_logo="")
    for number, url in enumerate(urls, 1):
        apprise = Apprise(asset=asset)
        with suppress(Exception):  # whatever a plug-in raises may quote the URL
            apprise.add([url])
        if not len(apprise):
            raise SettingsError(f"{source}: {_refusal(url, f'URL {number} of {len(urls)}' if urls[1:] else 'the URL')}")
        service = apprise[0]
        if "overflow=" not in url:
            service.overflow_mode = OverflowMode.TRUNCATE
        if "rto=" not in url:
            service.socket_read_timeout = _READ_TIME_OUT
        receivers.append(Receiver(f"receiver {number} ({service.service_name})", url, apprise))
    return receivers


def _refusal(url: str, which: str) -> str:
    if url.lower().startswith(("http://", "https://")):
        remedy = "For a webhook of your own, write json:// in the place of http://, or jsons:// for https://."
    else:
        remedy = "Compare it with the examples in docs/notifications.md, and percent-encode a password in it."
    return f"Apprise cannot use {which}. {remedy}"
