"""The recipe for a hand-made queue works as it stands in the page."""

import re
from datetime import timedelta

from tests.conftest import first_install, on_servers
from tests.support.processes import ROOT
from tests.support.receivers import WebServer
from tests.support.servers import wait_for

pytestmark = first_install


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


def test_the_reset_the_crawler_and_a_clean_up(crawl, tmp_path, shorten):
    recipe = (ROOT / "docs" / "recipes.md").read_text().split("\n## ")[3]
    settings, crontab, jobs = re.findall(r"```\w+\n(.*?)```", recipe, re.DOTALL)
    (tmp_path / "crontab").write_text(crontab.replace("node /var/www/crawler.js", f"sh {tmp_path}/crawler.sh"))
    (tmp_path / "crawler.sh").write_text(
        f"cd {tmp_path}; touch began; until [ -e end ]; do sleep 0.1; done; exit $(cat end)"
    )
    (tmp_path / "jobs.sql").write_text(jobs)
    (tmp_path / "recrawl.env").write_text(settings.replace("/etc/recrawl", str(tmp_path)))
    crawl.create([-1, -1]).sql("ALTER TABLE urls ADD tries INT DEFAULT 9")
    shorten(GRACE=timedelta(seconds=1), POLL_SECONDS=0.3)
    with WebServer() as web:
        crawl.settings |= {"env_file": tmp_path / "recrawl.env", "notify_url": web.url}
        crawl.owe_one_run()
        daemon = crawl.start("serve")
        wait_for((tmp_path / "began").exists)
        assert crawl.statuses() == [0, 0]
        crawl.sql("UPDATE urls SET visited = -1, tries = 8 + id")
        (tmp_path / "next").write_text("0")
        (tmp_path / "next").replace(tmp_path / "end")
        wait_for(lambda: daemon.runs(job="clean-up"))
        assert crawl.statuses() == [-1]
        (tmp_path / "end").write_text("3")
        crawl.run()
        wait_for(lambda: "recrawl (urls): job crawl is failing" in web.titles)
    assert daemon.runs(job="clean-up") == 1
