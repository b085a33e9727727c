from datetime import timedelta
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from config.database.url import DatabaseUrl
from config.errors import RecrawlError, SettingsError
from config.fragments import set_columns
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
        "RECRAWL_TIMEZONE": "Asia/Tokio",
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
        ({"RETRY_PROBE": "1h", "STATE_ENABLED": "false"}, "STATE_ENABLED"),
        ({"RETRY_TRACK": "true", "STATE_ENABLED": "false"}, "STATE_ENABLED"),
        ({"URLS_STATUS_PENDING": "NULL", "URLS_STATUS_SKIPPED": "-1,NULL"}, "URLS_STATUS_SKIPPED"),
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


def given_as(**values):
    return URL | {f"RECRAWL_{name.upper()}": str(value) for name, value in values.items()}


@pytest.mark.parametrize(
    ("field", "written", "text"),
    [
        ("retry_backoff", "1d 2d 4d", "1d,2d,4d"),
        ("retry_backoff", "6h 1d", "6h,1d"),
        ("retry_backoff", "1 day 2 days", "1d,2d"),
        ("retry_backoff", "1h 30m, 1d", "1h30m,1d"),
        ("retry_backoff", "1h 30m", "1h30m"),
        ("retry_backoff", "OFF", "off"),
        ("retry_probe", "1h;2h\uff0c\uff14h", "1h,2h,4h"),
        ("cooldown_duration", "24H", "1d"),
        ("cooldown_duration", "30\u00a0minutes", "30m"),
        ("cooldown_duration", "1.5 Hours", "1h30m"),
        ("cooldown_duration", "1w", "7d"),
        ("throttle_max_lag", "0.25s", "0.25s"),
        ("throttle_idle", "0.5", "50%"),
        ("history_limit", "\u200b\uff15\uff10", "50"),
        ("retry_track", "\uff34\uff52\uff55\uff45", "true"),
        ("log_level", "DEBUG", "debug"),
        ("timezone", "asia/tokyo", "Asia/Tokyo"),
        ("timezone", "Etc/UTC", "UTC"),
        ("reset_schedule", "@weekly", "0 0 * * 0"),
        ("reset_schedule", "\u201c00 00 * * SUN\u201d", "0 0 * * 0"),
        ("reset_schedule", "@every 60m", "@every 1h"),
        ("metrics_address", "9000", "127.0.0.1:9000"),
        ("urls_status_skipped", "-2 \u22121", "-1,-2"),
        ("urls_status_skipped", "timed out, 'blocked'", "blocked,timed out"),
        ("urls_status_pending", "\u201cqueued\u201d", "queued"),
        ("database_url", "mariadb://u:pw@db:3306/crawl", "mysql://u@db/crawl"),
    ],
)
def test_a_value_as_people_type_it_has_one_text(field, written, text):
    variable = f"RECRAWL_{field.upper()}"
    assert load(given_as(**{field: written})).public_settings()[variable] == text
    assert load(given_as(**{field: text})).public_settings()[variable] == text


@pytest.mark.parametrize(
    ("field", "written", "cause"),
    [
        ("retry_backoff", "1d 12h 2d", "two ways"),
        ("retry_backoff", "1d2d", "same unit twice"),
        ("cooldown_duration", "1d 2d", "same unit twice"),
        ("cooldown_duration", "1M", "minutes or months"),
        ("cooldown_duration", "1 month", "not a duration"),
        ("cooldown_duration", "1\u00b2d", "U+00B2 SUPERSCRIPT TWO"),
        ("history_limit", "1\u200b0", "U+200B ZERO WIDTH SPACE"),
        ("database_max_connections", "1", "from 2 up"),
        ("heartbeat_url", "hc.example/hunter3", "http://"),
        ("heartbeat_url", "https://[hunter3", "http://"),
        ("notify_url_file", "ntfy://hunter3", "without _FILE"),
        ("env_file", "/no/such/file", "cannot read"),
    ],
)
def test_a_value_with_no_single_meaning_is_refused(field, written, cause):
    message = problems(given_as(**{field: written}))
    assert message.startswith(f"RECRAWL_{field.upper()}: ") and cause in message and "hunter" not in message


def test_the_bare_word_null_is_sqls_null(tmp_path):
    settings = load(given_as(urls_status_pending="NULL", urls_status_skipped="null,'NULL'")).settings
    assert (settings.urls_status_pending, settings.urls_status_skipped) == (None, ("null", "NULL"))
    text = "RECRAWL_URLS_STATUS_PENDING=\"'NULL'\"\nRECRAWL_URLS_STATUS_SKIPPED=-1,NULL"
    config = from_file(tmp_path, text)
    assert (config.settings.urls_status_pending, config.settings.urls_status_skipped) == ("NULL", ("-1", None))
    assert config.public_settings()["RECRAWL_URLS_STATUS_PENDING"] == "'NULL'"
    assert load(given_as(urls_status_pending="\"'NULL'\"")).settings.urls_status_pending == "NULL"  # as Docker has it


@pytest.mark.parametrize(
    ("family", "text", "columns"),
    [
        ("mysql", "last_error = NULL, updated_at := NOW()", ["last_error", "updated_at"]),
        ("sqlite", 'urls."updatedAt" = 1, `a``b`=2, [c d] = 3', ["updatedAt", "a`b", "c d"]),
        ("mysql", "note = 'a, b = c; WHERE it''s', n = COALESCE(n, 0) + 1 -- why, x = 1", ["note", "n"]),
        ("mysql", r"note = 'it\'s', /* visited = 1, */ n = 1", ["note", "n"]),
        ("postgresql", "(a, b) = (SELECT a, b FROM t LIMIT 1), tags[1] = ARRAY[1, 2]", ["a", "b", "tags"]),
        ("postgresql", "changed = a IS DISTINCT FROM b, from_host = $$;$$", ["changed", "from_host"]),
    ],
)
def test_the_assigned_columns_are_found(family, text, columns):
    assert set_columns(text, family) == columns


@pytest.mark.parametrize(
    "text",
    [
        "a = 1;",
        "SET a = 1",
        "a = 1 WHERE b = 2",
        "a = (1)WHERE b = 2",
        "a = 'x'WHERE b = 2",
        "a = 1WHERE b = 2",
        "a = 1 order\nby b",
        "a = 1 LIMIT 5",
        "a = t.a FROM t",
        "a = 1 RETURNING a",
        "a = (1",
        "a = 1), b = (2",
        "a = 1 /*!50000 WHERE 1 */",
        "a = 1 /* open",
        "a = 'open",
        r"a = '\'' WHERE b = '\''",
        "a = 1,",
        "last_error",
    ],
)
def test_assignments_cannot_leave_their_list(text):
    assert problems(given_as(urls_set=text)).startswith("RECRAWL_URLS_SET: ")


def test_notification_files_are_read_on_each_call(tmp_path):
    (notify := tmp_path / "notify").write_text("# team\nntfy://a\r\n\njson://b\n")
    (heartbeat := tmp_path / "heartbeat").write_text("https://hc.example/1\n")
    settings = load(given_as(notify_url_file=notify, heartbeat_url_file=heartbeat)).settings
    assert (settings.notify_urls(), settings.heartbeat()) == ("ntfy://a json://b", "https://hc.example/1")
    heartbeat.write_text("hunter3")
    with pytest.raises(SettingsError, match=r"^RECRAWL_HEARTBEAT_URL_FILE: it is not one http"):
        settings.heartbeat()


def test_each_setting_knows_its_source_and_secrets_are_masked(tmp_path):
    (env := tmp_path / "env").write_text(
        "\nRECRAWL_URLS_TABLE=a\nRECRAWL_LOG_LEVEL=debug\nRECRAWL_NOTIFY_URL=x://hunter3"
    )
    secrets = {"heartbeat_url": "https://h/hunter4", "database_password": "hunter5"}
    config = load(given_as(env_file=env, log_level="error", **secrets) | {"TZ": "Asia/Tokyo"})
    shown = {each.variable.removeprefix("RECRAWL_"): (each.text, each.source) for each in config.in_force}
    assert shown["URLS_TABLE"] == ("a", f"{env}, line 2")
    assert shown["NOTIFY_URL"] == ("***", f"{env}, line 4")
    assert shown["LOG_LEVEL"] == ("error", "environment")
    assert shown["TIMEZONE"] == ("Asia/Tokyo", "TZ")
    assert (shown["LEASE_DURATION"], shown["URLS_WHERE"]) == (("30s", "default"), (None, "default"))
    assert "hunter" not in repr(config) and "***" not in config.public_settings().values()


def test_the_option_beats_the_variable_that_names_an_env_file(tmp_path):
    config = from_file(tmp_path, "RECRAWL_URLS_TABLE=a", environ=given_as(env_file="/no/such/file"))
    assert (config.settings.urls_table, config.settings.env_file) == ("a", tmp_path / "env")


@pytest.mark.parametrize(
    ("text", "environ", "remedy"),
    [
        ("TZ=Asia/Tokyo", URL, "RECRAWL_TIMEZONE"),
        ("TZ=Asia/Tokyo", URL | {"TZ": "Asia/Tokyo"}, None),
        ("TZ=Asia/Tokyo\nRECRAWL_TIMEZONE=UTC", URL, None),
        ("PGSSLMODE=require", given_as(database_url="postgres://db/crawl"), "RECRAWL_DATABASE_URL"),
        ("PGSSLMODE=require", URL, None),
        ("RECRAWL_ENV_FILE=other", URL, "cannot name another"),
    ],
)
def test_a_variable_that_counts_only_in_the_environment(tmp_path, text, environ, remedy):
    warnings = from_file(tmp_path, text, environ=environ).warnings
    assert [remedy in warning and "line 1" in warning for warning in warnings] == ([True] if remedy else [])


def test_a_variable_that_is_set_twice_is_named(tmp_path):
    config = from_file(tmp_path, "RECRAWL_URLS_TABLE=a\nRECRAWL_URLS_TABLE=hunter3\n")
    [remark] = config.env_file_remarks
    assert "replaces" in remark and "line 2" in remark and "hunter" not in remark and config.warnings == ()


@pytest.mark.parametrize(
    ("line", "password"),
    [
        ("export RECRAWL_DATABASE_PASSWORD=a", "a"),
        (r"RECRAWL_DATABASE_PASSWORD=a\t\\b", r"a\t\\b"),
        (r"RECRAWL_DATABASE_PASSWORD='a\t\\b # c\'", "a\\t\\\\b # c\\"),
        (r'RECRAWL_DATABASE_PASSWORD="a\t\\b\$c\"d\'e"', "a\\t\\b$c\"d\\'e"),
        ("RECRAWL_DATABASE_PASSWORD=a # old", "a"),
        ("RECRAWL_DATABASE_PASSWORD='a' # old", "a"),
        ("RECRAWL_DATABASE_PASSWORD\uff1d\uff41", "\uff41"),
        ("OTHER='open\nRECRAWL_DATABASE_PASSWORD='a'", "a"),
        ("OTHER=b\\\nRECRAWL_DATABASE_PASSWORD=a\n; RECRAWL_DATABASE_PASSWORD=b", "a"),
    ],
)
def test_a_password_in_an_env_file_arrives_unchanged(tmp_path, line, password):
    config = from_file(tmp_path, line)
    assert (config.settings.connection().password, config.env_file_remarks, config.warnings) == (password, (), ())


@pytest.mark.parametrize(
    "message",
    [
        "No row has `https://h.example:8080/users/@bob`.",
        "http://h.example:8080?to=bob@h.example and HTTP://[::1]:80/@a",
        "https://h.example/a:b@c was written by bob@h.example",
        "mysql://crawler@db:3306/crawl: Access denied for user 'crawler'@'10.0.0.1'",
        "Write it as mysql://USER:PASSWORD@HOST/NAME.",
    ],
)
def test_a_message_without_a_password_is_left_alone(message):
    assert str(RecrawlError(message)) == message


@pytest.mark.parametrize("start", ["mysql://u", "postgresql+asyncpg://me@corp", "jdbc:mariadb://", "typo://u"])
@pytest.mark.parametrize("password", ["hunter2", "8080/@hunter2", "a b@c/hunter2?#", "https://hunter2"])
def test_a_database_password_never_shows_in_a_message(start, password):
    assert str(RecrawlError(f"`{start}:{password}@db/crawl` is wrong.")) == f"`{start}:***@db/crawl` is wrong."


def test_a_web_address_loses_only_its_password():
    assert str(RecrawlError("https://u:p@ss@h.example/@bob")) == "https://u:***@h.example/@bob"


def test_the_files_of_jobs_are_read_together_and_again(tmp_path):
    def write(command_name, statement_name):
        (tmp_path / "crontab").write_text(f"# name: {command_name}\n@daily true")
        (tmp_path / "jobs.sql").write_text(f"-- name: {statement_name}\n-- schedule: @daily\nDELETE FROM log;")

    def names(config):
        return [job.name for job in (*config.crontab.commands, *config.sql_jobs)]

    write("tidy", "prune")
    environ = given_as(crontab=tmp_path / "crontab", sql_jobs=tmp_path / "jobs.sql", reset_schedule="off")
    config = load(environ, reserved_names=["reset"])
    write("a", "b")
    assert (names(config), names(config.reloaded())) == (["tidy", "prune"], ["a", "b"])
    write("a", "a")
    with pytest.raises(SettingsError, match=r"^RECRAWL_SQL_JOBS: .*line 1"):
        config.reloaded()
    write("reset", "reset")
    with pytest.raises(SettingsError, match=r"^RECRAWL_CRONTAB: .*\nRECRAWL_SQL_JOBS: "):
        config.reloaded()

    write("a", "b")
    no_database = environ | {"RECRAWL_DATABASE_URL": ""}
    assert names(load(no_database, needs_database=False)) == ["a", "b"]
    with pytest.raises(SettingsError, match=r"^RECRAWL_DATABASE_URL: it is not set"):
        load(no_database, needs_database=None)
    assert load(URL).sql_jobs == ()
