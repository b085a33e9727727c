"""The crawler's tables, with triggers that note every change, and the audit of those notes against history."""

import json
import math
from collections import Counter, defaultdict
from itertools import pairwise

from tests.support.crawl import COUNT_RELEASES

PERIOD = 4  # seconds between scheduled times
URLS = 2000  # skipped ones, and as many for the crawler to finish
COUNTERS = 2000
HOSTS, CAP = 7, 200
RETRY_RULES = {"retry_max_per_host": CAP, "retry_backoff": "1s", "retry_max_attempts": 10**6}
TABLE_OF = {"reset": "urls", "count": "counters"}
SQL_JOB = f"-- name: count\n-- schedule: @every {PERIOD}s\n-- batches: on\nUPDATE counters SET n = n + 1;\n"
CRONTAB = f"""
# name: follow
@after reset echo >> followed; sleep 0.5
# name: single
# replicas: one
@every {PERIOD}s flock --nonblock --conflict-exit-code 9 lock sleep 1; [ $? != 9 ] || echo >> overlaps
"""


def create_tables(crawl):
    crawl.create([-1] * URLS + [0] * URLS)
    crawl.sql("CREATE TABLE counters (id INT PRIMARY KEY, n INT NOT NULL, touches INT NOT NULL)")
    crawl.insert("counters", "id n touches", [(key, 0, 0) for key in range(COUNTERS)])
    crawl.cli("migrate")
    crawl.sql("CREATE TABLE audit (run_id BIGINT, row_id BIGINT)", *COUNT_RELEASES[crawl.family])
    for job, column in (("reset", "releases"), ("count", "n")):
        crawl.sql(*_trigger(crawl.family, job, f"NEW.{column} <> OLD.{column}"))


def _trigger(family, job, changed):
    """Notes each change with the job's newest run, in the changing transaction itself."""
    newest_run = f"SELECT id FROM recrawl_runs WHERE job = '{job}' ORDER BY id DESC LIMIT 1"
    note = f"INSERT INTO audit SELECT ({newest_run}), NEW.id"
    head = f"CREATE TRIGGER note_{job} AFTER UPDATE ON {TABLE_OF[job]} FOR EACH ROW"
    if family == "mysql":
        return [f"{head} IF {changed} THEN {note}; END IF"]
    return [
        f"CREATE FUNCTION note_{job}() RETURNS trigger AS $$ BEGIN {note}; RETURN NEW; END $$ LANGUAGE plpgsql",
        f"{head} WHEN ({changed}) EXECUTE FUNCTION note_{job}()",
    ]


def audit(crawl, finished, calm_spans, *, has_rules):
    """Returns some facts, and the counts that must be 0. `finished` has the keys that the crawler marked."""
    runs = crawl.sql("SELECT id, job, status, tries, rows_affected FROM recrawl_runs WHERE job IN ('reset', 'count')")
    changes, rows = {}, {}
    for key, *counts in crawl.sql("SELECT run_id, COUNT(*), COUNT(DISTINCT row_id) FROM audit GROUP BY run_id"):
        changes[key], rows[key] = counts
    by_job = {job: sum(changes.get(key, 0) for key, of, *_ in runs if of == job) for job in TABLE_OF}
    absent = [(job, time) for job in TABLE_OF for time in _times_without_a_run(crawl, job)]
    missed = [(job, time) for job, time in absent if _was_free_to_run(crawl, job, time, calm_spans)]
    for job, time in missed:
        nearby = f"job = '{job}' AND ABS(slot - {time * 1000}) <= {3 * PERIOD * 1000}"
        _print_runs(crawl, f"{job} missed {time * 1000}.", nearby)
    miscounted = [key for key, *_, count in runs if changes.get(key, 0) != count]
    for key in miscounted:
        _print_runs(crawl, f"run {key} made {changes.get(key, 0)} changes.", f"id BETWEEN {key - 3} AND {key + 3}")
    still_finished = {key for (key,) in crawl.sql("SELECT id FROM urls WHERE visited = 1")}
    facts = {
        "runs": len(runs),
        "runs that succeeded after being resumed": sum(run[2] == "success" and run[3] > 1 for run in runs),
        "times collapsed into a later run": len(absent) - len(missed),
        "URLs released": by_job["reset"],
        "rows changed by the SQL job": by_job["count"],
    }
    broken = {
        "runs missed": len(missed),
        "runs doubled": count_doubled_runs(crawl),
        "rows changed twice in a run": sum(changes.values()) - sum(rows.values()),
        "runs with a wrong count": len(miscounted),
        "successful SQL runs that left a row out": sum(
            (job, status) == ("count", "success") and rows.get(key) != COUNTERS for key, job, status, *_ in runs
        ),
        "additions outside any run": abs(int(crawl.value("SELECT SUM(n) FROM counters")) - by_job["count"]),
        "rows lost": len(finished - still_finished),
    }
    if has_rules:
        facts["successful resets under a cap"], wrong = _resets_off_their_caps(crawl)
        broken["of those, resets that released more or less than it allows"] = wrong
    else:
        broken["rows lost"] += crawl.value("SELECT COUNT(*) FROM urls WHERE visited = -1")
    return facts, broken


def _resets_off_their_caps(crawl):
    """Returns the successful resets, and how many of them exceeded a host's cap, or held URLs while it had room."""
    released = defaultdict(Counter)
    for run_id, key in crawl.sql("SELECT run_id, row_id FROM audit"):
        released[run_id][key % HOSTS] += 1
    resets = crawl.sql(
        "SELECT id, facts FROM recrawl_runs LEFT JOIN recrawl_run_facts ON run_id = id "
        "WHERE job = 'reset' AND status = 'success'"
    )
    wrong = 0
    for run_id, facts in resets:
        most = max(released[run_id].values(), default=0)
        held = json.loads(facts)["counts"]["held"].get("host_limit", 0) if facts else 0
        full_hosts = sum(count == CAP for count in released[run_id].values())
        wrong += most > CAP or held > full_hosts * (math.ceil(URLS / HOSTS) - CAP)
    return len(resets), wrong


def count_doubled_runs(crawl):
    """Count the runs that have changed rows for a time which another run has had, or for no scheduled time.

    It goes by the triggers' notes, and by a column that no constraint keeps unique.
    """
    changing = "SELECT job, scheduled_at FROM recrawl_runs WHERE id IN (SELECT run_id FROM audit)"
    runs = crawl.sql(changing)
    return len(runs) - len({(job, time) for job, time in runs if time is not None and time % (PERIOD * 1000) == 0})


def audit_commands(crawl, folder):
    """The same for the two commands, once the daemons have stopped."""

    def lines(name):
        return (folder / name).read_text().count("\n") if (folder / name).exists() else 0

    def count(condition):
        return crawl.value(f"SELECT COUNT(*) FROM recrawl_runs WHERE {condition}")

    # Successes collapse while a run waits, so each needs only some run, or some wait, that is no earlier.
    last_success = crawl.value("SELECT last_success_at FROM recrawl_job_states WHERE job = 'reset'")
    last_trigger = crawl.value("SELECT last_trigger_at FROM recrawl_job_states WHERE job = 'follow'")
    successes = count("job = 'reset' AND status = 'success'")
    runs, sure = count("job = 'follow'"), count("job = 'follow' AND status = 'success'")
    facts = {
        "starts of the `@after` command": lines("followed"),
        "its runs that said that they were in doubt, or were ended": runs - sure,
        "runs of the `replicas: one` command": count("job = 'single'"),
    }
    broken = {
        "successes that the `@after` command has not heard of": int(last_trigger < last_success),
        "its runs that follow no success": max(0, runs - successes),
        "starts of that command that no run accounts for": max(0, lines("followed") - runs, sure - lines("followed")),
        "times that the `replicas: one` command ran twice at once": lines("overlaps"),
    }
    return facts, broken


def _print_runs(crawl, finding, condition):
    """The runs around a broken promise, since the server is thrown away afterwards."""
    columns = "id, job, slot, started_at, finished_at, status, tries, rows_affected, error_code"
    print(f"{finding} {columns}:", crawl.sql(f"SELECT {columns} FROM recrawl_runs WHERE {condition}"))


def _times_without_a_run(crawl, job):
    slots = [slot // 1000 for (slot,) in crawl.sql(f"SELECT slot FROM recrawl_runs WHERE job = '{job}' ORDER BY slot")]
    return [time for earlier, later in pairwise(slots) for time in range(earlier + PERIOD, later, PERIOD)]


def _was_free_to_run(crawl, job, time, calm_spans):
    """Until the next scheduled time there was no fault, and no earlier run of the job took most of that period."""
    end = time + PERIOD
    earlier = f"job = '{job}' AND slot < {time * 1000} AND finished_at > {(time + PERIOD / 2) * 1000:.0f}"
    is_calm = any(start <= time and end <= until for start, until in calm_spans)
    return is_calm and not crawl.sql(f"SELECT 1 FROM recrawl_runs WHERE {earlier}")
