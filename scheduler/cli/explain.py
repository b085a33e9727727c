"""explain, for a URL or a host."""

import shlex
from collections.abc import Iterator
from dataclasses import asdict
from typing import assert_never

import click

from config.errors import UsageError
from config.times import utc_now
from config.wording import counted
from jobs.admin import single_urls
from jobs.admin.host_story import DAYS_TOLD, HostStory, host_story
from jobs.errors import NotFound
from jobs.queue.policy.rules import Reason
from jobs.queue.tables.cooldown_time import FOR_EVER
from jobs.queue.tables.hosts import host_of_entry
from scheduler.cli.connecting import TO_JUDGE_URLS, Connected, connect
from scheduler.cli.options import (
    examples,
    reporting,
    subcommand,
)
from scheduler.cli.report import error_blocks, host_json, outage_blocks, section
from scheduler.cli.session import Session
from scheduler.cli.terminal import Block, Cell, Table
from scheduler.cli.times import Times

_WHY_HELD: dict[Reason, str] = {
    "rule": "A rule says `release = false`.",
    "paused": "The host is paused. `recrawl resume --host` ends that.",
    "parked": "They have used up their attempts. `recrawl revive` gives them a fresh start.",
    "cooldown": "The host is cooling down.",
    "backoff": "They failed before, and wait for their next try.",
    "probing": "Each waits for its slot, unless the host's successes earn it a turn sooner.",
    "host_limit": "They wait for their turn under the host's cap.",
}
_SOONER: dict[Reason | None, str] = {
    None: "no other URL of its host gets ahead of it",
    "paused": "the host is resumed",
    "cooldown": "the cooldown is cleared",
    "backoff": "you revive it",
    "probing": "it is the probe, or if other rows of its host finish",
    "host_limit": "the host's other URLs finish",
}


@subcommand(epilog=examples("recrawl explain 'https://example.com/page?id=7'", "recrawl explain example.com"))
@click.argument("url", metavar="URL|HOST")
@reporting
def explain(session: Session, url: str) -> None:
    """Say why a URL is waiting, or tell a host's story.

    Give a URL exactly as it is stored.
    """
    connected, now = connect(session, session.load(), needs=TO_JUDGE_URLS), utc_now()
    times = Times(session.zone, now)
    try:  # first as a URL, because some tables store URLs without a scheme
        rows = single_urls.explain(connected.queue, url, now)
    except NotFound:
        if url.startswith("*."):
            raise UsageError(f"explain takes one host. For several, use `recrawl urls --host '{url}'`.") from None
        if "/" in url or not (host := host_of_entry(url)):
            raise
        story = host_story(connected.forecast(now, [host]), host.name)
        data = asdict(story)
        session.show(host_json(story.row) | {key: data[key] for key in data if key != "row"}, _story(story, times))
        return
    text = (line for row in rows for line in _explained(row, connected, times))
    session.show({"url": url, "rows": list(map(asdict, rows))}, text)


def _explained(row: single_urls.Explanation, connected: Connected, times: Times) -> Iterator[str]:
    settings = connected.config.settings
    if row.reason:
        first, *more = _why_it_is_held(row, row.reason, times)
        yield from (f"Row {row.key} {first}", *more)
    else:
        nothing = "nothing in this shell's settings" if connected.drift else "nothing"
        state = {
            "pending": "is pending: it is the crawler's turn.",
            "visited": "is finished, and is not released again.",
            "other": "has a status that recrawl leaves alone.",
            "excluded": "is skipped, but RECRAWL_URLS_WHERE leaves it out.",
            "skipped": f"is skipped, and {nothing} holds it.",
        }[row.state]
        yield f"Row {row.key} {state}"
    if row.state == "other":
        yield "A reset releases only rows whose status is in RECRAWL_URLS_STATUS_SKIPPED."
        yield "If this one is stuck in progress, an SQL job can rescue it."
    if row.failures and row.last_released_at:
        last = times.in_sentence(row.last_released_at)
        yield f"It has failed again after {counted(row.failures, 'release')}, the last at {last}."
    if row.silent_since:
        yield f"No row of {row.host} has finished since {times.in_sentence(row.silent_since)}."
    if row.error and settings.has_errors:
        yield f"Its error is: {row.error}"
    yield from (f"The rule at line {line} of {settings.retry_rules} applies." for line in row.rules)
    if row.next_release_at:
        is_next = row.next_release_at == settings.reset_schedule.next_after(times.now)
        sooner = "" if is_next else f", and sooner if {_SOONER[row.reason]}"
        if sooner and row.reason == "backoff" and row.next_slot_at:
            sooner += ", or if other rows of its host finish"
        yield f"It is released at {times.in_sentence(row.next_release_at)} at the latest{sooner}."
        if row.reason in ("backoff", "probing") and row.host:
            yield f"To release the host's URLs now: recrawl run reset --force --host {shlex.quote(row.host)}"
    elif row.state == "skipped" and settings.reset_schedule.is_off:
        yield "No reset is scheduled, because RECRAWL_RESET_SCHEDULE is off."
    if row.state == "skipped" and row.reason not in ("rule", "parked") and connected.lacks_a_daemon:
        yield "No daemon is alive, so nothing will release it until one is started, or you run `recrawl run reset`."


def _why_it_is_held(row: single_urls.Explanation, reason: Reason, times: Times) -> list[str]:
    until, host = "", shlex.quote(row.held_as or "")
    if row.until:
        until = " for ever" if row.until >= FOR_EVER else f" until {times.in_sentence(row.until)}"
    match reason:
        case "rule":
            return ["is held by a rule that says `release = false`."]
        case "paused":
            return [f"is held, because {row.held_as} is paused{until}.", f"To end that: recrawl resume --host {host}"]
        case "parked":
            return [
                "is parked: it has used up its attempts.",
                "`recrawl revive URL` gives it a fresh start. If the table has been filled anew since those attempts, "
                "use `recrawl revive --all`.",
            ]
        case "cooldown":
            return [f"is held by a cooldown on {row.held_as}. It must wait{until}."]
        case "backoff":
            return [f"is held by backoff{until}."]
        case "probing":
            return ["waits for its slot."]
        case "host_limit":
            return [
                f"waits for its turn: a reset releases at most {counted(row.max_per_host or 0, 'URL')} of {row.host}."
            ]
    assert_never(reason)


def _story(story: HostStory, times: Times) -> Iterator[Block]:
    host = story.row
    if host.silent_since:
        yield f"No row of {host.host} has finished since {times.in_sentence(host.silent_since)}."
    if host.next_probe_at:
        yield f"Its next probe is at {times.in_sentence(host.next_probe_at)}, if a URL is due then."
    if host.finished or host.failed_again:
        yield f"Of its releases so far, {host.finished:,} finished and {host.failed_again:,} failed again."
    yield from (f"The rule at line {line} applies." for line in story.rules)
    free = host.skipped - sum(story.held.values())
    backlog = f"{counted(host.skipped, 'skipped URL')}, of which a reset would now release {free:,}"
    yield f"{host.host} has {backlog if host.skipped else 'no skipped URL'}."
    held: list[list[Cell]] = [
        [story.held[reason], reason, why] for reason, why in _WHY_HELD.items() if story.held[reason]
    ]
    if held:
        yield from section("Why the others wait", Table(None, held))
    if story.days:
        rows: list[list[Cell]] = [[str(day.day), day.finished, day.failed_again] for day in story.days]
        yield from section(f"The last {DAYS_TOLD} days (UTC)", Table(["DAY", "FINISHED", "FAILED AGAIN"], rows))
    if story.outages:
        yield from section("Times in which no row finished", *outage_blocks(story.outages, times))
    yield from error_blocks(story.errors)
