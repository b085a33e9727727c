"""The one place where errors become messages and exit statuses."""

import os
import signal
import sys
from contextlib import suppress

import click

from config.errors import RecrawlError, UsageError
from config.textfile import is_utf8
from scheduler.cli.commands import recrawl
from scheduler.cli.session import Session
from scheduler.observe import logs


def run(arguments: list[str]) -> int:
    options = arguments[: arguments.index("--")] if "--" in arguments else arguments
    session = Session(as_json="--json" in options)
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115 (it is None if we were started with `>&-`)
    logs.configure()
    try:
        if not all(map(is_utf8, arguments)):
            raise UsageError("An argument is not valid UTF-8. Retype it.")
        return recrawl.main(arguments, prog_name="recrawl", obj=session, standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        hint = f"See `{context.command_path if context else 'recrawl'} --help`."
        return _fail(session, UsageError(f"{' '.join(error.format_message().split())} {hint}"))
    except click.Abort:
        return 128 + signal.SIGINT
    except RecrawlError as error:
        return _fail(session, error)
    finally:
        session.close()


def _fail(session: Session, error: RecrawlError) -> int:
    session.report(error)
    if session.as_json:
        with suppress(RecrawlError):  # The failure may be that stdout cannot be written.
            session.show(session.on_failure(error), [])
    return error.exit_status
