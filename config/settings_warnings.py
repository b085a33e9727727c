"""Settings that are accepted, but that probably do not do what their author meant."""

import re
from collections.abc import Iterator, Mapping

from config.envfile import PREFIX, EnvFile, Given
from config.errors import nearest
from config.settings import Settings, variable

# Kubernetes sets these for every Service whose name starts with "recrawl".
_KUBERNETES = re.compile(r"RECRAWL_(\w+_)?(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)")
_LIBPQ_VARIABLE = re.compile(
    r"PG(HOST|HOSTADDR|PORT|USER|PASSWORD|PASSFILE|SERVICE|SERVICEFILE|OPTIONS|SSL\w+|REQUIRE\w+|GSS\w+"
    r"|CHANNELBINDING|TARGETSESSIONATTRS)"
)


def unknown_names(given: Mapping[str, Given]) -> Iterator[str]:
    known = set(map(variable, Settings.model_fields))
    for name, (text, _) in given.items():
        injected = _KUBERNETES.fullmatch(name) or (name.endswith("_PORT") and re.match("(tcp|udp|sctp)://", text))
        if name not in known and not injected:
            match = nearest(name[len(PREFIX) :], Settings.model_fields, cutoff=0) or ""
            yield f"{name}: there is no such setting, so it is ignored. Did you mean {variable(match)}?"


def ignored_in_file(
    file: EnvFile, environ: Mapping[str, str], *, has_own_zone: bool, family: str | None
) -> Iterator[str]:
    """Variables that would count in the environment, and do not in the env file."""
    for name, (text, source) in file.variables.items():
        if not text or environ.get(name) == text:
            continue
        if name == "TZ" and not has_own_zone:
            yield f"TZ: it is ignored in an env file ({source}). Write RECRAWL_TIMEZONE there."
        elif family == "postgresql" and _LIBPQ_VARIABLE.fullmatch(name):
            yield f"{name}: it is ignored in an env file ({source}). Export it, or put it in RECRAWL_DATABASE_URL."
        elif name == variable("env_file"):
            yield f"{name}: it is ignored in an env file ({source}). One env file cannot name another."


def without_effect(settings: Settings) -> Iterator[str]:
    cooldown = sorted(field for field in settings.model_fields_set if field.startswith("cooldown_"))
    if cooldown and "cooldown_enabled" not in cooldown:
        yield f"{variable(cooldown[0])}: it has no effect until RECRAWL_COOLDOWN_ENABLED=true is set."
    if settings.cooldown_flag_column and settings.cooldown_expire != "clear":
        yield "RECRAWL_COOLDOWN_FLAG_COLUMN: expiry resets the flag only with RECRAWL_COOLDOWN_EXPIRE=clear."
    if settings.retry_max_per_host and settings.cooldown_requeue and settings.reset_schedule.is_off:
        yield "RECRAWL_RETRY_MAX_PER_HOST: only a reset renews the cap, and RECRAWL_RESET_SCHEDULE is off."
    if settings.retry_probe == "auto" and settings.reset_schedule.is_off:
        yield "RECRAWL_RETRY: only a reset looks at outcomes and probes hosts, and RECRAWL_RESET_SCHEDULE is off."
    if "throttle_max_lag" in settings.model_fields_set and not settings.throttle_replica_url:
        yield "RECRAWL_THROTTLE_MAX_LAG: it has no effect until RECRAWL_THROTTLE_REPLICA_URL is set."
