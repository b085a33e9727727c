"""What every command shares: its settings, its database, and how it prints.

`--help` imports this module, and so does the daemon. So the settings, the database stack and Rich are imported only
when they are first used.
"""

import gc
import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, tzinfo
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias

import click
import structlog

from config.errors import RecrawlError, SettingsError
from config.times import format_instant
from jobs.errors import Interrupted
from scheduler import signals
from scheduler.cli import stdout
from scheduler.observe import logs

if TYPE_CHECKING:
    from config.loading import Config
    from config.sources import Source
    from jobs.assembly import Assembly
    from scheduler.cli.terminal import Block

log = structlog.get_logger()

Json: TypeAlias = Mapping[str, object]


ENV_FILE = "recrawl.env"


def config_folder() -> Path:
    """Where `recrawl init` writes by default."""
    return Path(click.get_app_dir("recrawl"))


class Session:
    def __init__(self, *, as_json: bool) -> None:
        self.as_json = as_json
        self.env_file: Path | None = None
        self.zone: tzinfo = UTC
        self.logs_json = False
        self.logs_info = not stdout.is_terminal(sys.stderr)  # On a terminal they would mix with a command's output.
        self.on_failure: Callable[[RecrawlError], Json] = lambda error: {"error": error_json(error)}
        self.default_env_files = [config_folder() / ENV_FILE, Path("/etc/recrawl", ENV_FILE)]
        self._opened: list[Assembly] = []

    def load(
        self,
        *,
        needs_database: bool | None = True,
        environ: Mapping[str, str] | None = None,
        own_signals: bool = False,
        warn: bool = True,
    ) -> "Config":
        """Read the settings. With `environ`, neither the process's environment nor an env file is read."""
        if not own_signals:
            signals.release()
        config = self._read(environ or os.environ, None if environ else self.env_file, needs_database)
        if warn:
            for warning in config.warnings:
                log.warning("check the settings", detail=warning)
        gc.freeze()  # Otherwise each collection would walk all that we have imported.
        return config

    def load_with(self, variables: Mapping[str, str] | None = None, *, daemon: "Source | None" = None) -> "Config":
        """Read the settings again, with `variables` laid over them, and those of a `daemon` under them."""
        return self._read({**os.environ, **(variables or {})}, self.env_file, True, daemon)

    def open(self, config: "Config") -> "Assembly":
        """It does not connect yet."""
        from jobs.assembly import Assembly

        self._opened.append(assembly := Assembly(config.settings))
        if assembly.settings.has_database:
            assembly.check_database_kind()
        return assembly

    def close(self) -> None:
        for assembly in self._opened:
            assembly.close()

    def show(self, data: Json, text: Iterable["Block"]) -> None:
        logs.flush()
        if self.as_json:
            stdout.write([self.json(data), "\n"])
        else:
            from scheduler.cli.terminal import render

            stdout.write(render(text, sys.stdout))

    @property
    def is_watched(self) -> bool:
        """Whether a person reads stderr."""
        return stdout.is_terminal(sys.stderr) and not self.logs_json

    @property
    def can_ask(self) -> bool:
        """A script that reads our output is never asked, even if it was started from a terminal."""
        return not self.as_json and all(map(stdout.is_terminal, (sys.stdin, sys.stdout, sys.stderr)))

    def confirm(self, question: str, *, otherwise: str) -> None:
        """Ask, and end the command with the message `otherwise` unless the answer is yes."""
        logs.flush()
        if not click.confirm(question, err=True):
            raise Interrupted(otherwise)

    def report(self, error: RecrawlError) -> None:
        for problem in str(error).split("\n"):
            if self.logs_json or logs.is_for_the_journal():
                log.error("failed", error_code=error.code, error=problem)
            else:
                self.remark("error", problem)

    def remark(self, level: Literal["warning", "error"], message: str, details: Iterable[str] = ()) -> None:
        """Say something to a person, on stderr."""
        from scheduler.cli.terminal import LEVEL_STYLES, joined, render, styled

        logs.flush()
        if sys.stderr:
            with suppress(OSError):  # There is nowhere left to say so.
                line = joined(" ", styled(f"{level}:", LEVEL_STYLES[level]), message)
                sys.stderr.writelines(render([line, *(f"  {detail}" for detail in details)], sys.stderr))
                sys.stderr.flush()

    def json(self, data: Json) -> str:
        return json.dumps(data, default=self._json_time)

    def time(self, moment: datetime | None) -> str | None:
        return format_instant(moment, self.zone)

    def _json_time(self, value: date) -> str | None:
        return self.time(value) if isinstance(value, datetime) else value.isoformat()

    def _read(
        self,
        environ: Mapping[str, str],
        env_file: Path | None,
        needs_database: bool | None,
        daemon: "Source | None" = None,
    ) -> "Config":
        from config.loading import load
        from jobs.catalog import BUILT_IN_NAMES

        config = load(
            environ,
            env_file,
            needs_database=needs_database,
            reserved_names=BUILT_IN_NAMES,
            default_env_files=self.default_env_files,
            daemon=daemon,
        )
        settings = config.settings
        self.zone, self.logs_json = settings.timezone, settings.log_format == "json"
        level = settings.log_level if self.logs_info or "log_level" in settings.model_fields_set else "warning"
        logs.configure(level, settings.log_format, settings.timezone)
        return config


def error_json(error: RecrawlError) -> Json:
    return {"code": error.code, "message": str(error)}


def stateful(config: "Config") -> "Config":
    if not config.settings.state_enabled:
        raise SettingsError("RECRAWL_STATE_ENABLED: it is false, and this command needs our tables. Unset it.")
    return config
