from datetime import timedelta
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from config.database_url import DatabaseUrl
from config.errors import SettingsError
from config.loading import load

URL = {"RECRAWL_DATABASE_URL": "mysql://crawler:hunter2@db/crawl"}


def problems(environ, env_file=None):
    with pytest.raises(SettingsError) as raised:
        load(environ, env_file)
    return str(raised.value)


def from_file(tmp_path, text, encoding="utf-8", environ=URL):
    (tmp_path / "env").write_bytes(text.encode(encoding))
    return load(environ, tmp_path / "env")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_an_env_file_as_editors_save_it(tmp_path, encoding, newline):
    lines = [
        "RECRAWL_URLS_TABLE=pages # ours",
        "# RECRAWL_LOG_LEVEL=debug",
        "STRIPE_KEY='sk-unclosed",
        "not an assignment",
        '  export RECRAWL_RESET_SCHEDULE = "0 6 * * *"  # early',
        "RECRAWL_RETRY_BACKOFF=1d, 2d",
        "RECRAWL_URLS_HOST_COLUMN=",
    ]
    config = from_file(tmp_path, newline.join(lines), encoding)
    settings = config.settings
    assert (settings.urls_table, settings.reset_schedule.text, settings.log_level) == ("pages", "0 6 * * *", "info")
    assert (settings.retry_backoff, settings.urls_host_column) == ((timedelta(1), timedelta(2)), None)
    assert config.warnings == ()


@pytest.mark.parametrize(
    ("written", "password"),
    [("pa${x}ss",) * 2, ("'pa${x}ss'", "pa${x}ss"), ("a#b=c",) * 2, ("' a #b '", " a #b "), (r'"a\"b\n"', r'a"b\n')],
)
def test_a_password_in_a_file_is_not_expanded(tmp_path, written, password):
    assert from_file(tmp_path, f"RECRAWL_DATABASE_PASSWORD={written}").settings.connection().password == password


@pytest.mark.parametrize("line", ["RECRAWL_DATABASE_PASSWORD='hunter3", "RECRAWL_DATABASE_PASSWORD: hunter3"])
def test_a_broken_line_is_refused_without_its_value(tmp_path, line):
    (tmp_path / "env").write_text(f"A=1\n{line}\nB='x'\n")
    message = problems(URL, tmp_path / "env")
    assert "RECRAWL_DATABASE_PASSWORD" in message and "line 2" in message and "hunter" not in message


def test_the_environment_beats_the_file_and_no_file_is_read_unasked(tmp_path, monkeypatch):
    text = "RECRAWL_URLS_TABLE=a\nRECRAWL_URLS_URL_COLUMN=link"
    settings = from_file(
        tmp_path, text, environ=URL | {"RECRAWL_URLS_TABLE": "b", "RECRAWL_URLS_URL_COLUMN": ""}
    ).settings
    assert (settings.urls_table, settings.urls_url_column) == ("b", "link")
    (tmp_path / ".env").write_text(text)
    monkeypatch.chdir(tmp_path)
    assert load(URL).settings.urls_table == "urls"


def test_values_that_kept_their_quotes():
    condition = '"a" IS NULL AND "b" = "c"'
    given = {"DATABASE_URL": '"mysql://db/crawl"', "RESET_SCHEDULE": "'0 6 * * *'\r", "URLS_WHERE": condition}
    settings = load(
        {f"RECRAWL_{name}": value for name, value in (given | {"DATABASE_PASSWORD": '"x" '}).items()}
    ).settings
    assert (settings.reset_schedule.text, settings.urls_where) == ("0 6 * * *", condition)
    assert (settings.connection().host, settings.connection().password) == ("db", '"x" ')


def test_unknown_names_get_the_nearest_but_kubernetes_is_quiet():
    injected = {
        "RECRAWL_PORT": "tcp://10.0.0.1:9753",
        "RECRAWL_SERVICE_HOST": "10.0.0.1",
        "RECRAWL_SERVICE_PORT_METRICS": "9753",
        "RECRAWL_METRICS_PORT_9753_TCP_ADDR": "10.0.0.1",
    }
    [warning] = load(URL | injected | {"RECRAWL_DATABASE_PASWORD": "hunter3"}).warnings
    assert "RECRAWL_DATABASE_PASSWORD?" in warning and "hunter" not in warning


def test_all_wrong_settings_are_reported_together_by_name():
    wrong = {
        "RECRAWL_DATABASE_URL": "mysql://u:hunter2@db:port/x",
        "RECRAWL_TIMEZONE": "asia/tokyo",
        "RECRAWL_RESET_SCHEDULE": "0 5 30 2 *",
        "RECRAWL_LEASE_DURATION": "30",
        "RECRAWL_STATE_ENABLED": "maybe",
        "RECRAWL_RETRY_MAX_ATTEMPTS": "0",
        "RECRAWL_METRICS_ADDRESS": "mysql://u:hunter2@db/x",
        "RECRAWL_URLS_WHERE": "1 = 1) OR (1 = 1",
        "RECRAWL_URLS_STATUS_SKIPPED": "-1,0",
        "RECRAWL_THROTTLE_IDLE": "50",
        "RECRAWL_URLS_TABLE": "p\udce4ges",
        "RECRAWL_CRONTAB": "/no/such/file",
    }
    message = problems(wrong)
    assert sorted(line.partition(":")[0] for line in message.splitlines()) == sorted(wrong)
    assert "Asia/Tokyo" in message and "hunter" not in message


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"RETRY_BACKOFF": "1d", "STATE_ENABLED": "false"}, "STATE_ENABLED"),
        ({"COOLDOWN_ENABLED": "1", "COOLDOWN_TABLE": "hosts"}, "COOLDOWN_EXPIRE"),
        ({"COOLDOWN_ENABLED": "1", "COOLDOWN_EXPIRE": "keep", "COOLDOWN_REQUEUE": "1"}, "COOLDOWN_REQUEUE"),
        ({"DATABASE_PASSWORD_FILE": "/no/such/file"}, "DATABASE_PASSWORD_FILE"),
        ({"DATABASE_URL": ""}, "DATABASE_URL"),
    ],
)
def test_settings_that_do_not_go_together(given, named):
    assert problems(URL | {f"RECRAWL_{name}": value for name, value in given.items()}).startswith(f"RECRAWL_{named}:")


def test_the_zone_comes_from_the_setting_then_tz():
    assert str(load(URL | {"TZ": ":Asia/Tokyo"}).settings.timezone) == "Asia/Tokyo"
    assert str(load(URL | {"TZ": "nonsense", "RECRAWL_TIMEZONE": "UTC"}).settings.timezone) == "UTC"
    assert problems(URL | {"TZ": "JST-9"}).startswith("TZ:")


@pytest.mark.parametrize(
    "password", ["p@ss", "p/ss", "p?ss", "p#ss", "p:s@s/w?o=r#d", "pä", "100%", "50%de", "123/x", "a b"]
)
def test_an_unescaped_password_is_read_whole_and_never_shown(password):
    url = DatabaseUrl.parse(f"mysql://crawler:{password}@db:3307/crawl?connection_limit=5")
    assert (url.user, url.password, url.host, url.port, url.database) == ("crawler", password, "db", 3307, "crawl")
    assert str(url) == "mysql://crawler@db:3307/crawl" and password not in repr(url)


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), min_size=1))
def test_any_escaped_password_comes_back(password):
    assert DatabaseUrl.parse(f"postgres://u:{quote(password, safe='')}@[::1]/db").password == password


def test_a_password_option_is_a_secret_too():
    url = DatabaseUrl.parse("mysql://db/crawl?user=me@corp&password=p@ss")
    assert (url.host, url.user, url.password) == ("db", "me@corp", "p@ss") and "p@ss" not in f"{url} {url!r}"


@pytest.mark.parametrize(
    ("query", "mode"),
    [
        ("", "prefer"),
        ("ssl_disabled=false", "prefer"),
        ("ssl_disabled=true", "disable"),
        ("ssl-mode=REQUIRED", "require"),
        ("sslMode=VERIFY_IDENTITY", "verify-full"),
        ("sslmode=no-verify", "require"),
        ("sslaccept=strict", "verify-full"),
        ("sslaccept=accept_invalid_certs", "require"),
        ("ssl=true", "verify-full"),
        ('ssl={"rejectUnauthorized":true}', "verify-full"),
        ("ssl=%7B%22rejectUnauthorized%22%3Afalse%7D", "require"),
    ],
)
def test_tls_options_are_translated(query, mode):
    assert DatabaseUrl.parse(f"mysql://db/crawl?{query}").tls.mode == mode


def test_pool_options_are_ignored_with_a_warning():
    config = load({"RECRAWL_DATABASE_URL": "mysql://db/crawl?connection_limit=5&timezone=Z"})
    assert len(config.warnings) == 2 and "`connection_limit`" in config.warnings[0]


@pytest.mark.parametrize(
    "url",
    [
        "u:hunter2@db/crawl",
        "oracle://u:hunter2@db/crawl",
        "mysql://u:hunter2@db",
        "mysql://u:hunter2/crawl",
        "mysql://u:hunter2@db:99999/crawl",
        "mysql://u:hunter2@db/crawl?ssl-mode=maybe",
        "mysql://u:hunter2@db/crawl?sslidentity=a.p12",
        "mysql://u:hunter2@db/crawl?ssl-ca=/no/such.pem",
        "mysql://u:hunter2@db/crawl?ssl=false&ssl-mode=required",
        "mysql://db/crawl?password=a&hunter2",
        "sqlite://",
    ],
)
def test_a_wrong_url_is_refused_without_being_quoted(url):
    message = problems({"RECRAWL_DATABASE_URL": url})
    assert message.startswith("RECRAWL_DATABASE_URL:") and "hunter" not in message
