"""The docs stay in step with the code."""

import re

import yaml

from config.settings import AUTO_RETRY, Settings, variable
from jobs import errors
from scheduler.cli.app import COMMANDS, recrawl
from tests.conftest import only
from tests.support.processes import ROOT
from tests.support.servers import wait_for

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def anchors(text):
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_variable_is_listed_with_its_default():
    listed = dict(re.findall(r"^\| `(RECRAWL_\w+)` \| (?:`(.*?)` )?\|", page("configuration"), re.MULTILINE))
    assert set(listed) == set(map(variable, Settings.model_fields))
    defaults = Settings(timezone="UTC")
    for field in Settings.model_fields:
        if text := listed[variable(field)]:
            assert getattr(Settings(timezone="UTC", **{field: text}), field) == getattr(defaults, field), field
        else:
            assert getattr(defaults, field) is None or field == "timezone"


def test_no_page_or_message_names_a_variable_that_does_not_exist():
    sources = [path for package in ("config", "jobs", "scheduler") for path in (ROOT / package).rglob("*.py")]
    named = {name for path in PAGES + sources for name in re.findall(r"RECRAWL_[A-Z_]*[A-Z]\b", path.read_text())}
    assert named <= set(map(variable, Settings.model_fields))


@only("sqlite")
def test_every_metric_is_listed_with_its_labels(crawl):
    daemon = crawl.create([-1]).with_cooldowns().start("serve", reset_schedule="@every 1s")
    wait_for(lambda: daemon.metric("recrawl_urls_held") is not None and daemon.metric("recrawl_urls") is not None)
    served = {
        re.sub("_(bucket|sum|count)$", "", name): set(re.findall(r"(\w+)=", labels)) - {"le"}
        for name, labels in re.findall(r"^(recrawl_\w+)(\S*)", daemon.get("/metrics")[1], re.MULTILINE)
    }
    rows = re.findall(r"^\| `(recrawl_\w+)` \|(.*?)\|", page("metrics"), re.MULTILINE)
    assert served == {name: set(re.findall(r"\w+", labels)) for name, labels in rows}


def test_every_command_is_listed():
    assert [name for name in recrawl.commands if f"`{name}" not in page("commands")] == []


def test_the_list_in_the_help_has_each_commands_own_first_line():
    first_lines = {name: command.help.splitlines()[0] for name, command in recrawl.commands.items()}
    assert first_lines == {name: summary for name, (_, summary) in COMMANDS.items()}


def test_the_settings_page_says_what_auto_sets():
    [row] = re.findall(r"(?m)^\| `RECRAWL_RETRY` .*", page("configuration"))
    assert [text for text in AUTO_RETRY.values() if f"`{text}`" not in row] == []
    assert (ROOT / "deploy" / "recommended.env").read_text().endswith("\nRECRAWL_RETRY=auto\n")


def test_links_lead_somewhere():
    for path in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", path.read_text()):
            linked = path.parent / target if target else path
            assert linked.exists(), (path.name, target)
            assert not anchor or anchor in anchors(linked.read_text()), (path.name, anchor)


def test_every_alert_links_to_its_section_of_troubleshooting():
    groups = yaml.safe_load((ROOT / "deploy" / "prometheus" / "alerts.yml").read_text())["groups"]
    links = {rule["annotations"]["runbook_url"] for group in groups for rule in group["rules"] if "alert" in rule}
    assert links and links <= {f"docs/troubleshooting.md#{anchor}" for anchor in anchors(page("troubleshooting"))}


def test_every_error_code_is_explained():
    source = "".join(
        path.read_text() for package in ("config", "jobs", "scheduler") for path in (ROOT / package).rglob("*.py")
    )
    # `error` is the code of the base class, which is never raised itself.
    codes = set(re.findall(r'(?:\bcode = |Failure\(\s*|return cls\()"(\w+)"', source)) - {"error"}
    codes |= {errors.TOO_LATE, errors.OUT_OF_TURN, errors.ORPHANED, errors.ROWS_LOCKED}
    first_cells = re.findall(r"^\| (`.*?) \|", page("troubleshooting").partition("## Error codes")[2], re.MULTILINE)
    assert set(re.findall(r"\w+", " ".join(first_cells))) == codes


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(path.name for path in (ROOT / "docs").glob("*.md"))


def test_the_readmes_figures_are_those_of_the_pages_that_it_links_to():
    """A table has no links of its own, and belongs to the paragraph before it."""

    def numbers(text):
        return set(re.findall(r"\d+(?:[.,]\d+)*", text))

    section = (ROOT / "README.md").read_text().partition("## Figures\n")[2].partition("\n## ")[0]
    claims = re.split(r"\n\n(?!\|)", section.strip())
    assert numbers(section)
    for claim in claims:
        sources = " ".join(map(page, re.findall(r"\]\(docs/([\w-]+)\.md", claim)))
        assert numbers(claim) <= numbers(sources), claim
