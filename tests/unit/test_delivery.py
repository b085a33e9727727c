"""The outbox against real servers that refuse, stall, or take only short messages."""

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
    """Delivers with no waits, until `until` holds or nothing is left. Returns the log."""
    monkeypatch.setattr(outbox, "retry_delay", lambda tries: 0)
    monkeypatch.setattr(outbox, "SECOND_COPY_AFTER", 0)

    def send(url, *messages, until=lambda: False):
        box = outbox.Outbox(settings(notify_url=url), wake=lambda: None)
        for message in messages:
            box.add(message, on_delivery=lambda: None)
        with capture_logs() as log:
            wait_for(lambda: box.deliver() is None or until())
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
    assert web.titles == ["long", "short"] and "line 19" in web.messages[0]["message"]


@pytest.mark.parametrize("status", [400, 403, 500])
def test_a_message_that_is_always_refused_holds_up_no_other(start, send, status):
    web = start(WebServer())
    web.refuses = lambda message: message["title"] == "long" and status
    send(web.url, LONG, SHORT, until=lambda: web.requests > 20)
    assert web.titles == ["short"]


def test_a_receiver_that_stalls_holds_up_no_other_and_gets_two_copies_at_most(start, send):
    stalling, web = start(WebServer()), start(WebServer())
    stalling.is_answering.clear()
    send(f"{stalling.url} {web.url}", LONG, SHORT, until=lambda: len(web.messages) == 2)
    assert stalling.requests <= 1
    wait_for(lambda: stalling.requests)
    log = send(f"{stalling.url}?rto=0.2", LONG, SHORT)
    assert stalling.requests == 1 + 4 and {line["error"] for line in log} == {"it did not answer in time"}


def test_an_address_that_the_mail_server_refuses_costs_the_other_two_copies_at_most(start, send):
    mail = start(MailServer())
    log = send(f"{mail.url},nobody@example.com", LONG, SHORT)
    assert sorted(mail.titles) == ["long", "long", "short", "short"]
    assert {line["error"] for line in log} == {"the mail server refused a recipient with code 550"}


def test_a_receiver_that_is_down_is_tried_for_as_long_as_that_lasts(send, monkeypatch):
    tries = []
    monkeypatch.setattr(outbox, "retry_delay", lambda count: tries.append(count) or 0)
    log = send(f"json://127.0.0.1:{free_port()}/", SHORT, until=lambda: len(tries) > 4)
    assert len(log) > 4 and {line["action"] for line in log} == {"retrying"}


@pytest.mark.parametrize(
    ("change", "words"),
    [({"reply": b"OK (not found)"}, "did not count"), ({"redirect": "/login"}, "redirected"), ({"reply": b"OK"}, None)],
)
def test_a_heartbeat_that_only_seems_to_be_taken(start, change, words):
    web = start(WebServer())
    vars(web).update(change)
    failure = ping(settings(heartbeat_url=web.heartbeat_url))
    assert words in failure if words else failure is None
