"""The real reset on whole set-ups that are drawn at random, over some simulated days.

A case is named after its seed. `make test ARGS='-k drawn_setups --setups 1000'` draws more of them.
"""

from collections import Counter
from contextlib import nullcontext
from datetime import timedelta

import pytest

from jobs.admin import listing
from jobs.admin.mark import MarkJob
from jobs.admin.single_urls import explain, revive
from jobs.queue import judge
from jobs.queue.forecast import Forecast
from jobs.queue.reset import ResetJob
from jobs.queue.tables.hosts import Host
from jobs.sweep import loop, pace, pages
from tests.conftest import server_of
from tests.support.crawl import Crawl, NoRest
from tests.support.setups import HOSTS, PENDING, AfterBatches, Killed, World, draw

HOURS_BETWEEN_RESETS = (1, 3, 9, 26, 50)
RUNS_FOLLOWED = 12
SEEDS_THAT_FOUND_A_FAULT = (48, 83, 181)


def pytest_generate_tests(metafunc):
    seeds = sorted({*range(metafunc.config.getoption("--setups")), *SEEDS_THAT_FOUND_A_FAULT})
    metafunc.parametrize("seed", seeds, ids="seed {}".format)


@pytest.fixture
def world(seed, tmp_path, monkeypatch):
    setup = draw(seed)
    print(setup)
    # So that a small table takes many batches and pages.
    monkeypatch.setattr(pace, "_LARGEST_BATCH", setup.batch)
    monkeypatch.setattr(pages, "PAGE_ROWS", 25)
    with Crawl(server_of(setup.kind), tmp_path) as crawl:
        crawl.install()
        with World(crawl, setup, tmp_path) as world:
            yield world


def test_the_reset_does_all_of_its_work(world):
    setup, chance = world.setup, world.chance
    for hours in chance.sample(HOURS_BETWEEN_RESETS, 4):
        world.now += timedelta(hours=hours)
        if setup.has_cooldowns:
            world.cool(chance.choice(HOSTS))
        if setup.pauses_hosts and chance.random() < 0.6:
            reset_with_a_hold_in_mid_run(world)
            used_of_caps = None
        else:
            used_of_caps = check_reset(world)
        if setup.has_cooldowns:
            check_cooldown_job(world, used_of_caps)
        world.fetch()
        if setup.runs_for_one_host and chance.random() < 0.5:
            check_reset_of_one_host(world, chance.choice(HOSTS))


def test_what_recrawl_predicts_comes_true(world):
    if world.setup.key == "none":  # Only the plain reset works on such a table.
        world.now += timedelta(hours=1)
        check_reset(world)
        return
    chance = world.chance
    for hours in chance.sample(HOURS_BETWEEN_RESETS, 2):
        world.now += timedelta(hours=hours)
        world.runner().run_now(world.queue.job("reset"))
        world.fetch()
    world.now += timedelta(minutes=chance.choice([0, 20, 58]))
    if world.setup.has_cooldowns:
        world.cool(chance.choice(HOSTS))
    if world.setup.pauses_hosts:
        world.pause(chance.choice(HOSTS))
    for check in (check_force, check_taking_back, check_revive):
        with world.undone_afterwards():
            check(world)
    check_release_times(world)


def check_force(world):
    before, job = world.skipped(), ResetJob(world.queue.with_rules, is_forced=True)
    predicted, run = world.runner().dry_run(job), world.runner().run_now(job)
    assert_as_predicted(run, predicted)
    left = world.skipped()
    used_of_caps = assert_no_hold_is_broken(world, before, before.keys() - left.keys(), Counter())
    used_of_caps.update(world.cap_of(before[n])[0] for n in world.refused & before.keys())
    for n in left.keys() - world.refused:
        group, cap = world.cap_of(left[n])
        is_capped = cap is not None and used_of_caps[group] >= cap
        own_holds = ("rule", "paused", "parked", "cooldown")
        assert is_capped or any(is_true(world, left[n], reason, used_of_caps) for reason in own_holds), left[n]


def check_taking_back(world):
    """A host's URLs are released and taken back. The next reset then knows no more failures than before."""
    queue, host, reset = world.queue.with_rules, world.chance.choice(HOSTS[:3]), world.queue.job("reset")

    def failures():
        failed_again = sum(row.failed_again for row in listing.hosts(Forecast(queue, world.now)))
        return failed_again, {n: row.attempts for n, row in world.listed().items() if n in before}

    before = world.skipped()
    counted_before = failures()
    world.runner().run_now(ResetJob(queue, is_forced=True), only_host=host)
    run = world.runner().run_unrecorded(MarkJob.by_hosts(queue, queue.host_list([Host(host)])))
    assert run.state == "success" and before.keys() <= world.skipped().keys()
    assert failures() == counted_before
    world.runner().run_now(reset, only_host="unknown.example")
    assert failures() == counted_before


def check_revive(world):
    queue = world.queue.with_rules
    for row in [row for row in world.listed().values() if row.reason == "parked"][:3]:
        assert [each.reason for each in explain(queue, row.url, world.now)] == ["parked"]
        assert revive(queue, named=[row.url], hosts=queue.host_list([]), since=None, dry_run=False) == 1
        [revived] = explain(queue, row.url, world.now)
        assert revived.reason not in ("parked", "backoff") and revived.attempts == 0


def check_release_times(world):
    """The crawler fails every URL. A run is made in the next hour, or only at the next promised time."""
    if has_caps(world):  # Under a cap, a URL that is skipped for the first time goes ahead of the others.
        world.fetch(fails_all=True)
    listed = world.listed()
    skipped = world.skipped()
    for n, row in listed.items():
        may_be_parked_too = row.reason == "paused" and is_true(world, skipped[n], "parked", Counter())
        assert may_be_parked_too or (row.next_release_at is None) == (row.reason in ("rule", "parked")), row
    promised = {n: row.next_release_at for n, row in listed.items() if row.next_release_at and n not in world.refused}
    for _ in range(RUNS_FOLLOWED):
        world.fetch(fails_all=True)
        world.now = world.now.replace(minute=0) + timedelta(hours=1)
        if promised and not has_caps(world) and world.chance.random() < 0.7:
            world.now = min(promised.values())
        for job in ("reset", "cooldown")[: 1 + world.setup.has_cooldowns]:
            world.runner().run_now(world.queue.job(job))
        skipped = world.skipped()
        promised = {n: time for n, time in promised.items() if n in skipped}
        assert {n: listed[n] for n, time in promised.items() if time <= world.now} == {}
        if not promised:
            break


def check_reset(world):
    """Returns how much of each cap it has used."""
    before, under_cron = world.skipped(), world.after_the_cron_line()
    listed = world.listed() if world.setup.key != "none" else {}
    predicted = world.runner().dry_run(world.queue.job("reset"))
    released, run = run_whole_and_in_pieces(world, "reset")

    assert_as_predicted(run, predicted)
    assert released == {n for n in before if n not in listed or not listed[n].reason} - world.refused
    settings = world.queue.settings
    if not (settings.has_retry_policy or settings.cooldown_enabled or world.paused):
        assert world.rows() == under_cron
    used_of_caps = assert_no_hold_is_broken(world, before, released, Counter())
    assert run.counts.held.total() + run.last_try.rows_failed == len(world.skipped())
    used_of_caps.update(world.cap_of(before[n])[0] for n in world.refused & before.keys() if not listed[n].reason)
    for n in world.skipped().keys() - world.refused:
        assert is_true(world, before[n], listed[n].reason, used_of_caps), (before[n], listed[n])
    return used_of_caps


def check_cooldown_job(world, used_of_caps):
    before, predicted = world.skipped(), world.runner().dry_run(world.queue.job("cooldown"))
    released, run = run_whole_and_in_pieces(world, "cooldown")
    assert_as_predicted(run, predicted)
    assert_no_hold_is_broken(world, before, released, used_of_caps or Counter())


def check_reset_of_one_host(world, host):
    before, job = world.skipped(), world.queue.job("reset")
    predicted, run = world.runner().dry_run(job, only_host=host), world.runner().run_now(job, only_host=host)
    released = before.keys() - world.skipped().keys()
    assert_as_predicted(run, predicted)
    assert len(released) == run.counts.rows_affected
    assert all(world.is_among(before[n].host, {host: world.now + timedelta(days=1)}) for n in released)
    assert_no_hold_is_broken(world, before, released, Counter())


def reset_with_a_hold_in_mid_run(world):
    host, pending_then = world.chance.choice(HOSTS[:3]), []
    hold = world.cool if world.setup.has_cooldowns and world.chance.random() < 0.5 else world.pause

    def pending():
        return {n for n, row in world.rows().items() if row.host == host and row.visited == PENDING}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "_BATCHES_AT_ONCE", 1)  # A second batch would be under way already.
        run = world.try_once("reset", AfterBatches(1, lambda: (hold(host), pending_then.append(pending()))))
    assert run.state == "success" or run.last_try.rows_failed
    assert pending_then in ([], [pending()])


def run_whole_and_in_pieces(world, job):
    """Run the job twice from the same tables: cut off after some batches and resumed, and in one go."""
    chance, before = world.chance, world.skipped()
    locked = chance.sample(sorted(before), min(2, len(before))) if world.setup.locks_rows else []
    cuts = [(chance.choice(["stop", "kill"]), chance.randint(1, 4)) for _ in range(chance.randint(1, 2))]
    with world.undone_afterwards():
        resumed = run_to_its_end(world, job, locked, cuts)
        rows_when_resumed, released_when_resumed = world.rows(), before.keys() - world.skipped().keys()
    slots = released_by_slots(world, job, before) if world.setup.probes else None
    whole = run_to_its_end(world, job, [], [])
    released = before.keys() - world.skipped().keys()

    assert (len(released_when_resumed), len(released)) == (resumed.counts.rows_affected, whole.counts.rows_affected)
    if slots is None:
        assert rows_when_resumed == world.rows()
        assert (resumed.counts, resumed.last_try.rows_failed) == (whole.counts, whole.last_try.rows_failed)
    else:
        assert_no_hold_is_broken(world, before, released_when_resumed, Counter())
        assert slots <= released_when_resumed & released
        assert released_when_resumed <= released or has_caps(world)
        assert examined(resumed) == examined(whole)
    return released, whole


def run_to_its_end(world, job, locked, cuts):
    def kill():
        raise Killed

    run = None
    with world.locking(locked) if locked else nullcontext(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "LOCK_PATIENCE", 0 if locked else loop.LOCK_PATIENCE)
        for how, batches in [*cuts, (None, 0)]:
            stop = NoRest()
            run = world.try_once(job, AfterBatches(batches, stop.set if how == "stop" else kill), stop)
            if run and run.state != "interrupted":
                break
    while run.last_try.rows_locked:
        run = world.try_once(job)
    assert run.state == "success" or run.last_try.rows_failed, run.error
    return run


def released_by_slots(world, job, before):
    """What the run releases if no host earns a turn or gets a probe."""
    real = judge.allowance
    with world.undone_afterwards(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(judge, "allowance", lambda *given, **named: real(*given, **named)._replace(turns=0))
        run_to_its_end(world, job, [], [])
        return before.keys() - world.skipped().keys()


def has_caps(world):
    return world.setup.has_rules_file or "retry_max_per_host" in world.setup.variables


def examined(run):
    return run.counts.rows_affected + run.last_try.rows_failed + run.counts.held.total()


def assert_as_predicted(run, predicted):
    assert predicted.state == "success", predicted.error
    assert run.counts.rows_affected + run.last_try.rows_failed == predicted.counts.rows_affected
    assert (run.counts.held, run.counts.urls_unparsed) == (predicted.counts.held, predicted.counts.urls_unparsed)
    assert run.counts.cooldowns_expired == predicted.counts.cooldowns_expired


def assert_no_hold_is_broken(world, before, released, used_of_caps):
    """Returns `used_of_caps` with these URLs added."""
    rows = [before[n] for n in released if before[n].host]
    used_of_caps = used_of_caps + Counter(world.cap_of(row)[0] for row in rows)
    for row in rows:
        group, cap = world.cap_of(row)
        assert not world.is_among(row.host, world.paused), row
        assert not world.is_among(row.host, world.cooling), row
        assert not (world.setup.has_rules_file and row.host == "banned.example"), row
        assert cap is None or used_of_caps[group] <= cap, row
    return used_of_caps


def is_true(world, row, reason, used_of_caps):
    """Whether what the test itself knows of a URL bears out the reason for holding it."""
    group, cap = world.cap_of(row)
    return {
        "rule": world.setup.has_rules_file and row.host == "banned.example",
        "paused": world.is_among(row.host, world.paused),
        "parked": world.failures[row.n] >= world.setup.variables.get("retry_max_attempts", float("inf")),
        "cooldown": world.is_among(row.host, world.cooling),
        "backoff": world.failures[row.n] > 0,
        "probing": world.setup.probes,
        "host_limit": used_of_caps[group] == cap or (world.setup.probes and cap is not None),
        None: False,
    }[reason]
