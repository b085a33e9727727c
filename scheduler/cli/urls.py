"""revive and mark: the commands that change single URLs."""

from collections.abc import Sequence
from contextlib import nullcontext

import click

from config.errors import UsageError
from config.times import utc_now
from config.wording import counted
from jobs.admin import single_urls
from jobs.admin.mark import MarkJob, Status
from jobs.errors import NotFound
from jobs.queue.tables.hosts import Host
from jobs.result import Failure
from jobs.run.listener import Listener, Listeners
from scheduler.cli.connecting import TO_FIND_URLS, connect
from scheduler.cli.options import (
    examples,
    host_option,
    reporting,
    subcommand,
)
from scheduler.cli.session import Session, stateful
from scheduler.cli.times import past_time
from scheduler.cli.watching import MOST_ROWS_UNASKED, Interruption, progress_bar

_KEYS_NAMED = 10  # in an error


@subcommand(
    epilog=examples(
        "recrawl revive https://example.com/page",
        "recrawl revive --host example.com --since 3d",
        "recrawl revive --all --dry-run",
    )
)
@click.argument("named", metavar="[URL]...", nargs=-1)
@host_option(help="This host's URLs. It may be repeated.")
@click.option("--since", metavar="TIME", help="URLs last released since an ISO time, or in the last 3d, say.")
@click.option("--all", "everything", is_flag=True, help="Every URL.")
@click.option("--dry-run", is_flag=True, help="Count them, and write nothing.")
@reporting
def revive(
    session: Session,
    named: tuple[str, ...],
    hosts: Sequence[Host],
    since: str | None,
    everything: bool,
    dry_run: bool,
) -> None:
    """Forget URLs' past attempts.

    They are then neither parked nor in backoff. Under `auto` they still wait for their slots, unless you run
    `recrawl run reset --force`.
    """
    if bool(named) + bool(hosts or since) + everything != 1:
        raise UsageError("Say which URLs to revive: URL..., or --host and/or --since, or --all.")
    connected = connect(session, stateful(session.load()), writes=not dry_run, needs=TO_FIND_URLS)
    start, scope = past_time(since, session.zone, utc_now()) if since else None, connected.queue.host_list(hosts)
    count = single_urls.revive(connected.queue, named=named, hosts=scope, since=start, dry_run=dry_run)
    line = f"The attempts of {counted(count, 'URL')} {'would be' if dry_run else 'are'} forgotten."
    session.show({"revived": count, "dry_run": dry_run}, [f"{line} No status has changed."])


@subcommand(
    epilog=examples(
        "recrawl mark skipped 17 18",
        "recrawl mark skipped --host example.com",
        "recrawl mark skipped --where \"last_error = 'bug'\" --dry-run",
    )
)
@click.argument("state", type=click.Choice(["visited", "skipped"]))
@click.argument("keys", metavar="[KEY]...", nargs=-1)
@host_option(help="Take this host's pending URLs back to skipped. It may be repeated.")
@click.option("--where", "condition", metavar="SQL", help="The rows that meet this condition.")
@click.option("--dry-run", is_flag=True, help="Count them, and write nothing.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@reporting
def mark(
    session: Session,
    state: Status,
    keys: tuple[str, ...],
    hosts: Sequence[Host],
    condition: str | None,
    dry_run: bool,
    yes: bool,
) -> int:
    """Set rows to visited or skipped, as the crawler would.

    To have rows fetched again, mark them skipped, and then run the reset.
    """
    if bool(keys) + bool(hosts) + (condition is not None) != 1 or (hosts and state != "skipped"):
        raise UsageError("Say which rows to mark: KEY..., or --where, or `skipped` with --host.")
    config = session.load(own_signals=True)
    interruption = Interruption(config.settings.stop_timeout.total_seconds())
    connected = connect(session, config, writes=not dry_run, needs=TO_FIND_URLS)
    queue = connected.queue
    if condition is not None:
        job = MarkJob.by_condition(queue, state, condition)
    else:
        job = MarkJob.by_hosts(queue, queue.host_list(hosts)) if hosts else MarkJob.by_keys(queue, state, keys)

    total = job.rows_to_do() if session.is_watched else None
    if total and total > MOST_ROWS_UNASKED and session.can_ask and not yes and not dry_run:
        interruption.confirm(session, f"Mark {counted(total, 'row')} {state}?", otherwise="No row was marked.")
    with progress_bar(job.name, total) if session.is_watched else nullcontext(Listener()) as listener:
        run = connected.assembly.runner(Listeners(listener), interruption.stop).run_unrecorded(job, is_dry_run=dry_run)

    error = run.error or (Failure.of(_not_found(job.missing)) if job.missing else None)
    data = {
        "state": state,
        "dry_run": dry_run,
        "rows_affected": run.counts.rows_affected,
        "rows_locked": run.last_try.rows_locked,
        "missing": job.missing,
        "error": error and {"code": error.code, "message": error.message},
    }
    session.show(data, [f"{counted(run.counts.rows_affected, 'row')} {'would be ' * dry_run}marked {state}."])
    if error:
        session.remark("error", error.message)
        return interruption.exit_status or error.exit_status
    return 0


def _not_found(keys: Sequence[str]) -> NotFound:
    more = f", or {len(keys) - _KEYS_NAMED:,} more of the keys" if keys[_KEYS_NAMED:] else ""
    return NotFound(f"No row has the key {', '.join(keys[:_KEYS_NAMED])}{more}.")
