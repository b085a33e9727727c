"""What the two secret URLs have in common: a time limit on each request, and reasons that never quote the URL."""

import smtplib
import ssl
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from traceback import walk_tb
from typing import Literal, NamedTuple
from urllib.error import HTTPError

_TIME_LIMIT = 60  # seconds; a socket's own time-out does not end a reply that comes a byte at a time
_MAY_MEAN_TOO_LONG = (400, 413, 414, 422, 431)
_GATEWAY_TIME_OUT, _MAILBOX_FULL_OR_TOO_LONG = 504, 552


class NotSent(NamedTuple):
    reason: str
    # `unreachable`: so would any other message be. `unsure`: it may have arrived all the same.
    kind: Literal["unreachable", "refused", "too long", "unsure"] = "unsure"


_NO_ANSWER = NotSent("it did not answer in time")


def attempt(send: Callable[[], NotSent | None]) -> NotSent | None:
    """Like `send`, it returns why the request failed, or None if it worked. It never raises."""
    outcome: SimpleQueue[NotSent | None] = SimpleQueue()

    def work() -> None:
        try:
            outcome.put(send())
        except Exception as error:
            outcome.put(because_of(error))

    try:
        threading.Thread(target=work, name="send", daemon=True).start()
        return outcome.get(timeout=_TIME_LIMIT)
    except RuntimeError:
        return NotSent("no thread could be started", "unreachable")
    except Empty:
        return _NO_ANSWER


def because_of_status(status: int) -> NotSent:
    reason = f"it answered with HTTP status {status}"
    if status in _MAY_MEAN_TOO_LONG:
        return NotSent(reason, "too long")
    return NotSent(reason, "unsure" if status == _GATEWAY_TIME_OUT else "refused")


def because_of(error: BaseException) -> NotSent:
    """An exception's own text may hold the URL, so only its kind and its numbers are used."""
    match error:
        case HTTPError():
            error.close()
            return because_of_status(error.code)
        case smtplib.SMTPAuthenticationError():
            return NotSent("the mail server refused the user or the password", "unreachable")
        case smtplib.SMTPRecipientsRefused():
            codes = ", ".join(str(code) for code, _ in error.recipients.values())
            return NotSent(f"the mail server refused a recipient with code {codes}", "refused")
        case smtplib.SMTPResponseException():
            reason = f"the mail server answered with code {error.smtp_code}"
            return NotSent(reason, "too long" if error.smtp_code == _MAILBOX_FULL_OR_TOO_LONG else "refused")
        case ssl.SSLCertVerificationError():
            return NotSent("its TLS certificate is not trusted", "unreachable")
        case ssl.SSLError():
            return NotSent("the TLS handshake failed", "unreachable")
        case TimeoutError():
            return _NO_ANSWER._replace(kind="unreachable") if _was_connecting(error) else _NO_ANSWER
        case OSError(errno=int(), strerror=str(text)):
            return NotSent(f"the connection failed ({text})", "unreachable" if _was_connecting(error) else "unsure")
    cause = error.__cause__ or error.__context__
    return because_of(cause) if cause else NotSent(f"the request failed ({type(error).__name__})")


def _was_connecting(error: BaseException) -> bool:
    """Then nothing has been sent. The same errors come from a connection that breaks after the message has gone."""
    steps = {frame.f_code.co_name for frame, _ in walk_tb(error.__traceback__)}
    return not steps.isdisjoint(("create_connection", "do_handshake"))
