"""report, and explain for a host."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from config.errors import UsageError
from config.times import format_duration, utc_now
from config.wording import counted
from jobs.admin.host_story import DAYS_TOLD, HostStory
from jobs.queue.policy.decision import Reason
from jobs.report import summary
from jobs.report.review import days_of, review
from jobs.report.rows import ErrorRow, OutageRow, Review
from scheduler.cli.connecting import connect_as_the_daemon
from scheduler.cli.session import Json, Session, stateful
from scheduler.cli.terminal import FAINT, Block, Cell, Table, Verbatim, styled
from scheduler.cli.times import Times, past_time

_WHY_HELD: dict[Reason, str] = {
    "rule": "A rule says `release = false`.",
    "parked": "They have used up their attempts. `recrawl revive` gives them a fresh start.",
    "cooldown": "The host is cooling down.",
    "backoff": "They failed before, and wait for their next try.",
    "probing": "The host gets more only as those that it has got finish.",
    "host_limit": "They wait for their turn under the host's limit.",
}


def report(session: Session, since: str, page: Path | None) -> None:
    connected, now = connect_as_the_daemon(session, stateful(session.load())), utc_now()
    days = days_of(past_time(since, session.zone, now), now)
    found = review(connected.assembly, connected.config.retry_rules, days, now)
    if page:
        write_page(found, page)
    session.show(_json(found), [f"The report is in {page}."] if page else _text(found, Times(session.zone, now)))


def write_page(found: Review, path: Path) -> None:
    from scheduler.page.render import render  # the daemon has no use for Jinja and pygal

    try:
        path.write_text(render(found), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"--html: cannot write {path}: {error.strerror}. Give another path.") from None


def _json(found: Review) -> Json:
    data = asdict(found)
    del data["timeline"]
    return {**data.pop("period"), **data}


def _text(found: Review, times: Times) -> Iterator[Block]:
    yield styled(f"{found.queue}: {summary.title(found)}", "bold")
    yield from ("", *summary.sentences(found))
    for advice in found.advice:
        yield from _section("Advice", advice.message, *map(Verbatim, advice.paste.splitlines()))
    if not found.period.is_empty:
        rows: list[list[Cell]] = [
            [str(day.day), day.released, day.finished, day.failed_again, day.skipped] for day in found.days
        ]
        yield from _section("Days", _table(found, ["DAY", "RELEASED", "FINISHED", "FAILED AGAIN", "BACKLOG"], rows))
    if found.hosts:
        header = ["HOST", "SKIPPED NOW", "FINISHED", "FAILED AGAIN", "STATE", "LIMIT"]
        hosts: list[list[Cell]] = [
            [each.host, each.skipped, each.finished, each.failed_again, each.state, each.learned_limit]
            for each in found.hosts
        ]
        hint = styled("`recrawl explain HOST` says more of one.", FAINT)
        yield from _section("Hosts, the worst first", _table(found, header, hosts), hint)
    if found.outages:
        counts = (
            f"{found.period.outages_began} began, and {found.period.outages_ended} ended. The last of each host above:"
        )
        yield from _section("Outages", counts, *_outages(found.outages, times))
    yield from _errors(found.errors)
    if found.jobs:
        jobs: list[list[Cell]] = [[job.job, job.runs, job.failures, job.rows] for job in found.jobs]
        yield from _section("Jobs", Table(["JOB", "RUNS", "FAILURES", "ROWS"], jobs, wrapping=[0]))


def _table(found: Review, header: Sequence[str], rows: Sequence[Sequence[Cell]]) -> Table:
    """Without tracking, the columns that need it are left out."""
    hidden = () if found.tracks_retries else ("FINISHED", "FAILED AGAIN", "STATE", "LIMIT")
    places = [place for place, name in enumerate(header) if name not in hidden]
    return Table([header[place] for place in places], [[row[place] for place in places] for row in rows], wrapping=[0])


def story_text(story: HostStory, times: Times) -> Iterator[Block]:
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
        yield from _section("Why the others wait", Table(None, held))
    if story.days:
        rows: list[list[Cell]] = [[str(day.day), day.finished, day.failed_again] for day in story.days]
        yield from _section(f"The last {DAYS_TOLD} days (UTC)", Table(["DAY", "FINISHED", "FAILED AGAIN"], rows))
    if story.outages:
        yield from _section("Outages", *_outages(story.outages, times))
    yield from _errors(story.errors)


def _outages(outages: Sequence[OutageRow], times: Times) -> list[Block]:
    rows: list[list[Cell]] = [
        [
            each.host,
            times.cell(each.began_at, separator="  "),
            format_duration(each.ended_at - each.began_at) if each.ended_at else "still down",
        ]
        for each in outages
    ]
    return [Table(["HOST", "BEGAN", "LASTED"], rows, wrapping=[0]), *times.footnote()]


def _errors(errors: Sequence[ErrorRow]) -> list[Block]:
    table = Table(["URLS", "ERROR"], [(each.skipped, each.kind) for each in errors])
    return _section("Errors of the URLs that are skipped now", table) if errors else []


def _section(heading: str, *blocks: Block) -> list[Block]:
    return ["", styled(heading, "bold"), *blocks]
