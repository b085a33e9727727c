"""revive and mark: the commands that change single URLs."""

from collections.abc import Sequence

import click

from config.errors import UsageError
from config.times import utc_now
from config.wording import counted
from jobs.admin import single_urls
from jobs.errors import NotFound
from jobs.queue.tables.hosts import Host
from scheduler.cli.connecting import TO_FIND_URLS, connect
from scheduler.cli.options import (
    examples,
    host_option,
    reporting,
    subcommand,
)
from scheduler.cli.session import Session, error_json, stateful
from scheduler.cli.times import past_time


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

    The next reset then releases them, even if they were parked.
    """
    if bool(named) + bool(hosts or since) + everything != 1:
        raise UsageError("Say which URLs to revive: URL..., or --host and/or --since, or --all.")
    connected = connect(session, stateful(session.load()), writes=not dry_run, needs=TO_FIND_URLS)
    start, scope = past_time(since, session.zone, utc_now()) if since else None, connected.queue.host_list(hosts)
    count = single_urls.revive(connected.assembly, named=named, hosts=scope, since=start, dry_run=dry_run)
    line = f"The attempts of {counted(count, 'URL')} {'would be' if dry_run else 'are'} forgotten."
    session.show({"revived": count, "dry_run": dry_run}, [f"{line} No status has changed."])


@subcommand(epilog=examples("recrawl mark skipped 17 18", "recrawl mark skipped --host example.com"))
@click.argument("state", type=click.Choice(["visited", "skipped"]))
@click.argument("keys", metavar="[KEY]...", nargs=-1)
@host_option(help="Take this host's pending URLs back to skipped. It may be repeated.")
@reporting
def mark(session: Session, state: str, keys: tuple[str, ...], hosts: Sequence[Host]) -> None:
    """Set rows to visited or skipped, as the crawler would."""
    if bool(keys) == bool(hosts) or (hosts and state != "skipped"):
        raise UsageError("Give either the keys of rows, or `skipped` with --host.")
    connected = connect(session, session.load(), writes=True, needs=TO_FIND_URLS)
    if hosts:
        rows = single_urls.take_back(connected.assembly.urls(), connected.queue.host_list(hosts))
        missing: Sequence[str] = []
    else:
        rows, missing = single_urls.mark(connected.assembly.urls(), state, keys)
    data = {"state": state, "rows_affected": rows, "missing": missing}
    if missing:
        session.on_failure = lambda error: data | {"error": error_json(error)}
        raise NotFound(f"No row has the key {', '.join(missing)}. {counted(rows, 'other row')} marked {state}.")
    session.show(data | {"error": None}, [f"{counted(rows, 'row')} marked {state}."])
