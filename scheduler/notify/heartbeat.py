"""Fetches RECRAWL_HEARTBEAT_URL while all is well. The service behind it raises the alarm when that stops."""

import base64
import re
import string
import time
import urllib.request
from collections.abc import Callable
from importlib.metadata import version
from urllib.error import HTTPError
from urllib.parse import SplitResult, quote, unquote, urlsplit

import structlog

from config.errors import SettingsError
from config.settings import NotifySettings

log = structlog.get_logger()

_EVERY = 60  # seconds
_AFTER_A_FAILURE = 15
_WHILE_UNWELL = 2
_TIMEOUT = 10
_REFUSAL_AS_SUCCESS = re.compile(rb"OK \((not found|rate limited)\)")  # as Healthchecks answers, with the status 200


class Heartbeat:
    def __init__(self, settings: NotifySettings, is_all_well: Callable[[], bool]) -> None:
        self._settings, self._is_all_well = settings, is_all_well
        self._failure: str | None = None

    def beat(self) -> float:
        """A task. It may wait for a slow receiver."""
        if not self._is_all_well():
            return _WHILE_UNWELL
        began = time.monotonic()
        failure = ping(self._settings)
        if failure and failure != self._failure:
            log.warning("heartbeat not sent", error=failure, action="retrying")
        elif self._failure and not failure:
            log.info("heartbeat sent again")
        self._failure = failure
        return _AFTER_A_FAILURE if failure else max(0, began + _EVERY - time.monotonic())


def ping(settings: NotifySettings) -> str | None:
    """Send a ping, and return why it failed, if it did. An error's own text is left out, as it may hold the URL."""
    try:
        return _fetch(urlsplit(settings.heartbeat() or ""))
    except SettingsError as error:
        return str(error)
    except HTTPError as error:
        error.close()
        return f"it answered with HTTP status {error.code}"
    except Exception as error:
        cause = getattr(error, "reason", error)
        return f"the request failed ({getattr(cause, 'strerror', None) or type(cause).__name__})"


def _fetch(url: SplitResult) -> str | None:
    login, _, host = url.netloc.rpartition("@")
    path, query = (quote(part, safe=string.punctuation) for part in (url.path, url.query))
    request = urllib.request.Request(url._replace(netloc=host, path=path, query=query).geturl())
    request.add_header("User-Agent", f"recrawl/{version('recrawl')}")
    if login:
        pair = f"{unquote(url.username or '')}:{unquote(url.password or '')}"
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(pair.encode()).decode()}")
    with urllib.request.urlopen(request, timeout=_TIMEOUT) as reply:
        if urlsplit(reply.url).path.rstrip("/") != path.rstrip("/"):
            return "it was redirected to another page, perhaps to log in"
        if refusal := _REFUSAL_AS_SUCCESS.match(reply.read(100)):
            return f"it answered `{refusal[0].decode()}`, so the ping did not count"
    return None
