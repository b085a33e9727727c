"""The receivers in RECRAWL_NOTIFY_URL. Apprise is imported only when that is set, because it is large."""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from urllib.parse import unquote

from config.errors import SettingsError
from config.in_force import MASK
from config.settings import NotifySettings, variable
from scheduler.notify.messages import Message

if TYPE_CHECKING:
    from apprise import Apprise


_TIME_OUT = 30  # seconds. After Apprise's own 4, a slow receiver would get each message twice.
_TITLE_MARGIN = 30  # characters that a service may add around the title


@dataclass(frozen=True)
class Receiver:
    name: str  # such as "receiver 2 (Slack)"
    url: str = field(repr=False)
    _apprise: "Apprise" = field(repr=False, compare=False)

    def send(self, message: Message, longest: int | None = None) -> str | None:
        """Send a message, and return why the receiver did not take it, or None if it did."""
        service = self._apprise[0]
        room = service.body_maxlen - len(message.title) - _TITLE_MARGIN
        room = room if service.notify_format == "text" else room // 2  # Escaping makes it longer.
        body = message.cut_to(min(room, longest or room))
        # Told that this is text, Apprise escapes it for a receiver that takes HTML or Markdown.
        result = self._apprise.notify(body, message.title, message.tone, body_format="text", timeout=2 * _TIME_OUT)
        reasons = (self._without_the_url(entry.message).rstrip(".") for entry in result.logs())
        return None if result else next(reasons, "it did not take the message")

    def _without_the_url(self, text: str) -> str:
        """Mask each word of the URL. Any may be the secret, even what stands in a host's place."""
        words = re.findall(r"[^\s:/?&=@,]{3,}", f"{self.url} {unquote(self.url)}".partition("://")[2])
        return re.sub(
            "|".join(map(re.escape, sorted([self.url, *words], key=len, reverse=True))), MASK, text, flags=re.I
        )


def read_receivers(settings: NotifySettings) -> list[Receiver]:
    """Empty if the variable is unset. Raises SettingsError if a URL cannot be used. It sends nothing."""
    if not (text := settings.notify_urls()):
        return []
    source = variable("notify_url_file" if settings.notify_url_file else "notify_url")
    for library in map(logging.getLogger, ("apprise", "urllib3", "requests", "requests_oauthlib")):
        library.propagate = False
        library.handlers = [logging.NullHandler()]  # Their lines quote URLs.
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
            service.socket_read_timeout = _TIME_OUT
        if "cto=" not in url:  # Mail knows only this one.
            service.socket_connect_timeout = _TIME_OUT
        receivers.append(Receiver(f"receiver {number} ({service.service_name})", url, apprise))
    return receivers


def _refusal(url: str, which: str) -> str:
    if url.lower().startswith(("http://", "https://")):
        remedy = "For a webhook of your own, write json:// in the place of http://, or jsons:// for https://."
    else:
        remedy = "Compare it with the examples in docs/notifications.md, and percent-encode a password in it."
    return f"Apprise cannot use {which}. {remedy}"
