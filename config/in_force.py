"""The settings as text, in one spelling for each meaning, so that they can be shown and compared."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta, tzinfo
from pathlib import Path

from pydantic import SecretStr

from config.database.url import DatabaseUrl
from config.envfile import Given
from config.errors import mask_credentials
from config.schedule import Schedule
from config.settings import Settings, variable
from config.times import exact_duration
from config.values import Address, NoneMeans, Ordered

MASK = "***"
_SECRETS = ("database_password", "notify_url", "heartbeat_url")
_UTC_NAMES = ("Etc/UTC", "Etc/UCT", "UCT", "Universal", "Etc/Universal", "Zulu", "Etc/Zulu")


@dataclass(frozen=True)
class Setting:
    variable: str
    text: str | None  # None when it is unset. A secret reads `***`, and a database URL has no password.
    source: str  # "environment", "PATH, line N", "--env-file", "TZ", "system" or "default"
    is_secret: bool


def describe(settings: Settings, given: Mapping[str, Given]) -> Iterator[Setting]:
    for field, info in Settings.model_fields.items():
        name, value = variable(field), getattr(settings, field)
        word_for_none = next((mark.word for mark in info.metadata if isinstance(mark, NoneMeans)), None)
        text = word_for_none if value is None else mask_credentials(_text(value))
        yield Setting(name, text, given[name].source if name in given else "default", field in _SECRETS)


def _text(value: object) -> str:
    match value:
        case SecretStr():
            return MASK
        case bool():
            return str(value).lower()
        case float():
            return f"{value * 100:g}%"
        case timedelta():
            return exact_duration(value)
        case tzinfo() if str(value) in _UTC_NAMES:
            return "UTC"
        case Path():
            return str(value.absolute())
        case Schedule() | DatabaseUrl():
            return value.canonical
        case Address(host, port):
            return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        case [timedelta(), *_]:
            return ",".join(map(_text, value))
        case Ordered():
            return ",".join(map(_text, value))
        case tuple():  # statuses, whose order means nothing
            return ",".join(sorted(set(map(_text, value))))
        case None:
            return "NULL"
        case "NULL":
            return "'NULL'"
    return str(value)
