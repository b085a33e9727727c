from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from config.schedule import Schedule
from config.times import parse_instant
from tests.conftest import only

BERLIN = "Europe/Berlin"


@pytest.mark.parametrize(
    ("text", "zone", "after", "expected"),
    [
        ("10 6 * * 2", "UTC", "2027-01-01", ["2027-01-05T06:10"]),
        ("0 5 * * 7", "UTC", "2027-01-01", ["2027-01-03T05:00"]),
        ("0 5 * * 0", "UTC", "2027-01-01", ["2027-01-03T05:00"]),
        ("0 5 * * SUN", "UTC", "2027-01-01", ["2027-01-03T05:00"]),
        ("0 5 13 * fri", "UTC", "2027-01-02", ["2027-01-08T05:00", "2027-01-13T05:00", "2027-01-15T05:00"]),
        ("0 5 */2 * 1", "UTC", "2027-01-01", ["2027-01-11T05:00"]),
        ("0 5 * * fri-sun", "UTC", "2027-01-02", ["2027-01-02T05:00", "2027-01-03T05:00", "2027-01-08T05:00"]),
        ("0 5 * * sun-sun", "UTC", "2027-01-02", ["2027-01-03T05:00", "2027-01-10T05:00"]),
        ("0 0 29 feb *", "UTC", "2027-01-01", ["2028-02-29T00:00"]),
        ("0 0 * * *", BERLIN, "2026-03-29T01:00", ["2026-03-30T00:00"]),
        ("30 2 * * *", BERLIN, "2026-03-29T00:00", ["2026-03-29T03:00", "2026-03-30T02:30"]),
        ("30 2 * * *", BERLIN, "2026-10-25T02:10+01:00", ["2026-10-26T02:30"]),
        ("30 2 * * *", BERLIN, "2026-10-25T00:00", ["2026-10-25T02:30+02:00", "2026-10-26T02:30"]),
        ("30 * * * *", BERLIN, "2026-10-25T02:00+02:00", ["2026-10-25T02:30+02:00", "2026-10-25T02:30+01:00"]),
        ("0 5 * * *", "Asia/Tokyo", "2027-01-01T00:00Z", ["2027-01-02T05:00+09:00"]),
        ("@minutely", "UTC", "2027-01-01", ["2027-01-01T00:01"]),
        ("@every 1 day", "UTC", "2027-01-01", ["2027-01-02"]),
        ("\uff10\u3000\uff15\u00a0* * *", "UTC", "2027-01-01", ["2027-01-01T05:00"]),
        ("@weekly", "UTC", "2027-01-01", ["2027-01-03"]),
        ("@yearly", "UTC", "2027-01-01", ["2028-01-01"]),
        ("@every 7m", "UTC", "1970-01-01T01:00", ["1970-01-01T01:03", "1970-01-01T01:10"]),
        ("off", "UTC", "2027-01-01", []),
    ],
)
def test_next_times(text, zone, after, expected):
    zone = ZoneInfo(zone)
    times = Schedule.parse(text, zone).upcoming(parse_instant(after, zone), len(expected) or 1)
    assert times == [parse_instant(time, zone) for time in expected]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0 5 30 2 *", "never fires"),
        ("0 5 31 apr,jun *", "never fires"),
        ("0 0 5 * * *", "six fields"),
        ("0 5 * * * node reset.js >> /var/log/reset.log 2>&1", "whole crontab line"),
        ("0 5 * * * reset.sh", "whole crontab line"),
        ("@daily reset.sh", "whole crontab line"),
        ("0 5 * *", "five fields"),
        ("0 24 * * *", "hour field"),
        ("0 5 L * *", "day-of-month field"),
        ("0 5 * * 8", "day-of-week field"),
        ("0 5 \u2217 * *", "ASTERISK OPERATOR"),
        ("@dialy", "@daily"),
        ("@reboot", "not a schedule"),
        ("@every 30", "number and a unit"),
        ("@every 0.5s", "whole number"),
    ],
)
def test_refusals_name_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        Schedule.parse(text, UTC)


@given(
    text=st.sampled_from(["30 2 * * *", "*/20 * * * *", "0 0 * * *", "15,45 1-3 * * *", "@every 50m"]),
    change=st.sampled_from([(BERLIN, "2026-03-29"), (BERLIN, "2026-10-25"), ("America/Santiago", "2026-09-06")]),
    minutes=st.integers(0, 3000),
)
def test_the_latest_time_is_the_last_of_the_coming_ones(text, change, minutes):
    schedule = Schedule.parse(text, ZoneInfo(change[0]))
    after = datetime.fromisoformat(change[1]).replace(tzinfo=UTC) - timedelta(days=1)
    until = after + timedelta(minutes=minutes)
    passed = [time for time in schedule.upcoming(after, 160) if time <= until]
    assert schedule.latest(after=after, until=until) == (passed[-1] if passed else None)


@only("sqlite")
def test_the_command_needs_no_database(crawl):
    report = crawl.report("schedule", "--from", "2027-01-01", "--count", 2, database_url=None, TZ="Asia/Tokyo")
    assert report["jobs"] == {"reset": ["2027-01-01T05:00:00+09:00", "2027-01-02T05:00:00+09:00"]}
    assert "ISO 8601" in crawl.report("schedule", "--from", "tomorrow", code=2)["error"]["message"]
