"""What we ship around the program: the package, the unit, the alerts and the dashboard."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import pytest
import yaml

from config.loading import load
from config.settings import Settings, variable
from tests.conftest import first_install, only, program
from tests.support.crawl import RARELY
from tests.support.kubernetes import api_server, cluster_tool
from tests.support.processes import EXECUTABLE, ROOT, environment, http_get
from tests.support.servers import free_port, wait_for

pytestmark = first_install

DEPLOY = ROOT / "deploy"
METRICS_PAGE = ROOT / "docs/metrics.md"


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@only("mysql")
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_an_installed_copy_runs_the_reset(crawl, tmp_path, source):
    uv, copy = Path(sys.executable).with_name("uv"), tmp_path / "copy"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "node_modules", "__pycache__"))
    if source == "wheel":
        call(uv, "build", "--python", sys.executable, "--out-dir", tmp_path, copy)
        [package] = tmp_path.glob("*.whl")
    else:
        identity = ["-c", "user.name=Test", "-c", "user.email=test@recrawl.example", "-c", "commit.gpgsign=false"]
        for arguments in (["init"], ["add", "."], ["commit", "-m", "All"]):
            call(program("git"), *identity, *arguments, cwd=copy)
        package = f"git+{copy.as_uri()}"
    call(uv, "venv", "--python", sys.executable, tmp_path / "venv")
    call(uv, "pip", "install", "--python", tmp_path / "venv", "--constraint", ROOT / "constraints.txt", package)
    installed = {"launcher": [tmp_path / "venv/bin/recrawl"]}
    assert crawl.create([-1, 1]).report("run", "reset", **installed)["rows_affected"] == 1
    assert "`postgres` extra" in crawl.cli("check", code=2, database_url="postgres://127.0.0.1/x", **installed).err


def test_the_template_differs_from_the_unit_only_in_names():
    unit, template = (set((DEPLOY / name).read_text().splitlines()) for name in ("recrawl.service", "recrawl@.service"))
    assert {line.partition("=")[0] for line in unit - template} == {"Description", "LoadCredential"}


def test_the_dashboard_shows_no_old_reading_as_the_present_one():
    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    assert {target.get("instant") for each in panels if each["type"] == "stat" for target in each["targets"]} == {True}


@pytest.mark.parametrize("name", ["recrawl.service", "recrawl@.service"])
def test_the_unit_is_valid_and_hardened(tmp_path, name):
    analyze, unit = program("systemd-analyze", "systemd"), tmp_path / name.replace("@", "@news")
    unit.write_text((DEPLOY / name).read_text().replace("/opt/recrawl/bin/recrawl", EXECUTABLE))
    assert unit.name not in call(analyze, "verify", unit)
    assert float(re.search(r"exposure level.*: ([\d.]+)", call(analyze, "security", "--offline=true", unit))[1]) <= 2.0


def test_the_examples_use_real_settings():
    assert load({}, DEPLOY / "recrawl.env.example").warnings == ()
    for name in ("compose.yaml", "kubernetes.yaml", "recrawl.env.example"):
        text = (DEPLOY / name).read_text()
        assert set(re.findall(r"RECRAWL_\w+", text)) <= set(map(variable, Settings.model_fields))
        assert not name.endswith(".yaml") or list(yaml.safe_load_all(text))


@only("sqlite")
def test_the_images_health_check(crawl):
    daemon = crawl.create([]).start("serve")
    env = environment({"metrics_address": daemon.address.replace("127.0.0.1", "0.0.0.0")})
    check = [sys.executable, "-I", "-m", "scheduler.healthcheck"]
    call(*check, env=env)
    daemon.stop()
    assert subprocess.run(check, env=env, capture_output=True).returncode == 1


@pytest.mark.slow
def test_every_alert_names_its_queue_and_has_an_action_and_a_passing_case():
    promtool, folder = program("promtool", "prometheus"), DEPLOY / "prometheus"
    call(promtool, "check", "config", folder / "prometheus.yml")
    call(promtool, "test", "rules", folder / "alerts_test.yml")
    for rule in yaml.safe_load((folder / "alerts.yml").read_text())["groups"][0]["rules"]:
        if "record" in rule:
            assert rule["record"].endswith((":queue", ":new", ":total")) or rule["record"] in METRICS_PAGE.read_text()
            continue
        assert rule["annotations"]["action"] and f'"{rule["alert"]}"' in (folder / "alerts_test.yml").read_text()
        assert "{{ $labels.queue }}" in rule["annotations"]["summary"]
        assert re.fullmatch(r"docs/troubleshooting\.md#[a-z-]+", rule["annotations"]["runbook_url"])


@contextmanager
def prometheus(folder, *targets):
    """A real one that scrapes each second. It gives a function that returns a query's values, by their labels."""
    scrape = {"job_name": "recrawl", "scrape_interval": "1s", "static_configs": [{"targets": list(targets)}]}
    rules = [str(DEPLOY / "prometheus/alerts.yml")]
    config = {"global": {"evaluation_interval": "1s"}, "rule_files": rules, "scrape_configs": [scrape]}
    (folder / "prometheus.yml").write_text(yaml.dump(config))
    address = f"127.0.0.1:{free_port()}"
    options = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]

    def answer(query):
        with suppress(OSError, ValueError):  # it is still starting
            series = json.loads(http_get(f"http://{address}/api/v1/query?query={quote(query)}")[1])["data"]["result"]
            return {tuple(each["metric"].values()): float(each["value"][1]) for each in series}
        return {}

    with subprocess.Popen([program("prometheus"), *options, f"--web.listen-address={address}"]) as server:
        try:
            yield answer
        finally:
            server.terminate()


@only("mysql")
@pytest.mark.slow
def test_every_dashboard_query_returns_data_from_a_real_prometheus(crawl, tmp_path):
    daemon = crawl.create([-1]).with_cooldowns([("h1.example", 600)]).start("serve", reset_schedule="@every 1s")
    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    with prometheus(tmp_path, daemon.address) as answer:
        for query in (target["expr"].replace("$job", "recrawl") for panel in panels for target in panel["targets"]):
            wait_for(lambda: answer(query), what=query)  # noqa: B023
        wait_for(lambda: answer('recrawl_urls_held{reason="cooldown"} == 1'))


@only("postgres")
@pytest.mark.slow
def test_the_documented_queries_give_historys_totals_through_restarts_and_kills(crawl, tmp_path):
    released, backlog = "sum(recrawl:rows:1d)", "sum(recrawl:backlog)"
    runs, since_success = (
        "sum by (job_name, status) (recrawl:runs:1d)",
        "sum by (job_name) (recrawl:seconds_since_success)",
    )
    crawl.create([-1] * 483).settings |= {"reset_schedule": RARELY, "lease_duration": "2s"}
    crawl.settings["metrics_count_interval"] = "1s"
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    with prometheus(tmp_path, *addresses) as answer:
        daemons = [crawl.start("serve", metrics_address=address) for address in addresses]
        wait_for(lambda: answer("count(recrawl_history_rows_affected_total)") == {(): 2})
        wait_for(lambda: answer(released) == {(): 0})
        crawl.cli("run", "reset")
        assert [daemon.stop() for daemon in daemons] == [0, 0]

        # A catch-up is killed halfway, and is finished before the next scrape.
        crawl.sql("UPDATE urls SET visited = -1", "UPDATE recrawl_job_states SET scheduled_since = 0")
        crawl.start_in_mid_run("serve").kill()
        daemons = [crawl.start("serve", metrics_address=address) for address in addresses]
        wait_for(lambda: answer(released) == {(): 966})
        tries = {("reset", "success"): 2, ("reset", "interrupted"): 1, ("reset", "partial"): 0, ("reset", "failure"): 0}
        wait_for(lambda: answer(runs) == tries)
        wait_for(lambda: answer(backlog) == {(): 0})
        assert answer(since_success)["reset",] < 60

    assert [run["rows_affected"] for run in crawl.history()] == [483, 483]
    for daemon in daemons:
        wait_for(lambda: daemon.metric("recrawl_history_rows_affected_total") == 966)  # noqa: B023
        assert daemon.metric("recrawl_job_last_run_rows_affected") == 483


@pytest.mark.cluster
def test_compose_accepts_its_file():
    compose = [cluster_tool("docker-compose"), "--file", DEPLOY / "compose.yaml", "config"]
    services = yaml.safe_load(call(*compose, env={"MYSQL_PASSWORD": "x"}))["services"]
    assert services["recrawl"]["environment"]["RECRAWL_DATABASE_PASSWORD"] == "x"


@pytest.mark.cluster
def test_a_real_api_server_accepts_the_manifest(tmp_path):
    with api_server(tmp_path) as kubectl:
        applied = call(*kubectl, "apply", "--validate=strict", "--filename", DEPLOY / "kubernetes.yaml")
    assert applied.count(" created") == len(list(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())))
