"""cooldown add, list and remove."""

from datetime import timedelta

import click

from config.times import parse_duration, utc_now
from jobs.admin.cooldowns import add_cooldown, remove_cooldown
from jobs.queue.tables.cooldown_time import FOR_EVER
from jobs.queue.tables.cooldowns import CooldownTable
from jobs.queue.tables.hosts import Host
from scheduler.cli.connecting import connect
from scheduler.cli.options import (
    Group,
    env_file_option,
    examples,
    parse_host,
    reporting,
)
from scheduler.cli.session import Session
from scheduler.cli.terminal import Block, Table
from scheduler.cli.times import Times


@click.group(cls=Group, epilog=examples("recrawl cooldown add example.com --for 2h", "recrawl cooldown list"))
@env_file_option
def cooldown() -> None:
    """Edit and list the cooldown list."""


@cooldown.command(epilog=examples("recrawl cooldown add example.com --for 2h"))
@click.argument("host", type=parse_host)
@click.option("--for", "duration", type=parse_duration, metavar="DURATION", required=True, help="Such as 2h.")
@reporting
def add(session: Session, host: Host, duration: timedelta) -> None:
    """Hold a host's skipped URLs. It never shortens a cooldown."""
    listed, now = _open(session), utc_now()
    end = add_cooldown(listed, host, now + duration)
    how_long = "for ever" if end >= FOR_EVER else f"until {Times(session.zone, now).in_sentence(end)}"
    text = [f"{host} is cooling {how_long}.", "Its URLs that are already pending are not recalled."]
    session.show({"host": str(host), "until": end}, text)


@cooldown.command("list", epilog=examples("recrawl cooldown list"))
@reporting
def list_(session: Session) -> None:
    """List the hosts that are cooling, the soonest to end first."""
    listed, now = _open(session, writes=False), utc_now()
    listed.verify()
    ends = sorted((end, str(Host(*host))) for host, end in listed.active(now).ends.items())
    times = Times(session.zone, now)
    rows = [(host, "for ever" if end >= FOR_EVER else times.in_sentence(end)) for end, host in ends]
    text: Block = Table(["HOST", "UNTIL"], rows, wrapping=[0]) if rows else "No host is cooling."
    session.show({"cooldowns": [{"host": host, "until": end} for end, host in ends]}, [text])


@cooldown.command(epilog=examples("recrawl cooldown remove example.com"))
@click.argument("host", type=parse_host)
@reporting
def remove(session: Session, host: Host) -> None:
    """End a host's cooldown now."""
    rows = remove_cooldown(_open(session), host, utc_now())
    done = f"{host} is off the list. Its URLs return at the next reset, or now with `recrawl run reset --host {host}`."
    session.show({"host": str(host), "removed": rows}, [done if rows else f"{host} is not on the list."])


def _open(session: Session, *, writes: bool = True) -> CooldownTable:
    return connect(session, session.load(), writes=writes).assembly.cooldowns()
