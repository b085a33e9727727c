"""The TLS options of MySQL, libpq, PyMySQL, Node and Prisma URLs, as one value."""

import json
import os
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, replace

MODES = ("disable", "prefer", "require", "verify-ca", "verify-full")
OPTIONS = frozenset(
    {"ssl", "usessl", "sslmode", "sslaccept", "ssldisabled", "sslverifycert", "sslverifyidentity"}
    | {"sslca", "sslrootcert", "sslcert", "sslkey"}
)
_MODE_NAMES = {mode: mode for mode in MODES} | {
    "disabled": "disable",
    "allow": "prefer",
    "preferred": "prefer",
    "required": "require",
    "no-verify": "require",
    "verify-identity": "verify-full",
}
_TRUE, _FALSE = ("true", "1", "yes", "on"), ("false", "0", "no", "off")
# What each option's values ask for; None asks for nothing.
_ASKS: dict[str, dict[str, str | None]] = {
    "sslmode": dict(_MODE_NAMES),
    "sslaccept": {"strict": "verify-full", "accept-invalid-certs": "require"},
    "ssl": _MODE_NAMES | dict.fromkeys(_TRUE, "verify-full") | dict.fromkeys(_FALSE, "disable"),
    "usessl": dict.fromkeys(_TRUE, "require") | dict.fromkeys(_FALSE, "disable"),
    "ssldisabled": dict.fromkeys(_TRUE, "disable") | dict.fromkeys(_FALSE),
    "sslverifycert": dict.fromkeys(_TRUE, "verify-ca") | dict.fromkeys(_FALSE),
    "sslverifyidentity": dict.fromkeys(_TRUE, "verify-full") | dict.fromkeys(_FALSE),
}


@dataclass(frozen=True)
class Tls:
    mode: str = "prefer"
    ca: str | None = None
    cert: str | None = None
    key: str | None = None

    @classmethod
    def from_options(cls, options: dict[str, str]) -> "Tls":
        """The strictest mode that any option asks for. A CA that is named is always verified."""
        ca = options.get("sslca") or options.get("sslrootcert")
        cert, key = options.get("sslcert"), options.get("sslkey")
        if cert and not key and not ca:  # Prisma's `sslcert` is the CA
            ca, cert = cert, None
        asked = {_asked(name, options[name]) for name in _ASKS if name in options}
        if ca:
            asked.add("verify-full" if ca == "system" else "verify-ca")
        if cert:
            asked.add("require")
        modes = [mode for mode in MODES if mode in asked] or ["prefer"]
        if modes[0] == "disable" and len(modes) > 1:
            raise ValueError("its options turn TLS both off and on. Keep one of them.")
        tls = cls(modes[-1], None if ca == "system" else ca, cert, key)
        for path in filter(None, (tls.ca, cert, key)):
            if not os.access(path, os.R_OK):
                raise ValueError(f"cannot read the TLS file {path}. Give its full path, and check its permissions.")
        if ca or cert:
            tls.context()
        return tls

    def with_libpq_variables(self, options: Mapping[str, str], environ: Mapping[str, str]) -> "Tls":
        """We always give libpq a mode and a CA, which hides its own variables. So they are applied here."""
        ca = self.ca
        if not (options.get("sslca") or options.get("sslrootcert") or ca):
            ca = environ.get("PGSSLROOTCERT") or None
        asked = environ.get("PGSSLMODE")
        if not asked and ca == "system":
            asked = "verify-full"
        if not asked and environ.get("PGREQUIRESSL", "").startswith("1"):
            asked = "require"
        mode = self.mode
        if asked and not any(_asked(name, options[name]) for name in _ASKS if name in options):
            if asked not in _MODE_NAMES:
                raise ValueError(f"it sets no sslmode, and PGSSLMODE is not one of {', '.join(MODES)}. Correct that.")
            # A certificate in the URL has asked for a mode too.
            mode = _MODE_NAMES[asked] if mode == "prefer" else max(_MODE_NAMES[asked], mode, key=MODES.index)
        default_ca = os.path.expanduser("~/.postgresql/root.crt")
        if not (ca or options.get("sslca") or options.get("sslrootcert")) and os.path.exists(default_ca):
            ca = default_ca
        return replace(self, mode=mode, ca=None if ca == "system" else ca)

    @property
    def verifies(self) -> bool:
        return self.mode.startswith("verify")

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = self.mode == "verify-full"
        try:
            if not self.verifies:
                context.verify_mode = ssl.CERT_NONE
            elif self.ca:
                context.load_verify_locations(self.ca)
            else:
                context.load_default_certs()
            if self.cert:
                context.load_cert_chain(self.cert, self.key, password="")
        except OSError as error:
            raise ValueError(f"cannot load its TLS files ({error}). Use PEM files, with an unencrypted key.") from None
        return context


def _asked(name: str, value: str) -> str | None:
    if name == "ssl" and value.startswith("{"):  # mysql2: ssl={"rejectUnauthorized":true}
        try:
            settings = json.loads(value)
        except ValueError:
            settings = None
        if settings is not None and set(settings) <= {"rejectUnauthorized", "minVersion"}:
            return "require" if settings.get("rejectUnauthorized") is False else "verify-full"
    try:
        return _ASKS[name][value.lower().replace("_", "-")]
    except KeyError:
        raise ValueError(
            f"the value of its option `{name}` is not understood. "
            f"Use ssl-mode= one of {', '.join(MODES)}, and ssl-ca=PATH for a private CA."
        ) from None
