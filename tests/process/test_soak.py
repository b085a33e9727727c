"""A short run of the soak."""

import pytest

from benchmarks.soak.audit import COUNTERS, URLS, count_doubled_runs
from benchmarks.soak.faults import FAULTS
from benchmarks.soak.run import plan, soak
from tests.conftest import only, server_class

pytestmark = pytest.mark.slow


def test_one_fault_of_each_kind_breaks_no_promise():
    result = soak(server_class("mysql").kind, list(FAULTS), seed=1)
    assert result.survived == dict.fromkeys(FAULTS, 1)
    assert result.facts["URLs released"] > URLS and result.facts["rows changed by the SQL job"] > COUNTERS
    assert (
        result.facts["starts of the `@after` command"] > 5 and result.facts["runs of the `replicas: one` command"] > 5
    )
    assert dict(result.broken) == dict.fromkeys(result.broken, 0)


def test_soaks_side_by_side_share_every_fault_and_each_gets_every_kind():
    shares = plan(list(FAULTS), 500, soaks=7)
    assert sum(map(len, shares)) == 500 and all(set(share) == set(FAULTS) for share in shares)


@only("sqlite")
def test_the_audit_notices_a_time_that_had_two_runs(crawl):
    crawl.sql("CREATE TABLE audit (run_id INT, row_id INT)", "INSERT INTO audit VALUES (1, 1), (2, 1), (3, 1)")
    runs = [("urls", "reset", "success", time) for time in (4000, 8000, 8000)]
    crawl.insert("recrawl_runs", "queue job status scheduled_at", runs)
    assert count_doubled_runs(crawl) == 1
