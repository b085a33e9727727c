"""The recipe for a hand-made queue works as it stands in the page."""

import re

from tests.conftest import on_servers
from tests.support.processes import ROOT


@on_servers
def test_the_hand_made_queue(crawl, tmp_path):
    recipe = (ROOT / "docs" / "recipes.md").read_text().split("\n## ")[1]
    table, settings, jobs = re.findall(r"```\w+\n(.*?)```", recipe, re.DOTALL)
    (tmp_path / "jobs.sql").write_text(jobs)
    (tmp_path / "recrawl.env").write_text(settings.replace("/etc/recrawl", str(tmp_path)))
    crawl.settings["env_file"] = tmp_path / "recrawl.env"
    crawl.sql(table)
    rows = [("done", 60), ("timeout", 60), ("blocked", 60), ("processing", 60), ("processing", 1)]
    for key, (status, minutes) in enumerate(rows):
        values = f"{key}, 'https://a.example/{key}', '{status}', 'oops', 'w1', NOW() - INTERVAL '{minutes}' MINUTE"
        crawl.sql(f"INSERT INTO crawl_queue VALUES ({values})")

    assert crawl.report("check")["ok"]
    assert [row["url"] for row in crawl.report("urls")["urls"]] == ["https://a.example/1", "https://a.example/2"]
    assert crawl.report("run", "reset")["rows_affected"] == 2
    assert crawl.report("run", "rescue")["rows_affected"] == 1
    assert crawl.sql("SELECT status, last_error, locked_by FROM crawl_queue ORDER BY id") == [
        ("done", "oops", "w1"),
        ("pending", None, None),
        ("pending", None, None),
        ("pending", "oops", None),
        ("processing", "oops", "w1"),
    ]


@on_servers
def test_old_pages_are_refreshed_under_the_host_rules(crawl, tmp_path):
    recipe = (ROOT / "docs" / "recipes.md").read_text().split("\n## ")[2]
    (tmp_path / "jobs.sql").write_text(re.search(r"```sql\n(.*?)```", recipe, re.DOTALL)[1])
    crawl.create([(f"https://a.example/{page}", 1) for page in range(9)])
    crawl.sql("ALTER TABLE urls ADD fetched_at TIMESTAMP NULL", "UPDATE urls SET fetched_at = NOW()")
    crawl.sql("UPDATE urls SET fetched_at = NOW() - INTERVAL '31' DAY WHERE id > 2")
    crawl.settings |= {"sql_jobs": tmp_path / "jobs.sql", "retry": "auto"}
    assert crawl.run("refresh").counts.rows_affected == 7 and crawl.run().counts.held == {"probing": 6}
