"""One line per event on stderr, as text or JSON. Whatever a value holds, it stays on its line."""

import atexit
import json
import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo

import structlog
from structlog.typing import EventDict

from config.times import format_instant
from jobs.result import Counts, Run
from jobs.run.listener import Listener
from scheduler.observe.log_writer import LogWriter

log = structlog.get_logger()

_LEVELS = {"success": logging.INFO, "partial": logging.WARNING, "interrupted": logging.WARNING}
_COLOURS = {"debug": "2", "info": "32", "warning": "33", "error": "1;31", "critical": "1;31"}
_PRIORITIES = {"debug": 7, "info": 6, "warning": 4, "error": 3, "critical": 2}
_BARE = re.compile(r'[^\s"=\\]+')
_COMMAND_OUTPUT = "output"  # the event of each line that a crontab command prints
_KEEP_ORDER_FOR = 0.5  # seconds


def printable(text: str) -> str:
    """Spell out control characters, so that stored text cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


@dataclass
class _Format:
    is_json: bool = False
    zone: tzinfo = UTC
    has_colour: bool = False
    is_for_journal: bool = False

    def line(self, level: str, event: EventDict) -> str:
        """The journal takes a prefix such as `<3>` for the line's priority, and drops it."""
        return (f"<{_PRIORITIES[level]}>" if self.is_for_journal else "") + self._text(level, event)

    def _text(self, level: str, event: EventDict) -> str:
        time = format_instant(datetime.now(UTC), self.zone)
        values = {name: format_instant(v, self.zone) if isinstance(v, datetime) else v for name, v in event.items()}
        if self.is_json:
            return json.dumps({"time": time, "level": level, **values}, default=repr)
        word = f"\x1b[{_COLOURS[level]}m{level:<5}\x1b[0m" if self.has_colour else f"{level:<5}"
        text = f"{values.pop('event')}  {' '.join(_field(name, value) for name, value in values.items())}"
        return f"{time} {word} {printable(text.rstrip())}"


def _field(name: str, value: object) -> str:
    if name == "duration_seconds":
        return f"duration={value:.1f}s"
    text = str(value)
    return f"{name}={text if _BARE.fullmatch(text) else json.dumps(text, ensure_ascii=False)}"


def _describe_loss(count: int) -> str:
    detail = "The reader of stderr had stopped reading. Check whatever collects this log."
    return _format.line("warning", {"event": "log lines dropped", "count": count, "detail": detail})


_format = _Format()
_writer = LogWriter(_describe_loss)


def configure(level: str = "info", form: str = "text", zone: tzinfo = UTC) -> None:
    is_terminal = sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    _format.is_json, _format.zone = form == "json", zone
    _format.has_colour = is_terminal and not os.environ.get("NO_COLOR")
    _format.is_for_journal = is_for_the_journal()
    structlog.configure(
        processors=[structlog.processors.add_log_level, structlog.processors.format_exc_info, _write],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.ReturnLoggerFactory(),
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_Libraries()], force=True)
    logging.captureWarnings(True)
    for noisy in ("sqlalchemy.pool", "psycopg", "apscheduler"):  # they log what they go on to raise, or tell us of
        logging.getLogger(noisy).setLevel(logging.CRITICAL)


def is_for_the_journal() -> bool:
    with suppress(OSError):
        stderr = os.fstat(2)
        return os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}"
    return False


@atexit.register
def flush(within: float = 30) -> None:
    """Call it before `os._exit`, and before writing to stderr directly. It gives up on a reader that has stopped."""
    _writer.flush(within)


def dropped_lines() -> int:
    return _writer.dropped


@contextmanager
def redirected(write: Callable[[str], None]) -> Iterator[None]:
    """Meanwhile `write` is given each line, without its newline. It is called from another thread."""
    flush()
    _writer.redirect = write
    try:
        yield
    finally:
        flush()
        _writer.redirect = None


def _write(_logger: object, _method: str, event: EventDict) -> str:
    is_command_output = event["event"] == _COMMAND_OUTPUT
    _writer.add(line := _format.line(event.pop("level"), event), is_command_output=is_command_output)
    # The main thread also prints a command's report, which should not overtake this line. It runs no daemon's job.
    if threading.current_thread() is threading.main_thread() and not is_command_output:
        flush(_KEEP_ORDER_FOR)
    return line


class _Libraries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log.warning("library message", source=record.name, detail=record.getMessage(), exc_info=record.exc_info)


class RunLog(Listener):
    def started(self, job: str) -> None:
        log.debug("run started", job=job)

    def skipped(self, job: str) -> None:
        log.warning("run skipped", job=job, reason="it is still running")

    def finished(self, run: Run, added: Counts) -> None:
        details = {
            **{f"held_{reason}": count for reason, count in run.counts.held.items()},
            "urls_unparsed": run.counts.urls_unparsed,
            "cooldowns_expired": run.counts.cooldowns_expired,
            "rows_locked": run.last_try.rows_locked,
            "rows_failed": run.last_try.rows_failed,
            "dry_run": run.dry_run,
            "scheduled_at": run.scheduled_at,
            "error_code": run.error and run.error.code,
            "error": run.error and run.error.message,
        }
        log.log(
            _LEVELS.get(run.status, logging.ERROR),
            "run finished",
            job=run.job,
            status=run.status,
            rows_affected=run.counts.rows_affected,
            duration_seconds=round(run.duration_seconds or 0, 3),
            **{name: value for name, value in details.items() if value},
        )
