"""Keeps the secrets that we know of out of a job's output, and out of the server's error text."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from urllib.parse import quote, unquote

from config.errors import SettingsError, mask_credentials
from config.in_force import MASK
from config.settings import Settings

_SECRET_NAME = re.compile(r"(?i)PASS(WORD|WD|PHRASE)?$|_PWD$|SECRET|TOKEN|(^|_|API)KEY$|CREDENTIALS?$|WEBHOOK|_DSN$")
_URL_PASSWORD = re.compile(r"://[^:/\s]*:(\S+)@")
_TOKEN_IN_URL = re.compile(r"[\w-]{16,}")
_TOKEN_AS_USER = re.compile(r"(?i)(?:(?<=http://)|(?<=https://))[^:/?#\s@]+(?=@)")
_SHORTEST = 4  # characters; masking less would garble the output and hide nothing


def masker(settings: Settings, environment: Mapping[str, str]) -> Callable[[str], str]:
    """Masks our own secrets, and those among the command's variables, which it knows by their names."""
    named = (value for name, value in environment.items() if _SECRET_NAME.search(name))
    in_urls = (password for value in environment.values() for password in _URL_PASSWORD.findall(value))
    lines = {line for secret in (*_ours(settings), *named, *in_urls) for line in secret.splitlines()}
    spellings = {each for line in lines for each in (line, unquote(line), quote(line, "", errors="replace"))}
    longest_first = sorted((each for each in spellings if len(each) >= _SHORTEST), key=len, reverse=True)
    return partial(re.compile("|".join(map(re.escape, longest_first))).sub, MASK) if longest_first else str


def mask_logins(text: str) -> str:
    """Mask whatever looks like a login inside a URL."""
    return _TOKEN_AS_USER.sub(MASK, mask_credentials(text))


def _ours(settings: Settings) -> Iterator[str]:
    with suppress(SettingsError):  # a file that cannot be read just now
        yield (settings.connection().password or "") if settings.has_database else ""
    if settings.throttle_replica_url:
        yield settings.throttle_replica_url.password or ""
    for read in (settings.notify_urls, settings.heartbeat):
        with suppress(SettingsError):
            for url in (read() or "").split():
                yield from (url, *_TOKEN_IN_URL.findall(url), *_URL_PASSWORD.findall(url))
