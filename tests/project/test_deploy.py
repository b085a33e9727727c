"""What we ship around the program: the package, the unit, the alerts and the dashboard."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import pytest
import yaml

from config.loading import load
from config.settings import Settings, variable
from tests.conftest import first_install, only, program
from tests.support.kubernetes import api_server, cluster_tool
from tests.support.processes import EXECUTABLE, ROOT, environment, http_get
from tests.support.servers import free_port, wait_for

pytestmark = first_install

DEPLOY = ROOT / "deploy"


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
    for rule in yaml.safe_load((folder / "alerts.yml").read_text())["groups"][0]["rules"][1:]:
        assert rule["annotations"]["action"] and f'"{rule["alert"]}"' in (folder / "alerts_test.yml").read_text()
        assert "{{ $labels.queue }}" in rule["annotations"]["summary"]
        assert re.fullmatch(r"docs/troubleshooting\.md#[a-z-]+", rule["annotations"]["runbook_url"])


@only("mysql")
@pytest.mark.slow
def test_every_dashboard_query_returns_data_from_a_real_prometheus(crawl, tmp_path):
    daemon = crawl.create([-1]).with_cooldowns([("h1.example", 600)]).start("serve", reset_schedule="@every 1s")
    scrape = {"job_name": "recrawl", "scrape_interval": "1s", "static_configs": [{"targets": [daemon.address]}]}
    (tmp_path / "prometheus.yml").write_text(yaml.dump({"scrape_configs": [scrape]}))
    address = f"127.0.0.1:{free_port()}"
    options = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]

    def answer(query):
        with suppress(OSError, ValueError):  # it is still starting
            return json.loads(http_get(f"http://{address}/api/v1/query?query={quote(query)}")[1])["data"]["result"]

    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    with subprocess.Popen([program("prometheus"), *options, f"--web.listen-address={address}"]) as prometheus:
        try:
            for query in (target["expr"].replace("$job", "recrawl") for panel in panels for target in panel["targets"]):
                wait_for(lambda: answer(query), what=query)  # noqa: B023
            wait_for(lambda: answer('recrawl_urls_held{reason="cooldown"} == 1'))
        finally:
            prometheus.terminate()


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
