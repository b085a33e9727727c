"""The command group, and the one place where errors become messages and exit statuses."""

import json
import signal
from pathlib import Path

import click
import structlog

from config.errors import RecrawlError, UsageError
from config.textfile import is_utf8
from scheduler import logs
from scheduler.cli import inspecting, operating, running, urls
from scheduler.cli.session import Session

log = structlog.get_logger()


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--env-file", type=click.Path(path_type=Path), help="Read RECRAWL_* variables from this file too.")
@click.version_option(package_name="recrawl", message="recrawl %(version)s")
@click.pass_obj
def recrawl(session: Session, env_file: Path | None) -> None:
    """Put a crawler's temporarily failed URLs back in its queue, on schedule.

    Set RECRAWL_DATABASE_URL, then try `recrawl check`. `recrawl demo` needs no set-up.
    """
    session.env_file = env_file


for module in (running, inspecting, operating, urls):
    for command in module.COMMANDS:
        recrawl.add_command(command)


def run(arguments: list[str]) -> int:
    options = arguments[: arguments.index("--")] if "--" in arguments else arguments
    session = Session(as_json="--json" in options)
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
    for problem in str(error).split("\n"):
        if session.logs_json:
            log.error("failed", error_code=error.code, error=problem)
        else:
            click.echo(f"error: {logs.printable(problem)}", err=True)
    if session.as_json:
        click.echo(json.dumps(session.on_failure(error), default=session.time))
    return error.exit_status
