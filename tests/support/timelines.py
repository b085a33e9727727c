"""Crontabs and faults that are drawn at random, played under the product's `plan` and under cron. Times are minutes.

Rows come in all the time. A saver, such as the reset or an archive, makes safe those that have come so far, and a
destroyer, such as a purge, takes the others. Under cron each job takes effect at once, in the order of the file.
"""

import random
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta

from jobs.db.footprint import Footprint
from jobs.result import Failure, Run
from jobs.run import plan
from jobs.state import transitions
from jobs.state.leases import Holder
from jobs.state.snapshot import Definition, JobState, Snapshot

START, DAY = datetime(2027, 1, 4, tzinfo=UTC), 1440
GRACE, LONGEST_WAIT = 5, 60


def at(minute):
    return START + timedelta(minutes=minute)


def minute_of(time):
    return round((time - START) / timedelta(minutes=1))


@dataclass(frozen=True)
class Line:
    name: str
    role: str  # reset, retry, archive, purge, prune, retire, select or rescue
    tables: tuple
    first: int = 0
    every: int = DAY
    after: str | None = None
    takes: int = 1
    is_batched: bool = False
    catch_up: bool | None = None
    retry_wait: int = 1  # between the tries at a run that has met a locked row

    @property
    def when(self):
        if self.after:
            return f"@after {self.after}"
        return {DAY: f"{self.first % 60} {self.first // 60} * * *", 60: f"{self.first} * * * *", 5: "*/5 * * * *"}[
            self.every
        ]

    @property
    def stream(self):
        """The rows that it saves or destroys."""
        return self.tables[0], "finished" if self.role in ("archive", "prune") else "skipped"

    @property
    def saves(self):
        return self.role in ("reset", "retry", "archive")

    @property
    def destroys(self):
        return self.role in ("purge", "prune", "retire")

    def times(self, end):
        return [] if self.after else list(range(self.first or self.every, end, self.every))


@dataclass
class Timeline:
    lines: list
    end: int
    down: list = field(default_factory=lambda: [[], []])  # spans, for each replica
    restarts: list = field(default_factory=list)
    throttled: list = field(default_factory=list)
    paused: dict = field(default_factory=dict)  # a span, by job
    broken: dict = field(default_factory=dict)
    locked: dict = field(default_factory=dict)  # a span in which the job's tries end as partial
    edits: list = field(default_factory=list)  # a minute and a job, whose schedule gets other times in later weeks
    jumps: list = field(default_factory=list)  # a minute, and by how much the clock is ahead for a moment then

    def is_down(self, minute):
        return all(within(spans, minute) for spans in self.down)


def within(spans, minute):
    return any(start <= minute < end for start, end in spans)


def draw(seed, *, faults=("down", "restart", "throttle", "pause", "broken", "locked", "edit"), days=3):
    chance = random.Random(seed)
    timeline = Timeline(_draw_lines(chance), days * DAY)
    if chance.random() < 0.5:
        timeline.down[1] = [(0, timeline.end + 1)]  # There is only one replica.
    times = [time for line in timeline.lines if line.every == DAY for time in line.times(timeline.end)] or [DAY]
    for _ in range(chance.randint(1, 5) if faults else 0):
        # A fault begins or ends near a job's own minute, or it would meet nothing.
        edge, length = (
            chance.choice(times) + chance.choice([-1, 0, 1, 2, 4, 7, 30]),
            chance.choice([3, 20, 90, 480, 1200]),
        )
        span, name = chance.choice([(edge, edge + length), (edge - length, edge)]), chance.choice(timeline.lines).name
        span = (max(span[0], 1), max(span[1], 1))
        match chance.choice(faults):
            case "down":
                for spans in chance.choice([timeline.down, timeline.down, timeline.down[:1]]):
                    spans.append(span)
            case "restart":
                timeline.restarts.append(edge)
            case "throttle":
                timeline.throttled.append((span[0], min(span[1], span[0] + 480)))
            case "pause":
                timeline.paused[name] = span
            case "broken":
                timeline.broken[name] = span
            case "locked":
                timeline.locked[name] = span
            case "edit":
                timeline.edits.append((max(edge, 1), name))
            case "jump":
                timeline.jumps.append((max(edge, 1), chance.choice([DAY // 2, DAY, DAY + 7])))
    return timeline


def _draw_lines(chance):
    def later(line):
        return (line.first + chance.choice([0, 1, 5, 60, 300, 1080])) % DAY

    def add(role, tables, *, is_batched=False, takes=(1, 2, 10), **more):
        name = role if role == "reset" else f"{role}-{tables[0]}"
        takes = chance.choice(takes) * (2 if is_batched else 1)
        wait = chance.choice([1, 5, 360]) if more.get("catch_up") and role != "reset" else 1
        lines.append(Line(name, role, tables, is_batched=is_batched, takes=takes, retry_wait=wait, **more))
        return lines[-1]

    def sometimes(value):
        return value if chance.random() < 0.15 else None

    lines = []
    for table in ("urls", "pages")[: chance.choice([1, 1, 2])]:
        is_hourly, is_built_in = chance.random() < 0.3, table == "urls"
        saver = add(
            "reset" if is_built_in else "retry",
            (table,),
            first=chance.randrange(60 if is_hourly else DAY),
            every=60 if is_hourly else DAY,
            is_batched=True,
            catch_up=is_built_in or chance.choice([True, None]),
        )
        if chance.random() < 0.6:
            add("purge", (table,), first=later(saver), is_batched=chance.random() < 0.5, catch_up=sometimes(True))
        # No rule can tell that an UPDATE destroys, so the job before it must be one that is made up.
        if saver.catch_up and chance.random() < 0.4:
            add("retire", (table,), first=later(saver), is_batched=chance.random() < 0.5)
        if chance.random() < 0.5:
            timing = {"first": later(saver), "after": sometimes(saver.name), "catch_up": sometimes(True)}
            archive = add("archive", (table, "archive"), takes=(1, 10, 40, 90), **timing)
            # The clock says nothing of when a job with `@after` has ended.
            after = archive.name if archive.after else sometimes(archive.name)
            add("prune", (table,), first=later(archive), after=after, is_batched=chance.random() < 0.5)
        if chance.random() < 0.4:
            add("select", chance.choice([(table,), (table, "urls")]), first=later(saver), takes=(1, 10, 90))
        if chance.random() < 0.05:
            add("rescue", (table,), every=5, takes=(1,))
    return lines


@dataclass
class Played:
    """One run, as our tables would have it."""

    line: Line
    time: int  # the last that it stands for
    state: str = "running"
    began: int | None = None
    last_try: int | None = None
    ended: int | None = None
    work_left: int = 0
    replica: int | None = None
    next_try: int | None = None  # once it has been partial. Later tries only come back to the locked row.
    is_early: bool = False  # The clock was ahead.
    jobs_ahead: int = 0  # that were waiting or running at its time


class Daemons:
    """Does with the plan's decisions what `jobs/run/run_queue.py` does, in memory."""

    def __init__(self, timeline, seed=0):
        self.timeline, self.runs, self._chance = timeline, [], random.Random(seed)
        self._lines = {line.name: line for line in timeline.lines}
        self._jobs = {line.name: _new_job(line, rank) for rank, line in enumerate(timeline.lines)}
        self._open = {}  # each job's run that has begun, and is not over
        self._jobs_ahead = {}  # by job and time

    def play(self):
        timeline = self.timeline
        spans = [*timeline.down[0], *timeline.down[1], *timeline.paused.values()]
        events = {time for line in timeline.lines for time in line.times(timeline.end)}
        events |= {edge for span in spans for edge in span} | {minute for minute, _ in timeline.edits + timeline.jumps}
        for now in range(timeline.end):
            if now in events or self._open or any(job.waiting for job in self._jobs.values()):
                self._minute(now)
        return self.runs

    def _minute(self, now):
        for name, job in self._jobs.items():
            span = self.timeline.paused.get(name)
            if (until := at(span[1]) if span and within([span], now) else None) != job.paused_until:
                self._jobs[name] = replace(job, paused_until=until)
        for run in [run for run in self._open.values() if run.state == "running"]:
            self._work(run, now)
        replicas = [number for number, spans in enumerate(self.timeline.down) if not within(spans, now)]
        for name in [name for minute, name in self.timeline.edits if minute == now and replicas]:
            self._edit(name, now)
        for ahead in [ahead for minute, ahead in self.timeline.jumps if minute == now and replicas]:
            self._jump(replicas[0], now, ahead)
        while replicas and self._look(self._chance.choice(replicas), now):
            pass

    def _edit(self, name, now):
        job = self._jobs[name]
        if not job.schedule.after:
            edited = replace(job.definition, when=job.definition.when.removesuffix("* * *") + "1-20 * *")
            if edited.when.count(" ") == 4:
                self._jobs[name] = _registered(replace(job, definition=edited), now - 1, now)

    def _jump(self, replica, now, ahead):
        """The clock is ahead for a moment, in which runs start, and those with nothing to do end."""
        earlier, jobs_ahead = len(self.runs), dict(self._jobs_ahead)
        while self._look(replica, now + ahead):
            for run in [run for run in self.runs[earlier:] if run.state == "running"]:
                self._end(run, now + ahead, "success")
        for run in self.runs[earlier:]:
            run.is_early = True
        self._jobs_ahead = jobs_ahead
        for name, job in self._jobs.items():
            if job.has_times_from_the_future(at(now)):
                real = [run for run in self.runs if run.line.name == name and not run.is_early]
                changes = transitions.on_clock_put_right(
                    job,
                    at(now),
                    served_until=max((at(run.time) for run in real), default=None),
                    last_success_at=max((at(run.ended) for run in real if run.state == "success"), default=None),
                )
                self._jobs[name] = replace(job, **changes)

    def _work(self, run, now):
        line, timeline = run.line, self.timeline
        is_paused = self._jobs[line.name].is_paused(at(now))
        if not (line.is_batched and within(timeline.throttled, now)):
            run.work_left -= 1
        if run.work_left <= 0:
            is_locked = line.is_batched and within([timeline.locked.get(line.name, (0, 0))], now)
            self._end(run, now, "partial" if is_locked else "success")
        elif within(timeline.down[run.replica], now) or now in timeline.restarts or is_paused:
            self._end(run, now, "interrupted" if line.is_batched else "cut_off")

    def _end(self, run, now, state):
        name = run.line.name
        run.state, run.ended = state, now if run.next_try is None else run.ended
        job = replace(self._jobs[name], holder=None, unbatched_since=None)
        if state == "partial":
            run.next_try, run.work_left = now + run.line.retry_wait, 1
        if state in ("interrupted", "partial"):
            error = Failure("interrupted" if state == "interrupted" else "rows_locked", "")
            stopped = replace(job.scheduled_run, state=state, finished_at=at(now), error=error)
            self._jobs[name] = replace(job, scheduled_run=stopped)
            return
        del self._open[name]
        self._jobs[name] = job = replace(job, begun=None, scheduled_run=None)
        if state == "success":
            self._jobs[name] = replace(job, last_success_at=at(now), first_trigger_at=None)
            for other in [other for other in self._jobs.values() if other.schedule.after == name]:
                times = {"last_trigger_at": at(now), "first_trigger_at": other.first_trigger_at or at(now)}
                self._jobs[other.name] = replace(other, **times)

    def _look(self, replica, now):
        """Returns whether anything has happened. As in a daemon, any job that may start can be the first to claim."""
        for name, run in self._open.items():
            if run.state == "partial":
                stored = replace(self._jobs[name].scheduled_run, seconds_until_retry=max(0, run.next_try - now) * 60)
                self._jobs[name] = replace(self._jobs[name], scheduled_run=stored)
        decisions = plan.plan(Snapshot(list(self._jobs.values())), at(now))
        busy = [each.job for each in decisions.values() if each.job.queued or each.job.running_on]
        for name, decision in decisions.items():
            self._jobs[name] = job = decision.job
            if job.waiting:
                self._jobs_ahead.setdefault((name, job.waiting.last), sum(other.name != name for other in busy))
            if decision.refusal:
                self._leave_out(job, now)
            if decision.missed:
                self.runs.append(Played(self._lines[name], minute_of(decision.missed.last), "missed", ended=now))
        if starting := [name for name, decision in decisions.items() if decision.action == "start"]:
            self._start(self._jobs[self._chance.choice(starting)], replica, now)
        return bool(starting) or any(decision.refusal for decision in decisions.values())

    def _leave_out(self, job, now):
        if job.waiting:
            self.runs.append(Played(self._lines[job.name], minute_of(job.waiting.last), "left_out", ended=now))
        if not job.running_on:
            self._open.pop(job.name, None)
        self._jobs[job.name] = replace(job, **transitions.on_left_out(job))

    def _start(self, job, replica, now):
        line = self._lines[job.name]
        if not job.run_to_resume:
            times = job.queued
            self._open[job.name] = Played(line, minute_of(times.last), began=now, work_left=line.takes)
            self._open[job.name].jobs_ahead = self._jobs_ahead[job.name, times.last]
            self.runs.append(self._open[job.name])
            stored = Run(job=job.name, state="running", scheduled_at=times.last, started_at=at(now))
            job = replace(job, **transitions.on_new_run(job, stored))
        run = self._open[job.name]
        run.state, run.replica = "running", replica
        if run.next_try is None:
            run.last_try, run.ended = now, None
        job = replace(job, scheduled_run=replace(job.scheduled_run, state="running", error=None))
        holder = Holder(job.name, f"replica {replica}", job.name, 30)
        self._jobs[job.name] = replace(job, holder=holder, unbatched_since=None if line.is_batched else at(now))
        if job.name in self.timeline.broken and within([self.timeline.broken[job.name]], run.time):
            self._end(run, now, "failure")
        elif not line.takes:
            self._end(run, now, "success")


def _new_job(line, rank):
    deletes = line.role in ("purge", "prune")
    footprint = Footprint(frozenset(line.tables), deletes=deletes, changes_rows=not deletes and line.role != "select")
    definition = Definition(when=line.when, rank=rank, catch_up=line.catch_up, footprint=footprint)
    return _registered(JobState(name=line.name, definition=definition, lease=line.name), 0, 0)


def _registered(job, since, now):
    return replace(job, **transitions.on_registered(job, at(since), at(now)))


def under_cron(timeline, as_if_run=(), as_if_paused=()):
    """When each line takes effect. One with `@after` stands behind an `&&`. The exceptions are names with times."""
    effects = []

    def run(line, time):
        is_out = timeline.is_down(time) or within([timeline.paused.get(line.name, (0, 0))], time)
        is_broken = within([timeline.broken.get(line.name, (0, 0))], time)
        if (line.name, time) in as_if_run or not (is_out or is_broken or (line.name, time) in as_if_paused):
            effects.append((time, line))
            for follower in [other for other in timeline.lines if other.after == line.name]:
                run(follower, time)

    for time, rank in sorted(
        (time, rank) for rank, line in enumerate(timeline.lines) for time in line.times(timeline.end)
    ):
        run(timeline.lines[rank], time)
    return effects


def lost_rows(effects):
    """Each row is a stream and the minute in which it came. `effects` are in order."""
    safe_until, lost = {}, set()
    for time, line in effects:
        if line.saves or line.destroys:
            since = safe_until.get(line.stream, 0)
            lost.update((line.stream, minute) for minute in range(since, time) if line.destroys)
            safe_until[line.stream] = max(since, time)
    return lost


def effects_of(runs, end):
    """At their worst: a saver saves only what was there when it began, and a destroyer takes all until it ends."""
    savers = [(run.began, 0, run.line) for run in runs if run.line.saves and has_tried_every_row(run)]
    destroyers = [(run.ended or end, 1, run.line) for run in runs if has_destroyed(run)]
    return [(time, line) for time, _, line in sorted(savers + destroyers, key=lambda effect: effect[:2])]


def has_tried_every_row(run):
    return run.state == "success" or run.next_try is not None


def has_destroyed(run):
    return run.line.destroys and run.began is not None and run.state != "failure"
