"""explain, for a URL or a host."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import assert_never

from config.times import utc_now
from config.wording import counted
from jobs.admin import single_urls
from jobs.admin.host_story import DAYS_TOLD, HostStory, host_story
from jobs.errors import NotFound
from jobs.queue.policy.decision import Reason
from jobs.queue.tables.cooldown_time import FOR_EVER
from jobs.queue.tables.hosts import host_of_entry
from scheduler.cli.connecting import Connected, connect_as_the_daemon
from scheduler.cli.report import error_blocks, outage_blocks, section
from scheduler.cli.session import Session
from scheduler.cli.terminal import Block, Cell, Table
from scheduler.cli.times import Times

_WHY_HELD: dict[Reason, str] = {
    "rule": "A rule says `release = false`.",
    "parked": "They have used up their attempts. `recrawl revive` gives them a fresh start.",
    "cooldown": "The host is cooling down.",
    "backoff": "They failed before, and wait for their next try.",
    "probing": "The host gets more only as those that it has got finish.",
    "host_limit": "They wait for their turn under the host's limit.",
}


def explain(session: Session, url: str) -> None:
    connected, now = connect_as_the_daemon(session, session.load()), utc_now()
    forecast, times = connected.forecast(now), Times(session.zone, now)
    try:
        rows = single_urls.explain(forecast, url)  # first, because some tables store URLs without a scheme
    except NotFound:
        if "/" in url or not (host := host_of_entry(url)):
            raise
        if not (story := host_story(forecast, host.name)):
            raise NotFound(
                f"{host.name} has no skipped URL and no known release. `recrawl hosts` lists those that have."
            ) from None
        session.show(asdict(story), _story(story, times))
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
            "pending": "is pending: it is the crawler's turn. A cooldown does not recall it.",
            "visited": "is finished, and is not released again.",
            "other": "has a status that recrawl leaves alone.",
            "excluded": "is skipped, but RECRAWL_URLS_WHERE leaves it out.",
            "skipped": f"is skipped, and {nothing} holds it.",
        }[row.state]
        yield f"Row {row.key} {state}"
    if row.state == "other":
        yield "A reset releases only rows whose status is in RECRAWL_URLS_STATUS_SKIPPED."
        yield "If this one is stuck in progress, an SQL job can rescue it."
    if settings.retry_probe and row.host_state == "down" and row.reason not in (None, "probing"):
        yield f"{row.host} seems down, so once this hold ends, the URL may be held for probing."
    if row.attempts and row.last_released_at:
        last = times.in_sentence(row.last_released_at)
        yield f"It has used {counted(row.attempts, 'attempt')}. Its last release was at {last}."
    elif row.last_released_at and row.state == "skipped":
        yield f"Its release at {times.in_sentence(row.last_released_at)} does not count against it."
    if row.error and settings.has_errors:
        yield f"Its error is: {row.error}"
    if row.learned_limit:
        yield f"The learned limit of {row.host} is {counted(row.learned_limit, 'URL')} at a time."
    yield from (f"The rule at line {line} of {settings.retry_rules} applies." for line in row.rules)
    if row.next_release_at:
        yield f"The first run that can release it is at {times.in_sentence(row.next_release_at)}."
    elif row.state == "skipped" and settings.reset_schedule.is_off:
        yield "No reset is scheduled, because RECRAWL_RESET_SCHEDULE is off."
    if row.state == "skipped" and row.reason not in ("rule", "parked") and connected.lacks_a_daemon:
        yield "No daemon is alive, so nothing will release it until one is started, or you run `recrawl run reset`."


def _why_it_is_held(row: single_urls.Explanation, reason: Reason, times: Times) -> list[str]:
    until = ""
    if row.until:
        until = " for ever" if row.until >= FOR_EVER else f" until {times.in_sentence(row.until)}"
    match reason:
        case "rule":
            return ["is held by a rule that says `release = false`."]
        case "parked":
            return [
                "is parked: it has used up its attempts.",
                "`recrawl revive URL` gives it a fresh start. If the table has been filled anew since those attempts, "
                "use `recrawl revive --all`.",
            ]
        case "cooldown":
            return [f"is held by a cooldown on {row.host}. It must wait{until}."]
        case "backoff":
            return [
                f"is held by backoff{until}.",
                "A wait ends a little early, so that it misses no run. `recrawl revive URL` ends it now.",
            ]
        case "probing":
            return list(_why_it_waits_for_a_probe(row, until))
        case "host_limit":
            most = counted(min(filter(None, (row.max_per_host, row.learned_limit)), default=0), "URL")
            return [f"waits for its turn: a reset releases at most {most} of {row.host}."]
    assert_never(reason)


def _why_it_waits_for_a_probe(row: single_urls.Explanation, until: str) -> Iterator[str]:
    if row.host_state == "down":
        yield f"is held for probing: {row.host} seems down, and gets one URL at a time until one finishes."
    elif row.host_state == "up":
        yield f"is held for probing: {row.host} has answered, and gets a few URLs for each one that finishes."
    else:
        yield f"is held for probing: {row.host} gets one URL first, to show that it answers."
    if row.host_awaits_crawler:
        yield "The crawler has yet to fetch what was last released. Once a URL finishes, the next reset releases more."
    elif until:
        yield f"The next probe is not due{until}."
    else:
        yield "Other URLs of this host go first."
    yield f"To skip the probing: recrawl run reset --host {row.host}"


def _story(story: HostStory, times: Times) -> Iterator[Block]:
    if story.down_since:
        yield f"{story.host} has seemed down since {times.in_sentence(story.down_since)}."
    elif story.state == "up":
        yield f"{story.host} is up."
    else:
        yield f"No released URL of {story.host} is known to have finished."
    if story.next_probe_at:
        yield f"Its next probe is at {times.in_sentence(story.next_probe_at)}."
    if story.learned_limit:
        yield f"Its learned limit is {counted(story.learned_limit, 'URL')} at a time: when it got more, they failed."
    if story.finished or story.failed_again:
        yield f"Of its releases so far, {story.finished} finished and {story.failed_again} failed again."
    yield from (f"The rule at line {line} applies." for line in story.rules)
    free = story.skipped - sum(story.held.values())
    yield f"It has {counted(story.skipped, 'skipped URL')}, of which a reset would now release {free}."
    held: list[list[Cell]] = [
        [story.held[reason], reason, why] for reason, why in _WHY_HELD.items() if story.held[reason]
    ]
    if held:
        yield from section("Why the others wait", Table(None, held))
    if story.days:
        rows: list[list[Cell]] = [[str(day.day), day.finished, day.failed_again] for day in story.days]
        yield from section(f"The last {DAYS_TOLD} days (UTC)", Table(["DAY", "FINISHED", "FAILED AGAIN"], rows))
    if story.outages:
        yield from section("Outages", *outage_blocks(story.outages, times))
    yield from error_blocks(story.errors)
