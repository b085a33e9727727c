"""A simulated crawl in a throwaway SQLite file, for the real daemon to work on."""

import random
import sqlite3
import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from threading import Event

import structlog

log = structlog.get_logger()

_HOSTS = ("news.example", "shop.example", "wiki.example", "busy.example")
_COOLDOWN_SECONDS = 8
_KEPT_VARIABLES = ("TZ", "RECRAWL_TIMEZONE", "RECRAWL_METRICS_ADDRESS", "RECRAWL_LOG_LEVEL", "RECRAWL_LOG_FORMAT")


def create_crawl(path: Path) -> None:
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("CREATE TABLE urls (id INTEGER PRIMARY KEY, url TEXT NOT NULL, visited INTEGER NOT NULL)")
        db.execute("CREATE TABLE domain_cooldowns (domain TEXT PRIMARY KEY, cooldown_until INTEGER)")
        rows = [(f"https://{host}/page/{page}", -1 if page % 5 == 0 else 1) for host in _HOSTS for page in range(100)]
        db.executemany("INSERT INTO urls (url, visited) VALUES (?, ?)", rows)


def variables(path: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """Of the user's own, it keeps none that could lead to a real database."""
    return {name: environ[name] for name in _KEPT_VARIABLES if name in environ} | {
        "RECRAWL_DATABASE_URL": f"sqlite:///{path}",
        "RECRAWL_RESET_SCHEDULE": "@every 3s",
        "RECRAWL_COOLDOWN_ENABLED": "true",
        "RECRAWL_COOLDOWN_SCHEDULE": "@every 5s",
        "RECRAWL_COOLDOWN_TIME_FORMAT": "epoch",
        "RECRAWL_COOLDOWN_REQUEUE": "true",
        "RECRAWL_METRICS_COUNT_INTERVAL": "2s",
    }


def crawl(path: Path, stop: Event) -> None:
    """Every tenth page never answers, the others do in the end, and one host limits us whenever we come back."""
    with closing(sqlite3.connect(path, timeout=10)) as db:
        with db:
            _cool_down(db)
        while not stop.wait(1.3):
            with db:
                pending = db.execute("SELECT id, url FROM urls WHERE visited = 0").fetchall()
                failed = {key for key, url in pending if url.endswith("0") or random.random() < 0.7}
                marks = [(-1 if key in failed else 1, key) for key, _ in pending]
                db.executemany("UPDATE urls SET visited = ? WHERE id = ?", marks)
                if pending:
                    log.info("simulated crawler", fetched=len(pending) - len(failed), skipped=len(failed))
                if any(_HOSTS[-1] in url for _, url in pending):
                    _cool_down(db)


def _cool_down(db: sqlite3.Connection) -> None:
    db.execute("REPLACE INTO domain_cooldowns VALUES (?, ?)", (_HOSTS[-1], int(time.time()) + _COOLDOWN_SECONDS))
    log.info("simulated crawler", rate_limited_by=_HOSTS[-1], cooldown=f"{_COOLDOWN_SECONDS}s")
