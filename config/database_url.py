"""Database URLs as they are copied from other programs. No message here quotes the URL."""

import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from config import tls
from config.tls import Tls

_SCHEMES = {
    "mysql": "mysql",
    "mysql2": "mysql",
    "mariadb": "mysql",
    "postgres": "postgresql",
    "postgresql": "postgresql",
    "sqlite": "sqlite",
}
_LOCATION = re.compile(
    r"(?P<host>\[[0-9a-fA-F:.]+\]|[\w.%-]*)(?::(?P<port>[0-9]{1,5}))?(?:/(?P<database>[^/?@#]*))?(?:\?(?P<query>.*))?"
)
_SOCKET_OPTIONS = ("socket", "socketpath", "unixsocket", "host")
_OWN_OPTIONS = frozenset({"user", "password", "port", "schema", *_SOCKET_OPTIONS})
_LIBPQ_OPTIONS = {
    name.replace("_", ""): name for name in ("channel_binding", "gssencmode", "options", "target_session_attrs")
}
_EXAMPLE = "Write it as mysql://USER:PASSWORD@HOST:PORT/DATABASE."


@dataclass(frozen=True)
class DatabaseUrl:
    family: str  # mysql (MariaDB too), postgresql or sqlite
    database: str
    host: str | None = None  # or the path of a Unix socket
    port: int | None = None
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    schema: str | None = None
    tls: Tls = field(default_factory=Tls)
    libpq_options: tuple[tuple[str, str], ...] = ()
    ignored_options: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.family == "sqlite":
            return f"sqlite:///{self.database}"
        user, port = f"{self.user}@" if self.user else "", f":{self.port}" if self.port else ""
        return f"{self.family}://{user}{self.host or ''}{port}/{self.database}"

    @classmethod
    def parse(cls, text: str) -> "DatabaseUrl":
        scheme, separator, rest = text.partition("://")
        family = _SCHEMES.get(scheme.lower().partition("+")[0])
        if not separator or not family:
            raise ValueError("it must start with mysql://, mariadb://, postgres://, postgresql:// or sqlite:///.")
        if re.search(r"[\0\r\n]|%00", text):
            raise ValueError("it holds a line break or a NUL. Keep it on one line.")
        if family == "sqlite":
            path = rest[1:].partition("?")[0]
            if not rest.startswith("/") or path in ("", ":memory:"):
                raise ValueError("it names no file. Write sqlite:///relative.db or sqlite:////absolute/path.db.")
            return cls(family, _decode(path))

        credentials, location = _split(rest)
        user, colon, password = credentials.partition(":")
        options, spelling = _options(location["query"] or "")
        port = options.get("port") or location["port"]
        if port and not (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65536):
            raise ValueError(f"its port is not between 1 and 65535. {_EXAMPLE}")
        if not location["database"]:
            raise ValueError(f"it names no database. {_EXAMPLE}")
        libpq = _LIBPQ_OPTIONS if family == "postgresql" else {}
        ignored = [name for name in options if name not in _OWN_OPTIONS | tls.OPTIONS | set(libpq)]
        if "password" in options and ignored:  # an unescaped & would have cut the password short
            raise ValueError("it mixes password= with unknown options. Use RECRAWL_DATABASE_PASSWORD, or drop them.")
        for name in ignored:
            if re.search("ssl|tls|cert|rejectunauthorized", name):
                raise ValueError(
                    f"its TLS option `{spelling[name]}` is not supported. "
                    "Use ssl-mode=, and PEM files in ssl-ca=, ssl-cert= and ssl-key=."
                )
        socket = next((options[name].strip("()") for name in _SOCKET_OPTIONS if options.get(name)), None)
        return cls(
            family,
            _decode(location["database"]),
            host=socket or _decode(location["host"]).strip("[]") or None,
            port=int(port) if port else None,
            user=options.get("user") or _decode(user) or None,
            password=options.get("password") or (_decode(password) if colon else None),
            schema=options.get("schema") if family == "postgresql" else None,
            tls=Tls.from_options(options),
            libpq_options=tuple((libpq[name], value) for name, value in options.items() if name in libpq),
            ignored_options=tuple(spelling[name] for name in ignored),
        )


def _split(rest: str) -> tuple[str, re.Match[str]]:
    """Cut at the last `@` outside our options' values, so that a password may hold any character unescaped."""
    for cut in [-1, *(at.start() for at in re.finditer("@", rest))]:
        if location := _LOCATION.fullmatch(rest[cut + 1 :]):
            pairs = [pair.partition("=") for pair in (location["query"] or "").split("&") if "@" in pair]
            if all(_plain(name) in _OWN_OPTIONS | tls.OPTIONS for name, _, _ in pairs):
                return rest[: max(cut, 0)], location
    raise ValueError(f"its host, port or database cannot be read. {_EXAMPLE}")


def _options(query: str) -> tuple[dict[str, str], dict[str, str]]:
    """Values, and names as written, by plain name: `ssl-mode`, `ssl_mode` and `sslMode` are one option."""
    pairs = [pair.partition("=") for pair in query.split("&") if pair]
    return {_plain(name): _decode(value) for name, _, value in pairs}, {_plain(name): name for name, _, _ in pairs}


def _plain(name: str) -> str:
    return re.sub("[-_]", "", name.lower())


def _decode(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:  # a literal `%`, as in `50%de`
        return text
