"""The options and kinds of argument that several commands share, and examples in `--help`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import click

from jobs.queue.tables.hosts import Host, host_of_entry
from scheduler.cli.session import Session

F = TypeVar("F", bound=Callable[..., object])


class Command(click.Command):
    """Its epilog is a list of examples, which are never wrapped."""

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            for line in (self.epilog or "").splitlines():
                formatter.write(f"  {line}\n")


class Group(Command, click.Group):
    command_class = Command
    group_class = type  # Click's way to say that a sub-group is of this class too.


subcommand = partial(click.command, cls=Command)


def examples(*lines: str) -> str:
    return "\n".join(lines)


def env_file_option(command: F) -> F:
    def remember(context: click.Context, _: click.Parameter, path: Path | None) -> None:
        session = context.find_object(Session)
        assert session is not None
        if path and session.env_file not in (None, path):
            raise click.UsageError("--env-file is given twice, and only one file can be read. Keep one.", context)
        session.env_file = path or session.env_file

    return click.option(
        "--env-file",
        type=click.Path(path_type=Path),
        expose_value=False,
        callback=remember,
        help="Read RECRAWL_* variables from this file too.",
    )(command)


def with_session(command: F) -> F:
    """Adds --env-file, and passes the `Session` as the first argument."""
    return env_file_option(click.pass_obj(command))  # type: ignore[return-value]


def reporting(command: F) -> F:
    """Add --json too, which `Session` has already seen: a usage error must be JSON as well."""
    return click.option("--json", is_flag=True, expose_value=False, help="Print one JSON object.")(
        with_session(command)
    )


def parse_host(text: str) -> Host:
    host = host_of_entry(text)
    if host is None or "*" in (name := host.name.removeprefix("*.")) or name.startswith("."):
        raise ValueError(
            f"`{text}` is not a host. Write a name such as example.com, or '*.example.com' for the hosts under it. "
            "Add a port to cover only that one."
        )
    return host


LIMIT = click.IntRange(1, 10**9)
host_option = partial(click.option, "--host", "hosts", type=parse_host, multiple=True, metavar="HOST")
csv_option = click.option("--csv", "as_csv", is_flag=True, help="Print CSV with a header row.")
