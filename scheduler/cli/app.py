"""The `recrawl` command. It is the one place where errors become messages and exit statuses."""

import os
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module

import click

from config.errors import RecrawlError, UsageError
from config.textfile import is_utf8
from scheduler.cli.options import Group, env_file_option, examples
from scheduler.cli.session import Session
from scheduler.observe import logs

# Each command's module, and the first line of its help. So `recrawl --help` imports none of them.
COMMANDS = {
    "check": ("checking", "Check the settings against the database."),
    "config": ("checking", "List each setting and where it came from."),
    "cooldown": ("cooldowns", "Edit and list the cooldown list."),
    "demo": ("serving", "Run the daemon on a simulated crawl until Ctrl-C."),
    "explain": ("explain", "Say why a URL is waiting, or tell a host's story."),
    "history": ("history", "List past runs, newest first."),
    "hosts": ("listing", "List hosts, those with most skipped URLs first."),
    "init": ("init", "Write the files that take over from a crontab's reset."),
    "mark": ("urls", "Set rows to visited or skipped, as the crawler would."),
    "migrate": ("tables", "Create, upgrade or repair recrawl's own tables."),
    "notify": ("notify", "Send a test message to each receiver in RECRAWL_NOTIFY_URL."),
    "pause": ("operating", "Pause a job's scheduled runs, or a host, on all replicas."),
    "report": ("report", "Show what became of the releases."),
    "resume": ("operating", "End the pause of a job or a host."),
    "revive": ("urls", "Forget URLs' past attempts."),
    "run": ("running", "Run one job now."),
    "schedule": ("checking", "List the coming run times. It needs no database."),
    "serve": ("serving", "Run the jobs on their schedules until SIGTERM."),
    "status": ("status", "Show the daemons, the queue and each job."),
    "uninstall": ("tables", "Drop recrawl's own tables."),
    "urls": ("listing", "List skipped URLs, and what holds each back."),
}


class _LazyCommands(Mapping[str, click.Command]):
    """Imports a command's module only when that command is used."""

    def __getitem__(self, name: str) -> click.Command:
        found: click.Command = getattr(import_module(f"scheduler.cli.{COMMANDS[name][0]}"), name)
        return found

    def __iter__(self) -> Iterator[str]:
        return iter(COMMANDS)

    def __len__(self) -> int:
        return len(COMMANDS)


class _LazyGroup(Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])


@click.group(
    cls=_LazyGroup,
    commands=_LazyCommands(),
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=examples(
        "export RECRAWL_DATABASE_URL=mysql://USER:PASSWORD@HOST/NAME",
        "recrawl init",
        "recrawl check",
        "recrawl serve --env-file /etc/recrawl/recrawl.env",
    ),
)
@env_file_option
@click.version_option(package_name="recrawl", message="recrawl %(version)s")
def recrawl() -> None:
    """Put a crawler's temporarily failed URLs back in its queue, on schedule.

    Set RECRAWL_DATABASE_URL, then try `recrawl check`. `recrawl demo` needs no set-up.
    """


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
