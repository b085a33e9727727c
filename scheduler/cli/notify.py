"""`recrawl notify`."""

from config.errors import RecrawlError, SettingsError
from scheduler.cli.options import examples, reporting, subcommand
from scheduler.cli.session import Session
from scheduler.notify import messages
from scheduler.notify.heartbeat import ping
from scheduler.notify.receivers import read_receivers


class NotSent(RecrawlError):
    code = "not_sent"


@subcommand(epilog=examples("RECRAWL_NOTIFY_URL=ntfys://ntfy.example/crawler recrawl notify"))
@reporting
def notify(session: Session) -> None:
    """Send a test message to each receiver in RECRAWL_NOTIFY_URL."""
    settings = session.load(needs_database=False).settings
    receivers = read_receivers(settings)
    if not (receivers or settings.heartbeat()):
        raise SettingsError(
            "RECRAWL_NOTIFY_URL: it is not set. Set it to an Apprise URL; docs/notifications.md has examples."
        )
    message = messages.trial(messages.Origin.of(settings))
    failures = {each.name: each.send(message) for each in receivers}
    if settings.heartbeat():
        failures["the heartbeat's URL"] = ping(settings)
    sent = [name for name, reason in failures.items() if not reason]
    if len(sent) < len(failures):
        problems = [f"Not sent to {name}: {reason}. Check its URL." for name, reason in failures.items() if reason]
        raise NotSent("\n".join(problems) + (f" It was sent to {' and '.join(sent)}." if sent else ""))
    session.show({"sent": sent}, [f"Sent a test message to {name}." for name in sent])
