"""serve and demo."""

import os
import tempfile
import threading
from pathlib import Path

import structlog

from config.loading import Config
from config.times import utc_now
from scheduler import demo as simulated
from scheduler.cli.options import examples, subcommand, with_session
from scheduler.cli.session import Session
from scheduler.daemon.serve import Daemon

log = structlog.get_logger()


@subcommand(epilog=examples("recrawl serve", "recrawl serve --env-file /etc/recrawl/recrawl.env"))
@with_session
def serve(session: Session) -> None:
    """Run the jobs on their schedules until SIGTERM."""
    session.logs_info = True
    Daemon(session.load(needs_database=None, own_signals=True)).serve()


@subcommand(epilog=examples("recrawl demo"))
@with_session
def demo(session: Session) -> None:
    """Run the daemon on a simulated crawl until Ctrl-C.

    It reads no env file, and never touches your database.
    """
    session.logs_info = True
    with tempfile.TemporaryDirectory(prefix="recrawl-demo-") as folder:
        path = Path(folder, "crawl.db")
        simulated.create_crawl(path)
        config = session.load(environ=simulated.variables(path, os.environ), own_signals=True)
        daemon = Daemon(config)
        crawler = threading.Thread(target=simulated.crawl, args=(path, daemon.stop))
        crawler.start()
        try:
            daemon.serve()
        finally:
            daemon.stop.set()
            crawler.join()
        _write_report(session, config)


def _write_report(session: Session, config: Config) -> None:
    from jobs.report.making import days_of, make_report
    from scheduler.cli.report import write_page

    now, page = utc_now(), Path(tempfile.mkdtemp(prefix="recrawl-report-"), "demo.html")
    assembly = session.open(config)
    write_page(make_report(assembly.queue(config.retry_rules), days_of(now, now), now), page)
    log.info("report written", file=str(page))
