"""Every variable, with its default. `RECRAWL_URLS_TABLE` is the field `urls_table`.

The settings come in groups, so that a part of the program can ask for just the group that it reads.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, SecretStr
from pydantic_settings import BaseSettings, InitSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from config import values as v
from config.database.url import DatabaseUrl
from config.envfile import PREFIX
from config.errors import SettingsError
from config.textfile import read_text, split_lines, unquote

DEFAULT_COOLDOWN_TABLE = "domain_cooldowns"
# What RECRAWL_RETRY=auto gives each of these fields, unless its own variable is set.
AUTO_RETRY = {
    "reset_schedule": "@hourly",
    "retry_probe": "auto",
    "retry_backoff": "2h,12h,2d,4d,8d,14d",
    "retry_stalled_after": "3d",
}


def variable(field: str) -> str:
    return PREFIX + field.upper()


class _Group(BaseModel):
    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True)


class ZoneSettings(_Group):
    """A group that has a schedule extends this one, so that the zone is read before the schedule."""

    timezone: v.Zone


class DatabaseSettings(_Group):
    database_url: v.Url | None = None
    database_url_file: v.SecretFile | None = None
    database_password: SecretStr | None = None
    database_password_file: v.SecretFile | None = None
    database_timeout: v.Timeout = Field(default="30s", validate_default=True)
    database_max_connections: v.Connections = Field(default="6", validate_default=True)

    @property
    def has_database(self) -> bool:
        return bool(self.database_url or self.database_url_file)

    def connection(self) -> DatabaseUrl:
        """Where and how to connect now: the secrets' files are read on every call."""
        url, source = self.database_url, "database_url_file"
        password = self.database_password.get_secret_value() if self.database_password else None
        try:
            if self.database_url_file:
                url = DatabaseUrl.parse(unquote(read_text(self.database_url_file).strip()))
            source = "database_password_file"
            if self.database_password_file:
                password = read_text(self.database_password_file).rstrip("\r\n")
        except ValueError as error:
            raise SettingsError(f"{variable(source)}: {error}") from None
        if url is None:
            raise SettingsError(
                "RECRAWL_DATABASE_URL: it is not set. Set it to the crawler's database: mysql://USER:PASSWORD@HOST/NAME."
            )
        return (replace(url, password=password) if password else url).for_writing()


class UrlTableSettings(_Group):
    """Among the statuses, None is SQL's NULL."""

    urls_table: str = "urls"
    urls_status_column: str = "visited"
    urls_url_column: str = "url"
    urls_url_sql: v.Expression | None = None
    urls_host_column: str | None = None
    urls_error_column: str | None = None
    urls_status_pending: v.Status = "0"
    urls_status_visited: v.OrderedStatuses = Field(default="1", validate_default=True)
    urls_status_skipped: v.Statuses = Field(default="-1", validate_default=True)
    urls_where: v.Condition | None = None
    urls_set: str | None = None


class StateSettings(_Group):
    state_enabled: v.Switch = True
    state_schema: str | None = None
    lease_duration: v.Timeout = Field(default="30s", validate_default=True)
    history_limit: v.Count = Field(default="1000", validate_default=True)


class RetrySettings(_Group):
    retry: Annotated[Literal["auto", "off"], v.Lower] = "off"
    retry_rules: Path | None = None
    retry_backoff: v.DurationsOrOff = None
    retry_max_attempts: v.CountOrOff = None
    retry_max_per_host: v.CountOrOff = None
    retry_probe: v.ProbeWaits = None
    retry_track: v.Switch = False
    retry_stalled_after: v.DurationOrOff = None

    @property
    def has_retry_policy(self) -> bool:
        limits = (self.retry_backoff, self.retry_max_attempts, self.retry_max_per_host)
        return bool(self.retry_rules or self.retry_probe or any(limits))

    @property
    def tracks_retries(self) -> bool:
        return self.has_retry_policy or self.retry_track or bool(self.retry_stalled_after)


class CooldownSettings(ZoneSettings):
    cooldown_enabled: v.Switch = False
    cooldown_schedule: v.When = Field(default="* * * * *", validate_default=True)
    cooldown_table: str = DEFAULT_COOLDOWN_TABLE
    cooldown_host_column: str = "domain"
    cooldown_time_column: str = "cooldown_until"
    cooldown_flag_column: str | None = None
    cooldown_time_format: Annotated[Literal["datetime", "epoch", "epoch_ms", "epoch_us"], v.Lower] = "datetime"
    cooldown_timezone: v.Zone | None = None
    cooldown_duration: v.DurationOrOff = None
    cooldown_expire: Annotated[Literal["delete", "clear", "keep"] | None, v.Lower] = None
    cooldown_subdomains: v.Switch = False
    cooldown_requeue: v.Switch = False


class ThrottleSettings(_Group):
    throttle_idle: v.Share = Field(default="0", validate_default=True)
    throttle_max_threads: v.CountOrOff = None
    throttle_replica_url: v.Url | None = None
    throttle_max_lag: v.Duration = Field(default="2s", validate_default=True)


class NotifySettings(ZoneSettings):
    notify_url: SecretStr | None = None
    notify_url_file: v.SecretFile | None = None
    report_schedule: v.When = Field(default="off", validate_default=True)
    heartbeat_url: v.HeartbeatUrl | None = None
    heartbeat_url_file: v.SecretFile | None = None

    @property
    def has_receivers(self) -> bool:
        return bool(self.notify_url or self.notify_url_file)

    def notify_urls(self) -> str | None:
        """Apprise URLs, as one text that Apprise can split. The file is read on every call."""
        if self.notify_url_file:
            return _read_urls("notify_url_file", self.notify_url_file, str)
        return self.notify_url.get_secret_value() if self.notify_url else None

    def heartbeat(self) -> str | None:
        """The URL of the dead man's switch. The file is read on every call."""
        if self.heartbeat_url_file:
            return _read_urls("heartbeat_url_file", self.heartbeat_url_file, v.checked_http_url)
        return self.heartbeat_url.get_secret_value() if self.heartbeat_url else None


def _read_urls(field: str, path: Path, check: Callable[[str], str]) -> str:
    """A file may have a URL on each line, blank lines and comment lines."""
    try:
        lines = [unquote(line.strip()) for line in split_lines(read_text(path))]
        urls = [line for line in lines if line and not line.startswith("#")]
        if not urls:
            raise ValueError(f"{path} is empty. Put the URL in it, or unset this variable.")
        return check(" ".join(urls))
    except ValueError as error:
        raise SettingsError(f"{variable(field)}: {error}") from None


# pydantic takes the fields of the last base first, and that is the order in which they are shown.
class Settings(
    NotifySettings,
    ThrottleSettings,
    CooldownSettings,
    RetrySettings,
    StateSettings,
    UrlTableSettings,
    DatabaseSettings,
    BaseSettings,
):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX, enable_decoding=False, frozen=True, validate_default=False, arbitrary_types_allowed=True
    )

    reset_schedule: v.When = Field(default="0 5 * * *", validate_default=True)
    sql_jobs: Path | None = None
    crontab: Path | None = None
    crontab_timeout: v.DurationOrOff = None
    stop_timeout: v.Timeout = Field(default="3s", validate_default=True)
    metrics_address: v.AddressOrOff = Field(default="127.0.0.1:9753", validate_default=True)
    metrics_count_interval: v.DurationOrOff = Field(default="1m", validate_default=True)
    log_level: Annotated[Literal["debug", "info", "warning", "error"], v.Lower] = "info"
    log_format: Annotated[Literal["text", "json"], v.Lower] = "text"

    env_file: Path | None = None

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        *_: PydanticBaseSettingsSource,
        **__: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """`Settings(sources=[...])` reads those, in their order. `config/loading.py` lists them."""
        assert isinstance(init_settings, InitSettingsSource)
        return (init_settings, *init_settings.init_kwargs.pop("sources", ()))

    @property
    def has_queue_jobs(self) -> bool:
        """Whether a built-in job is scheduled, so that the URL table is needed."""
        return self.cooldown_enabled or not (self.reset_schedule.is_off and self.report_schedule.is_off)

    @property
    def has_errors(self) -> bool:
        """Whether skipped rows can differ in their errors."""
        return bool(self.urls_error_column) or len(self.urls_status_skipped) > 1

    def connection(self) -> DatabaseUrl:
        """We qualify our own table names with the URL's `schema`. An SQL job's text needs it on the search path."""
        url = super().connection()
        return url.searching_its_schema() if self.sql_jobs else url

    def conflicts(self) -> Iterator[tuple[str, str]]:
        """Settings that are valid alone but not together, as (field, problem)."""
        for secret in ("database_url", "database_password", "notify_url", "heartbeat_url"):
            if getattr(self, secret) and getattr(self, f"{secret}_file"):
                yield secret, f"{variable(secret)}_FILE is set too. Keep one of them."
        # Where RECRAWL_URLS_WHERE picks the skipped rows, the others of that status may be the finished ones.
        statuses = [self.urls_status_pending, *(() if self.urls_where else self.urls_status_skipped)]
        if self.urls_status_pending in self.urls_status_skipped:
            yield "urls_status_skipped", "it includes the pending value. Give each status a value of its own."
        elif "urls_status_visited" in self.model_fields_set and set(self.urls_status_visited) & set(statuses):
            yield "urls_status_visited", "it equals the pending or a skipped value. Give each a value of its own."
        if self.urls_url_sql and self.urls_url_column != UrlTableSettings().urls_url_column:
            yield "urls_url_sql", "RECRAWL_URLS_URL_COLUMN is set too. Keep one of them."
        if self.tracks_retries and not self.state_enabled:
            yield (
                "state_enabled",
                "the RECRAWL_RETRY* settings count attempts in our tables. Enable it, or unset them.",
            )
        if not self.report_schedule.is_off and not self.state_enabled:
            yield "report_schedule", "a report is made from our tables. Unset RECRAWL_STATE_ENABLED, or unset this."
        if not self.report_schedule.is_off and not (self.notify_url or self.notify_url_file):
            yield "report_schedule", "there is nobody to send the report to. Set RECRAWL_NOTIFY_URL, or unset this."
        if not self.cooldown_enabled:
            return
        if self.cooldown_expire is None and self.cooldown_table != DEFAULT_COOLDOWN_TABLE:
            yield "cooldown_expire", "say what happens to an expired row of this table: delete, clear or keep."
        if self.cooldown_requeue and self.cooldown_expire == "keep":
            yield (
                "cooldown_requeue",
                "a row that is kept would expire in every run. Use delete or clear, or unset this.",
            )
