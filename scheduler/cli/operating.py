"""pause and resume."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta

import click

from config.errors import UsageError
from config.times import format_duration, parse_duration, utc_now
from config.wording import counted
from jobs.admin.pausing import Coverage, coverage, site_of
from jobs.catalog import find_job
from jobs.errors import DatabaseError
from jobs.queue.ledger.hosts import pause_hosts, read_paused_hosts
from jobs.queue.tables.hosts import Host
from jobs.run.registry import set_pause
from jobs.state.job_states import UNTIL_RESUMED
from scheduler.cli.connecting import TO_FIND_URLS, Connected, connect
from scheduler.cli.options import (
    examples,
    host_option,
    reporting,
    subcommand,
)
from scheduler.cli.session import Session, stateful
from scheduler.cli.terminal import Verbatim
from scheduler.cli.times import Times

_HOSTS_NAMED = 5


@subcommand(epilog=examples("recrawl pause reset --for 2h", "recrawl pause --host example.com --host '*.example.com'"))
@click.argument("job", required=False)
@host_option(help="Hold this host's skipped URLs. It may be repeated.")
@click.option(
    "--for", "duration", type=parse_duration, metavar="DURATION", help="Such as 2h.  [default: until resumed]"
)
@reporting
def pause(session: Session, job: str | None, hosts: Sequence[Host], duration: timedelta | None) -> None:
    """Pause a job's scheduled runs, or a host, on all replicas."""
    _set_paused(session, job, hosts, is_paused=True, duration=duration)


@subcommand(epilog=examples("recrawl resume reset", "recrawl resume --host example.com"))
@click.argument("job", required=False)
@host_option(help="End this host's pause. It may be repeated.")
@reporting
def resume(session: Session, job: str | None, hosts: Sequence[Host]) -> None:
    """End the pause of a job or a host.

    A built-in job that missed a time then runs once, and so does one with `catch-up: on`.
    """
    _set_paused(session, job, hosts, is_paused=False)


def _set_paused(
    session: Session, job: str | None, hosts: Sequence[Host], *, is_paused: bool, duration: timedelta | None = None
) -> None:
    if bool(job) == bool(hosts):
        raise UsageError("Give either the name of a job, or --host.")
    connected = connect(session, stateful(session.load()), needs=TO_FIND_URLS if hosts and is_paused else ())
    now = utc_now()
    until = now + duration if duration else None
    stored = (until or UNTIL_RESUMED) if is_paused else None
    if job:
        find_job(connected.jobs, job)
        set_pause(connected.assembly.store.for_writing(), job, stored)
        data: dict[str, object] = {"job": job}
        subject, arguments = job, job
        more: list[str | Verbatim] = list(_consequences(connected, job)) if is_paused else []
    else:
        queue = connected.queue
        urls = queue.verified_urls()
        urls.reader()
        state = connected.assembly.store.for_writing()
        were_paused = read_paused_hosts(state, now, subdomains=False).ends
        pause_hosts(state, hosts, stored)
        covered = coverage(urls, queue.host_list(hosts))
        paused = read_paused_hosts(state, now, subdomains=queue.settings.cooldown_subdomains)
        others = [name for name, _ in covered.other_hosts.most_common() if Host(name) not in paused]
        data = {
            "hosts": list(map(str, hosts)),
            "pending": covered.pending,
            "skipped": covered.skipped,
            "other_hosts": others,
        }
        subject, arguments = " and ".join(map(str, hosts)), _host_options(map(str, hosts))
        if is_paused:
            more = list(_about_a_pause(covered, others, arguments, duration))
        else:
            subject = " and ".join(str(host) for host in hosts if host in were_paused) or "nothing"
            more = [f"{host} had no pause of its own." for host in hosts if host not in were_paused]
            more += [
                f"The pause of {entry} still covers {host}." for host in hosts if (entry := paused.entry_for(host))
            ]
    end = Times(session.zone, now).in_sentence(until) if until else f"`recrawl resume {arguments}`"
    news = f"Paused {subject} until {end}." if is_paused else f"Resumed {subject}."
    session.show(data | {"paused": is_paused, "paused_until": until}, [news, *more])


def _host_options(names: Iterable[str]) -> str:
    return " ".join(f"--host {shlex.quote(name)}" for name in names)


def _about_a_pause(
    covered: Coverage, other_hosts: Sequence[str], arguments: str, duration: timedelta | None
) -> Iterator[str | Verbatim]:
    yield f"That holds {counted(covered.skipped, 'skipped URL')}."
    yield f"The crawler may still fetch {counted(covered.pending, 'pending URL')}."
    if covered.pending:
        yield from ("To take those back too:", Verbatim(f"  recrawl mark skipped {arguments}"))
    if other_hosts:
        more = f" and {len(other_hosts) - _HOSTS_NAMED:,} more" if other_hosts[_HOSTS_NAMED:] else ""
        yield f"It does not cover {', '.join(other_hosts[:_HOSTS_NAMED])}{more}. To pause the whole site:"
        entries = sorted({name if name == site_of(name) else f"*.{site_of(name)}" for name in other_hosts})
        length = f" --for {format_duration(duration).replace(' ', '')}" if duration else ""
        yield Verbatim(f"  recrawl pause {_host_options(entries)}{length}")


def _consequences(connected: Connected, name: str) -> Iterator[str]:
    """What becomes of the other jobs on its tables while a job that changes rows is paused."""
    with suppress(DatabaseError):  # The pause is stored, whether or not this can be looked up.
        footprints = {
            job.name: job.footprint() for job in connected.jobs if job.name == name or not job.schedule.is_off
        }
        paused = footprints.pop(name)
        sharing = {other: each for other, each in footprints.items() if paused.changes_rows and each.overlaps(paused)}
        if held := [other for other, each in sharing.items() if each.is_cleanup]:
            yield f"Once it has missed a time, these clean-ups are left out until it succeeds: {', '.join(held)}."
        if going_on := [other for other, each in sharing.items() if each.changes_rows]:
            yield f"These jobs change the same table, and go on unless you pause them too: {', '.join(going_on)}."
