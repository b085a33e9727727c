"""A simulated crawl in a throwaway SQLite file, for the real daemon to work on.

It tells two stories. busy.example limits the crawler, and is left alone until its cooldown ends. shop.example goes
down, is probed, and comes back. Each step follows from the one before and not from the clock, so a slow machine shows
the same story.
"""

import sqlite3
import time
from collections.abc import Mapping
from contextlib import closing
from itertools import count
from pathlib import Path
from threading import Event

import structlog

log = structlog.get_logger()

_BUSY, _SHOP = "busy.example", "shop.example"
_PAGES = 20  # that each of the two loses when its trouble begins
_BLOGS = 59  # small hosts, each with one page that failed once
_BUSY_HOST_ALLOWS = 5  # fetches at a time
_COOLDOWN_SECONDS = 6
_FAILED_PROBES = 3  # before the shop is back
_QUIET_SECONDS = 10  # before the stories begin again
_KEPT_VARIABLES = ("TZ", "RECRAWL_TIMEZONE", "RECRAWL_METRICS_ADDRESS", "RECRAWL_LOG_LEVEL", "RECRAWL_LOG_FORMAT")


def create_crawl(path: Path) -> None:
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("CREATE TABLE urls (id INTEGER PRIMARY KEY, url TEXT NOT NULL, visited INTEGER NOT NULL)")
        db.execute("CREATE TABLE domain_cooldowns (domain TEXT PRIMARY KEY, cooldown_until INTEGER)")
        db.executemany("INSERT INTO urls VALUES (NULL, ?, -1)", [(f"https://blog{n}.example/",) for n in range(_BLOGS)])
        _lose_pages(db, chapter=0)
        _cool_down(db, seconds=86400)  # The crawler shortens this once the first reset has shown it.


def variables(path: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """The demo's settings. Of the user's own, it keeps none that could lead to a real database."""
    return {name: environ[name] for name in _KEPT_VARIABLES if name in environ} | {
        "RECRAWL_DATABASE_URL": f"sqlite:///{path}",
        "RECRAWL_RESET_SCHEDULE": "@every 2s",
        "RECRAWL_RETRY_PROBE": "2s,2s,4s",
        "RECRAWL_COOLDOWN_ENABLED": "true",
        "RECRAWL_COOLDOWN_SCHEDULE": "@every 3s",
        "RECRAWL_COOLDOWN_TIME_FORMAT": "epoch",
        "RECRAWL_COOLDOWN_REQUEUE": "true",
        "RECRAWL_METRICS_COUNT_INTERVAL": "2s",
    }


def crawl(path: Path, stop: Event) -> None:
    with closing(sqlite3.connect(path, timeout=10)) as db:
        for chapter in count(1):
            _tell(f"{_SHOP} has gone down, and {_BUSY} has asked us to slow down")
            _fetch_until_finished(db, stop)
            if stop.is_set():
                return
            _tell(f"every page is finished; it all happens again in {_QUIET_SECONDS}s")
            if stop.wait(_QUIET_SECONDS):
                return
            with db:
                _lose_pages(db, chapter)
                _cool_down(db, seconds=86400)


def _fetch_until_finished(db: sqlite3.Connection, stop: Event) -> None:
    failed_probes, is_first_fetch = 0, True
    while not stop.wait(0.3) and db.execute("SELECT COUNT(*) FROM urls WHERE visited != 1").fetchone()[0]:
        if not (pending := db.execute("SELECT id, url FROM urls WHERE visited = 0").fetchall()):
            continue
        refused = [key for key, url in pending if _BUSY in url][_BUSY_HOST_ALLOWS:]
        unanswered = [key for key, url in pending if _SHOP in url and failed_probes < _FAILED_PROBES]
        failed = {*refused, *unanswered}
        with db:
            if refused or is_first_fetch:
                _cool_down(db, _COOLDOWN_SECONDS)
            marks = [(-1 if key in failed else 1, key) for key, _ in pending]
            db.executemany("UPDATE urls SET visited = ? WHERE id = ?", marks)
        log.info("simulated crawler", fetched=len(pending) - len(failed), skipped=len(failed))
        if refused or is_first_fetch:
            _tell(f"{_BUSY} is cooling down for {_COOLDOWN_SECONDS}s")
        if unanswered:
            failed_probes += 1
            _tell(f"{_SHOP} did not answer probe {failed_probes}")
        is_first_fetch = False


def _lose_pages(db: sqlite3.Connection, chapter: int) -> None:
    rows = [(f"https://{host}/{chapter}/{page}",) for host in (_BUSY, _SHOP) for page in range(_PAGES)]
    db.executemany("INSERT INTO urls VALUES (NULL, ?, -1)", rows)


def _cool_down(db: sqlite3.Connection, seconds: int) -> None:
    db.execute("REPLACE INTO domain_cooldowns VALUES (?, ?)", (_BUSY, int(time.time()) + seconds))


def _tell(news: str) -> None:
    log.info("simulated crawler", news=news)
