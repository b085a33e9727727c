"""The outbox against real servers that refuse, stall, or take only short messages."""

import time
from contextlib import ExitStack

import pytest
from structlog.testing import capture_logs

from config.loading import load
from scheduler.notify import outbox
from scheduler.notify.heartbeat import ping
from scheduler.notify.messages import Message
from scheduler.notify.receivers import read_receivers
from tests.support.processes import environment
from tests.support.receivers import MailServer, WebServer
from tests.support.servers import free_port, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:.*imghdr:DeprecationWarning")  # which a plug-in of Apprise imports

LONG = Message("long", ["It failed."], "failure", [f"line {number} {'x' * 290}" for number in range(20)])
SHORT = Message("short", ["It failed too."], "failure")


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield stack.enter_context


def settings(**variables):
    return load(environment(variables), needs_database=False).settings


@pytest.fixture
def send(monkeypatch):
    """Delivers with no waits, until every try is over or `until` holds. Returns the log."""
    monkeypatch.setattr(outbox, "WAITS", [0] * len(outbox.WAITS))

    def send(url, *messages, until=None):
        box = outbox.Outbox(settings(notify_url=url))
        with capture_logs() as log:
            for message in messages:
                box.add(message.title, message)
            wait_for(until or (lambda: sum(line.get("action") != "retrying" for line in log) == len(messages)))
        return log

    return send


def test_a_message_is_cut_to_its_services_limit_and_keeps_its_last_lines(start, monkeypatch):
    web = start(WebServer())
    monkeypatch.setattr("apprise.plugins.discord.NotifyDiscord.notify_url", f"http://{web.address}")
    [discord] = read_receivers(settings(notify_url=f"discord://{'1' * 18}/{'t' * 64}"))
    assert discord.send(LONG) is None and web.requests == 1
    content = web.messages[0]["content"]
    assert 900 < len(content) <= 2000 and "It failed." in content and content.endswith(LONG.output[-1])


@pytest.mark.parametrize("status", [400, 413])
def test_a_receiver_that_takes_only_short_messages_gets_shorter_ones(start, send, status):
    web = start(WebServer())
    web.refuses = lambda message: len(message["message"]) > 500 and status
    send(web.url, LONG, SHORT)
    assert sorted(web.titles) == ["long", "short"]
    assert "line 19" in web.messages[web.titles.index("long")]["message"]


@pytest.mark.parametrize("status", [400, 403, 500])
def test_a_message_that_is_always_refused_holds_up_no_other(start, send, status):
    web = start(WebServer())
    web.refuses = lambda message: message["title"] == "long" and status
    send(web.url, LONG, SHORT)
    assert web.titles == ["short"]
    assert web.requests == len(outbox.WAITS) + 1


def test_a_receiver_that_stalls_holds_up_no_other(start, send):
    stalling, web = start(WebServer()), start(WebServer())
    stalling.is_answering.clear()
    send(f"{stalling.url} {web.url}", LONG, SHORT, until=lambda: len(web.messages) == 2)
    assert not stalling.messages


def test_later_news_ends_the_tries_at_a_message(start, monkeypatch):
    web = start(WebServer())
    web.refuses = lambda message: message["title"] == "long" and 500
    monkeypatch.setattr(outbox, "WAITS", [0, 0.5])
    box = outbox.Outbox(settings(notify_url=web.url))
    box.add("job", LONG)
    box.add("job", SHORT)
    wait_for(lambda: web.requests == 2)
    time.sleep(1)
    assert (web.titles, web.requests) == (["short"], 2)


def test_a_mail_server_gets_the_documented_time(start):
    [receiver] = read_receivers(settings(notify_url=start(MailServer()).url))
    assert receiver._apprise[0].socket_connect_timeout == 30


def test_a_reason_holds_no_word_of_the_url():
    [receiver] = read_receivers(settings(notify_url=f"ntfy://127.0.0.1:{free_port()}/t0pic?mode=private"))
    reason = receiver.send(SHORT)
    assert "Connection error" in reason
    assert "t0pic" not in reason


@pytest.mark.parametrize(
    ("change", "words"),
    [({"reply": b"OK (not found)"}, "did not count"), ({"redirect": "/login"}, "redirected"), ({"reply": b"OK"}, None)],
)
def test_a_heartbeat_that_only_seems_to_be_taken(start, change, words):
    web = start(WebServer())
    vars(web).update(change)
    failure = ping(settings(heartbeat_url=web.heartbeat_url))
    assert words in failure if words else failure is None


def test_each_receiver_gets_a_message_once_after_their_file_was_edited(start, tmp_path):
    first, second, third = servers = [start(WebServer()) for _ in range(3)]
    (tmp_path / "urls").write_text(first.url)
    box = outbox.Outbox(settings(notify_url_file=tmp_path / "urls"))
    for message, receivers in ((SHORT, servers), (LONG, [third])):
        (tmp_path / "urls").write_text("\n".join(receiver.url for receiver in receivers))
        box.add(message.title, message)
        wait_for(lambda: all(message.title in each.titles for each in receivers))  # noqa: B023
        box.wait(5)
    assert (first.titles, second.titles, third.titles) == (["short"], ["short"], ["short", "long"])
