"""The four rules of `plan` against cron, on crontabs and faults that are drawn at random."""

import functools
import random
from dataclasses import replace

import pytest

from config.schedule import Schedule
from jobs.run import plan
from tests.support.timelines import (
    DAY,
    GRACE,
    LONGEST_WAIT,
    Daemons,
    draw,
    effects_of,
    has_destroyed,
    lost_rows,
    under_cron,
    within,
)

CRONTABS = 500


@pytest.fixture(autouse=True)
def remembered_times(monkeypatch):
    monkeypatch.setattr(Schedule, "next_after", functools.cache(Schedule.next_after))


def lost_beyond_cron(seed):
    """The rows that we lose and cron keeps, but for the ways in which that is known to happen."""
    timeline = draw(seed)
    runs = Daemons(timeline, seed).play()
    destroying = list(filter(has_destroyed, runs))

    def was_able_to(run, minute):
        return not timeline.is_down(minute) and not within([timeline.paused.get(run.line.name, (0, 0))], minute)

    # We run a job that cron does not if that becomes possible within five minutes, or if the job asks to be made up.
    as_if_run = {
        (run.line.name, run.time)
        for run in destroying
        if run.line.catch_up or any(was_able_to(run, run.time + late) for late in range(GRACE + 1))
    }
    # A pause stops a batched run, and an UPDATE that retires rows goes on. `recrawl pause` says so.
    as_if_paused = {
        (run.line.name, run.time)
        for run in runs
        if run.state == "interrupted" and run.ended == timeline.paused.get(run.line.name, [None])[0]
    }
    excused = lost_rows(under_cron(timeline, as_if_run, as_if_paused))
    for run in destroying:
        if run.line.catch_up or run.last_try - run.time <= LONGEST_WAIT:  # These rows came while it waited or worked.
            # Behind an `&&`, cron also loses those that come while the first job works.
            since = next(
                (other.began for other in runs if (other.line.name, other.ended) == (run.line.after, run.time)),
                run.time,
            )
            excused.update((run.line.stream, minute) for minute in range(since, run.ended or timeline.end))
    return lost_rows(effects_of(runs, timeline.end)) - excused


@pytest.mark.parametrize("first", range(0, CRONTABS, 100))
def test_no_row_is_lost_that_cron_would_have_kept(first):
    assert [seed for seed in range(first, first + 100) if lost_beyond_cron(seed)] == []


@pytest.mark.parametrize(
    ("rule", "without_it"),
    [("_is_too_late", False), ("_first_ahead", None), ("_has_waited_too_long", False), ("_needed_first", [])],
)
def test_each_rule_is_needed_for_that(monkeypatch, rule, without_it):
    monkeypatch.setattr(plan, rule, lambda *_: without_it)
    assert any(map(lost_beyond_cron, range(CRONTABS)))


@pytest.mark.parametrize("first", range(0, CRONTABS, 250))
def test_with_no_fault_a_job_keeps_running_if_its_neighbours_take_under_an_hour(first):
    starved, looked_at = [], 0
    for seed in range(first, first + 250):
        timeline = draw(seed, faults=())
        runs = Daemons(timeline, seed).play()
        for line in timeline.lines:
            # A query that has run for five minutes keeps nobody waiting.
            others = [other for other in timeline.lines if other is not line]
            if (
                sum(min(other.takes, GRACE) if other.role == "select" else other.takes for other in others)
                < LONGEST_WAIT
            ):
                looked_at += 1
                if not any(run.line is line and run.state == "success" and run.began >= DAY for run in runs):
                    starved.append((seed, line.name))
    assert starved == []
    assert looked_at > 400


@pytest.mark.parametrize("first", range(0, CRONTABS, 250))
def test_the_reset_starts_within_five_minutes_for_each_job_ahead_of_it(first):
    late, waits = [], 0
    for seed in range(first, first + 250):
        timeline = draw(seed, faults=("locked", "broken", "edit", "jump"))
        for faults in (timeline.locked, timeline.broken):
            faults.pop("reset", None)
        # The reset comes just after another job.
        chance, reset = random.Random(seed), timeline.lines[0]
        first_time = (chance.choice(timeline.lines).first + chance.choice([1, 3, 7])) % reset.every
        timeline.lines[0] = reset = replace(reset, first=first_time)
        runs = {run.time: run for run in Daemons(timeline, seed).play() if run.line is reset and not run.is_early}
        for time in reset.times(timeline.end - LONGEST_WAIT):
            run = runs.get(time)
            is_in_a_jump = any(0 <= minute - time <= LONGEST_WAIT for minute, _ in timeline.jumps)
            if not is_in_a_jump and (run is None or run.began - time > GRACE * run.jobs_ahead):
                late.append((seed, time))
            waits += run is not None and run.began > time
    assert late == []
    assert waits > 20


@pytest.mark.parametrize("first", range(0, CRONTABS, 250))
def test_no_job_is_starved_by_another_that_keeps_failing(first):
    starved, looked_at = [], 0
    for seed in range(first, first + 250):
        timeline = draw(seed, faults=())
        failing = random.Random(seed).choice([line for line in timeline.lines if line.is_batched])
        timeline.locked[failing.name] = (0, timeline.end)
        runs = Daemons(timeline, seed).play()
        for line in timeline.lines:
            others = [other for other in timeline.lines if other is not line]
            # A clean-up, or a job with `@after`, needs the other's success.
            is_independent = line is not failing and line.role not in ("purge", "prune") and not line.after
            if is_independent and sum(other.takes for other in others) < LONGEST_WAIT:
                looked_at += 1
                if not any(run.line is line and run.state == "success" and run.began >= DAY for run in runs):
                    starved.append((seed, line.name))
    assert starved == []
    assert looked_at > 100
