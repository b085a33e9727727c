"""Every command, with its options and its help.

Each imports its work only when it runs. That keeps the database stack out of `--help`, and Rich out of the daemon.
"""

from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from config.times import parse_duration
from jobs.queue.policy.rules import REASONS, Reason
from scheduler.cli.options import Group, env_file_option, examples, parse_host, reporting, with_session
from scheduler.cli.session import Session

if TYPE_CHECKING:
    from jobs.queue.tables.hosts import Host

_LIMIT = click.IntRange(1, 10**9)
_host_option = partial(click.option, "--host", "hosts", type=parse_host, multiple=True, metavar="HOST")
_csv_option = click.option("--csv", "as_csv", is_flag=True, help="Print CSV with a header row.")


@click.group(
    cls=Group,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=examples(
        "export RECRAWL_DATABASE_URL=mysql://USER:PASSWORD@HOST/NAME",
        "recrawl init",
        "recrawl check",
        "recrawl serve --env-file /etc/recrawl/recrawl.env",
    ),
)
@env_file_option
@click.version_option(package_name="recrawl", message="recrawl %(version)s")
def recrawl() -> None:
    """Put a crawler's temporarily failed URLs back in its queue, on schedule.

    Set RECRAWL_DATABASE_URL, then try `recrawl check`. `recrawl demo` needs no set-up.
    """


# Running jobs


@recrawl.command(epilog=examples("recrawl serve", "recrawl serve --env-file /etc/recrawl/recrawl.env"))
@with_session
def serve(session: Session) -> None:
    """Run the jobs on their schedules until SIGTERM."""
    from scheduler.cli import serving

    serving.serve(session)


@recrawl.command(epilog=examples("recrawl demo"))
@with_session
def demo(session: Session) -> None:
    """Run the daemon on a simulated crawl until Ctrl-C.

    It reads no env file, and never touches your database.
    """
    from scheduler.cli import serving

    serving.demo(session)


@recrawl.command(
    epilog=examples("recrawl run reset --dry-run", "recrawl run reset", "recrawl run reset --host example.com")
)
@click.argument("name", metavar="JOB")
@click.option("--dry-run", is_flag=True, help="Count what would change, and write nothing.")
@_host_option(help="Reset this host's URLs only. It may be repeated.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask, even if a daemon has other settings.")
@reporting
def run(session: Session, name: str, dry_run: bool, hosts: Sequence["Host"], yes: bool) -> int:
    """Run one job now.

    JOB is reset, cooldown, or the name of an SQL job or a crontab job.
    """
    from scheduler.cli import running

    return running.run(session, name, dry_run=dry_run, hosts=hosts, may_ask=not yes)


@recrawl.command(epilog=examples("recrawl pause reset --for 2h", "recrawl pause --host example.com"))
@click.argument("job", required=False)
@_host_option(help="Hold this host's skipped URLs. It may be repeated.")
@click.option(
    "--for", "duration", type=parse_duration, metavar="DURATION", help="Such as 2h.  [default: until resumed]"
)
@reporting
def pause(session: Session, job: str | None, hosts: Sequence["Host"], duration: timedelta | None) -> None:
    """Pause a job's scheduled runs, or a host, on all replicas."""
    from scheduler.cli import operating

    operating.set_paused(session, job, hosts, is_paused=True, duration=duration)


@recrawl.command(epilog=examples("recrawl resume reset", "recrawl resume --host example.com"))
@click.argument("job", required=False)
@_host_option(help="End this host's pause. It may be repeated.")
@reporting
def resume(session: Session, job: str | None, hosts: Sequence["Host"]) -> None:
    """End the pause of a job or a host.

    A built-in job that missed a time then runs once, and so does one with `catch-up: on`.
    """
    from scheduler.cli import operating

    operating.set_paused(session, job, hosts, is_paused=False)


# Setting up


@recrawl.command(epilog=examples("recrawl init", "recrawl init --crontab old-crontab --dir /etc/recrawl"))
@click.option("--crontab", type=click.Path(path_type=Path), metavar="FILE", help="[default: what `crontab -l` prints]")
@click.option("--dir", "folder", type=click.Path(path_type=Path), metavar="DIR", help="[default: ~/.config/recrawl]")
@reporting
def init(session: Session, crontab: Path | None, folder: Path | None) -> None:
    """Write the files that take over from a crontab.

    It changes nothing in the database or in cron, and overwrites no file.
    """
    from scheduler.cli import init

    init.init(session, crontab, folder or Path(click.get_app_dir("recrawl")))


@recrawl.command(epilog=examples("recrawl check", "recrawl check --env-file /etc/recrawl/recrawl.env"))
@reporting
def check(session: Session) -> int:
    """Check the settings against the database.

    It writes nothing. If the settings do not fit the tables, it suggests some that probably would.
    """
    from scheduler.cli import checking

    return checking.check(session)


@recrawl.command(epilog=examples("recrawl config", "recrawl config --env-file /etc/recrawl/recrawl.env --json"))
@reporting
def config(session: Session) -> None:
    """List each setting and where it came from.

    Secrets are masked. It needs no database.
    """
    from scheduler.cli import checking

    checking.config(session)


@recrawl.command(epilog=examples("recrawl schedule", "recrawl schedule --from 2027-03-27 --count 3"))
@click.option("--from", "start", metavar="ISO", help="List the times after this one.  [default: now]")
@click.option("--count", type=click.IntRange(1, 10000), default=5, show_default=True, help="Times for each job.")
@reporting
def schedule(session: Session, start: str | None, count: int) -> None:
    """List the coming run times. It needs no database."""
    from scheduler.cli import checking

    checking.schedule(session, start, count)


@recrawl.command(epilog=examples("recrawl migrate", "recrawl migrate --sql > for-the-dba.sql"))
@click.option("--sql", "print_sql", is_flag=True, help="Print the statements for a DBA, and change nothing.")
@click.option("--schema-only", is_flag=True, help="Print only the tables' definitions, for a PostgreSQL subscriber.")
@click.option("--yes", "-y", is_flag=True, help="Go on even if a publication would include the new tables.")
@reporting
def migrate(session: Session, print_sql: bool, schema_only: bool, yes: bool) -> None:
    """Create, upgrade or repair recrawl's own tables."""
    from scheduler.cli import operating

    operating.migrate(session, print_sql=print_sql or schema_only, is_schema_only=schema_only, is_confirmed=yes)


@recrawl.command(epilog=examples("RECRAWL_NOTIFY_URL=ntfys://ntfy.example/crawler recrawl notify"))
@reporting
def notify(session: Session) -> None:
    """Send a test message to each receiver in RECRAWL_NOTIFY_URL."""
    from scheduler.cli import notify

    notify.notify(session)


# Looking at the queue


@recrawl.command(epilog=examples("recrawl status", "recrawl status --check > /dev/null || echo unwell"))
@click.option("--check", "judge", is_flag=True, help="Exit 1 if no daemon is alive, or a job is failing or overdue.")
@reporting
def status(session: Session, judge: bool) -> int:
    """Show the daemons, the queue and each job."""
    from scheduler.cli import status

    return status.status(session, judge=judge)


@recrawl.command(epilog=examples("recrawl report", "recrawl report --since 30d --html report.html"))
@click.option("--since", metavar="TIME", default="7d", show_default=True, help="A duration, or an ISO time.")
@click.option("--html", "page", type=click.Path(path_type=Path), metavar="FILE", help="Write a page with charts.")
@reporting
def report(session: Session, since: str, page: Path | None) -> None:
    """Show what became of the releases."""
    from scheduler.cli import report

    report.report(session, since, page)


@recrawl.command(epilog=examples("recrawl history", "recrawl history --job reset --limit 100 --json"))
@click.option("--limit", type=_LIMIT, default=20, show_default=True, help="How many runs.")
@click.option("--job", metavar="JOB", help="Only this job's runs.")
@click.option("--since", metavar="TIME", help="Only runs since an ISO time, or in the last 3d, say.")
@reporting
def history(session: Session, limit: int, job: str | None, since: str | None) -> None:
    """List past runs, newest first.

    Runs that changed nothing are folded into one line. --json lists every run.
    """
    from scheduler.cli import history

    history.history(session, job, limit, since)


@recrawl.command(epilog=examples("recrawl hosts --limit 10", "recrawl hosts --csv > hosts.csv"))
@click.option("--limit", type=_LIMIT, metavar="N", help="How many hosts.  [default: 20 on a terminal, else all]")
@_csv_option
@reporting
def hosts(session: Session, limit: int | None, as_csv: bool) -> None:
    """List hosts, those with most skipped URLs first."""
    from scheduler.cli import listing

    listing.hosts(session, limit=limit, as_csv=as_csv)


@recrawl.command(
    epilog=examples("recrawl urls --host example.com", "recrawl urls --held parked --csv > parked.csv"),
)
@click.option("--held", type=click.Choice(REASONS, case_sensitive=False), help="Only URLs held for this reason.")
@_host_option(help="Only this host's URLs. It may be repeated.")
@click.option("--limit", type=_LIMIT, metavar="N", help="How many URLs.  [default: 20 on a terminal, else all]")
@_csv_option
@reporting
def urls(session: Session, held: Reason | None, hosts: Sequence["Host"], limit: int | None, as_csv: bool) -> None:
    """List skipped URLs, and what holds each back."""
    from scheduler.cli import listing

    listing.urls(session, reason=held, hosts=hosts, limit=limit, as_csv=as_csv)


@recrawl.command(epilog=examples("recrawl explain 'https://example.com/page?id=7'", "recrawl explain example.com"))
@click.argument("url", metavar="URL|HOST")
@reporting
def explain(session: Session, url: str) -> None:
    """Say why a URL is waiting, or tell a host's story.

    Give a URL exactly as it is stored.
    """
    from scheduler.cli import explain

    explain.explain(session, url)


# Changing single URLs and hosts


@recrawl.command(
    epilog=examples(
        "recrawl revive https://example.com/page",
        "recrawl revive --host example.com --since 3d",
        "recrawl revive --all --dry-run",
    )
)
@click.argument("named", metavar="[URL]...", nargs=-1)
@_host_option(help="This host's URLs. It may be repeated.")
@click.option("--since", metavar="TIME", help="URLs last released since an ISO time, or in the last 3d, say.")
@click.option("--all", "everything", is_flag=True, help="Every URL.")
@click.option("--dry-run", is_flag=True, help="Count them, and write nothing.")
@reporting
def revive(
    session: Session,
    named: tuple[str, ...],
    hosts: Sequence["Host"],
    since: str | None,
    everything: bool,
    dry_run: bool,
) -> None:
    """Forget URLs' past attempts.

    The next reset then releases them, even if they were parked.
    """
    from scheduler.cli import urls

    urls.revive(session, named, hosts=hosts, since=since, everything=everything, dry_run=dry_run)


@recrawl.command(epilog=examples("recrawl mark skipped 17 18", "recrawl mark skipped --host example.com"))
@click.argument("state", type=click.Choice(["visited", "skipped"]))
@click.argument("keys", metavar="[KEY]...", nargs=-1)
@_host_option(help="Take this host's pending URLs back to skipped. It may be repeated.")
@reporting
def mark(session: Session, state: str, keys: tuple[str, ...], hosts: Sequence["Host"]) -> None:
    """Set rows to visited or skipped, as the crawler would."""
    from scheduler.cli import urls

    urls.mark(session, state, keys, hosts)


@recrawl.group(epilog=examples("recrawl cooldown add example.com --for 2h", "recrawl cooldown list"))
@env_file_option
def cooldown() -> None:
    """Edit and list the cooldown list."""


@cooldown.command(epilog=examples("recrawl cooldown add example.com --for 2h"))
@click.argument("host", type=parse_host)
@click.option("--for", "duration", type=parse_duration, metavar="DURATION", required=True, help="Such as 2h.")
@reporting
def add(session: Session, host: "Host", duration: timedelta) -> None:
    """Hold a host's skipped URLs. It never shortens a cooldown."""
    from scheduler.cli import cooldowns

    cooldowns.add(session, host, duration)


@cooldown.command("list", epilog=examples("recrawl cooldown list"))
@reporting
def list_(session: Session) -> None:
    """List the hosts that are cooling, the soonest to end first."""
    from scheduler.cli import cooldowns

    cooldowns.list_(session)


@cooldown.command(epilog=examples("recrawl cooldown remove example.com"))
@click.argument("host", type=parse_host)
@reporting
def remove(session: Session, host: "Host") -> None:
    """End a host's cooldown now."""
    from scheduler.cli import cooldowns

    cooldowns.remove(session, host)
