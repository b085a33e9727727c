"""Database URLs as they are copied from other programs. No message here quotes the URL."""

import os
import re
from dataclasses import dataclass, field, replace
from urllib.parse import unquote

from config.database import tls
from config.database.tls import Tls
from config.jobfiles.sql_script import Family

_SCHEMES: dict[str, Family] = {
    "mysql": "mysql",
    "mysql2": "mysql",
    "mariadb": "mysql",
    "postgres": "postgresql",
    "postgresql": "postgresql",
    "sqlite": "sqlite",
}
DEFAULT_PORTS = {"mysql": 3306, "postgresql": 5432}
_SERVER = r"(\[[0-9a-fA-F:.]+\]|[\w.%-]*)(?::([0-9]{1,5}))?"
_LOCATION = re.compile(rf"(?P<servers>{_SERVER}(?:,{_SERVER})*)(?:/(?P<database>[^/?@#]*))?(?:\?(?P<query>.*))?")

# Options are known by their plain names: in lower case, without `-` and `_`.
_SOCKET_OPTIONS = ("socket", "socketpath", "unixsocket", "host")
_DATABASE_OPTIONS = ("dbname", "database", "databasename", "db")
_SEARCH_PATH_OPTIONS = ("searchpath", "currentschema", "schemasearchpath")
_OWN_OPTIONS = frozenset(
    {"user", "password", "port", "schema", *_SOCKET_OPTIONS, *_DATABASE_OPTIONS, *_SEARCH_PATH_OPTIONS}
)
_LIBPQ_OPTIONS = {
    name.replace("_", ""): name
    for name in ("channel_binding", "gssencmode", "hostaddr", "options", "target_session_attrs")
}
# These can lead another program to other tables than we would find, so they cannot just be ignored.
_REDIRECTING_OPTIONS = frozenset(
    {"service", "servicefile", "readdefaultfile", "readdefaultgroup", "optionfiles", "catalog"}
    | {"defaultschema", "schemaname", "schemas"}
)
_EXAMPLE = "Write it as mysql://USER:PASSWORD@HOST:PORT/DATABASE."


@dataclass(frozen=True)
class DatabaseUrl:
    family: Family
    database: str
    host: str | None = None  # or the path of a Unix socket; for PostgreSQL, perhaps several, joined by commas
    port: int | str | None = None  # text when several hosts have different ports
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    schema: str | None = None
    tls: Tls = field(default_factory=Tls)
    libpq_options: tuple[tuple[str, str], ...] = ()
    warnings: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.family == "sqlite":
            return f"sqlite:///{self.database}"
        user, port = f"{self.user}@" if self.user else "", f":{self.port}" if self.port else ""
        return f"{self.family}://{user}{self.host or ''}{port}/{self.database}"

    @property
    def canonical(self) -> str:
        """Everything that chooses the tables, in one spelling and without the password."""
        if self.family == "sqlite":
            return f"sqlite:///{os.path.abspath(self.database)}"
        text = str(replace(self, port=None) if self.port == DEFAULT_PORTS[self.family] else self)
        options = {"schema": self.schema, "options": dict(self.libpq_options).get("options")}
        query = "&".join(f"{name}={value}" for name, value in options.items() if value)
        return f"{text}?{query}" if query else text

    def for_writing(self) -> "DatabaseUrl":
        """Ask for a host that takes writes. libpq would take the first that answers, even a standby."""
        if "," not in (self.host or "") or os.environ.get("PGTARGETSESSIONATTRS"):
            return self
        return replace(
            self, libpq_options=tuple(({"target_session_attrs": "read-write"} | dict(self.libpq_options)).items())
        )

    def searching_its_schema(self) -> "DatabaseUrl":
        libpq = dict(self.libpq_options)
        if not self.schema or self.schema == "public" or "search_path" in libpq.get("options", ""):
            return self
        quoted = '"' + self.schema.replace('"', '""') + '"'
        return replace(self, libpq_options=tuple(_with_search_path(libpq, quoted).items()))

    @classmethod
    def parse(cls, text: str) -> "DatabaseUrl":
        """Where a PostgreSQL URL is silent, libpq's variables in this process's environment apply."""
        scheme, separator, rest = text.partition("://")
        family = _SCHEMES.get(scheme.lower().removeprefix("jdbc:").partition("+")[0])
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
        known = _OWN_OPTIONS | tls.OPTIONS | set(_LIBPQ_OPTIONS if family == "postgresql" else ())
        ignored = [name for name in options if name not in known]
        _refuse_what_matters(ignored, options, spelling)
        host, port = _servers(location["servers"], options)
        url = cls(
            family,
            _database(_decode(location["database"] or ""), options),
            host=host,
            port=port,
            user=options.get("user") or _decode(user) or None,
            password=options.get("password") or (_decode(password) if colon else None),
            tls=Tls.from_options(options),
            warnings=tuple(f"the option `{spelling[name]}` does not apply and is ignored." for name in ignored),
        )
        return _for_postgresql(url, options) if family == "postgresql" else _for_mysql(url, options)


MEMORY = DatabaseUrl("sqlite", ":memory:")  # a scratch database, which ends with the process


def _for_postgresql(url: DatabaseUrl, options: dict[str, str]) -> DatabaseUrl:
    libpq = {_LIBPQ_OPTIONS[name]: value for name, value in options.items() if name in _LIBPQ_OPTIONS}
    paths = {options[name] for name in _SEARCH_PATH_OPTIONS if options.get(name)}
    if len(paths) + ("search_path" in libpq.get("options", "")) > 1:
        raise ValueError("it sets the search path twice. Keep one of the options.")
    if paths:
        libpq = _with_search_path(libpq, paths.pop())
    warnings = url.warnings
    if os.environ.get("PGSERVICE") and not os.environ.get("PGSSLMODE") and not tls.OPTIONS & set(options):
        warnings += ("an sslmode in the file of PGSERVICE does not apply. Put sslmode= in the URL.",)
    return replace(
        url,
        schema=options.get("schema"),
        tls=url.tls.with_libpq_variables(options, os.environ),
        libpq_options=tuple(libpq.items()),
        warnings=warnings,
    )


def _with_search_path(libpq: dict[str, str], path: str) -> dict[str, str]:
    others = libpq.get("options") or os.environ.get("PGOPTIONS", "")
    escaped = re.sub(r"[\\\s]", r"\\\g<0>", path)
    return libpq | {"options": f"{others} -csearch_path={escaped}".strip()}


def _for_mysql(url: DatabaseUrl, options: dict[str, str]) -> DatabaseUrl:
    if "," in (url.host or ""):
        raise ValueError("it names several hosts, which only PostgreSQL allows. Name the primary, or its proxy.")
    # Prisma's sample URL ends in `?schema=public`, and it is often copied to MySQL, where Prisma ignores it.
    if {options.get(name) or "public" for name in ("schema", *_SEARCH_PATH_OPTIONS)} - {"public", url.database}:
        raise ValueError(
            "it names a schema, and in MySQL that is a database. Put it after the host, and drop the option."
        )
    return url


def _refuse_what_matters(ignored: list[str], options: dict[str, str], spelling: dict[str, str]) -> None:
    if "password" in options and ignored:  # an unescaped & would have cut the password short
        raise ValueError("it mixes password= with unknown options. Use RECRAWL_DATABASE_PASSWORD, or drop them.")
    for name in ignored:
        if re.search("ssl|tls|cert|rejectunauthorized", name):
            raise ValueError(
                f"its TLS option `{spelling[name]}` is not supported. "
                "Use ssl-mode=, and PEM files in ssl-ca=, ssl-cert= and ssl-key=."
            )
        hides_a_choice = re.search(r"(?i)search_?path|(^|[=;]\s*)(use|set[ +]schema)[ +`]", f"{name}={options[name]}")
        if name in _REDIRECTING_OPTIONS or hides_a_choice:
            raise ValueError(
                f"its option `{spelling[name]}` may choose another database or schema, and is not supported. "
                "Name the database after the host, and PostgreSQL's schema in search_path=."
            )


def _database(in_path: str, options: dict[str, str]) -> str:
    names = {name for name in (in_path, *map(options.get, _DATABASE_OPTIONS)) if name}
    if len(names) > 1:
        raise ValueError("it names two different databases. Keep the one after the host, and drop the option.")
    if not names:
        raise ValueError(f"it names no database. {_EXAMPLE}")
    return names.pop()


def _servers(written: str, options: dict[str, str]) -> tuple[str | None, int | str | None]:
    """The host and the port. Several are joined by commas, as libpq takes them."""
    servers = [_server(text) for text in written.split(",")]
    hosts, ports = [_decode(host) for host, _ in servers], [port for _, port in servers]
    if named := next((options[name].strip("()") for name in _SOCKET_OPTIONS if options.get(name)), None):
        servers = [_server(text) for text in named.split(",")]
        hosts = [host for host, _ in servers]
        ports = [port for _, port in servers] if any(port for _, port in servers) else ports
    if options.get("port"):
        ports = options["port"].split(",")
    if not all(re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65536 for port in ports if port):
        raise ValueError(f"its port is not between 1 and 65535. {_EXAMPLE}")
    if len(ports) not in (1, len(hosts)):
        raise ValueError("its numbers of hosts and of ports differ. Write HOST:PORT,HOST:PORT.")
    if len(set(ports)) > 1:
        return ",".join(hosts), ",".join(ports)
    return ",".join(hosts) or None, int(ports[0]) if ports[0] else None


def _server(text: str) -> tuple[str, str]:
    """A host and its port, or else a socket's path or a bare IPv6 address."""
    match = re.fullmatch(_SERVER, text)
    return (match[1].strip("[]"), match[2] or "") if match else (text, "")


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
    values = {_plain(name): _decode(value) for name, _, value in pairs}
    if "host" in values:  # SQLAlchemy repeats this option to name several hosts
        values["host"] = ",".join(_decode(value) for name, _, value in pairs if _plain(name) == "host")
    return values, {_plain(name): name for name, _, _ in pairs}


def _plain(name: str) -> str:
    return re.sub("[-_]", "", name.lower())


def _decode(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:  # a literal `%`, as in `50%de`
        return text
