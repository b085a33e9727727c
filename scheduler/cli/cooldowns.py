"""cooldown add, list and remove."""

from datetime import timedelta

from config.times import utc_now
from jobs.admin.cooldowns import add_cooldown, remove_cooldown
from jobs.queue.tables.cooldown_time import FOR_EVER
from jobs.queue.tables.cooldowns import CooldownTable
from jobs.queue.tables.hosts import Host
from scheduler.cli.connecting import connect
from scheduler.cli.session import Session
from scheduler.cli.terminal import Block, Table
from scheduler.cli.times import Times


def add(session: Session, host: Host, duration: timedelta) -> None:
    listed, now = _open(session), utc_now()
    end = add_cooldown(listed, host, now + duration)
    how_long = "for ever" if end >= FOR_EVER else f"until {Times(session.zone, now).in_sentence(end)}"
    text = [f"{host} is cooling {how_long}.", "Its URLs that are already pending are not recalled."]
    session.show({"host": str(host), "until": end}, text)


def list_(session: Session) -> None:
    listed, now = _open(session, writes=False), utc_now()
    listed.verify()
    ends = sorted((end, str(Host(*host))) for host, end in listed.active(now).ends.items())
    times = Times(session.zone, now)
    rows = [(host, "for ever" if end >= FOR_EVER else times.in_sentence(end)) for end, host in ends]
    text: Block = Table(["HOST", "UNTIL"], rows, wrapping=[0]) if rows else "No host is cooling."
    session.show({"cooldowns": [{"host": host, "until": end} for end, host in ends]}, [text])


def remove(session: Session, host: Host) -> None:
    rows = remove_cooldown(_open(session), host, utc_now())
    done = f"{host} is off the list. Its URLs return at the next reset, or now with `recrawl run reset --host {host}`."
    session.show({"host": str(host), "removed": rows}, [done if rows else f"{host} is not on the list."])


def _open(session: Session, *, writes: bool = True) -> CooldownTable:
    return connect(session, session.load(), writes=writes).assembly.cooldowns()
