"""migrate and uninstall: the commands on recrawl's own tables."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict

import click

from config.errors import UsageError
from config.times import utc_now
from config.wording import counted
from jobs.admin import removal
from jobs.admin.setup import create_tables, setup_sql
from jobs.assembly import Assembly
from jobs.errors import LoginRefused, NoSuchTable, Unreachable, WouldStopSubscribers
from jobs.state.migrate import REVISIONS
from scheduler.cli.connecting import connect
from scheduler.cli.options import examples, reporting, subcommand
from scheduler.cli.session import Session, stateful
from scheduler.cli.terminal import Block, Verbatim
from scheduler.observe.logs import printable

_HOSTS_NAMED = 10


@subcommand(epilog=examples("recrawl migrate", "recrawl migrate --sql > for-the-dba.sql"))
@click.option("--sql", "print_sql", is_flag=True, help="Print the statements for a DBA, and change nothing.")
@click.option("--schema-only", is_flag=True, help="Print only the tables' definitions, for a PostgreSQL subscriber.")
@click.option("--yes", "-y", is_flag=True, help="Go on even if a publication would include the new tables.")
@reporting
def migrate(session: Session, print_sql: bool, schema_only: bool, yes: bool) -> None:
    """Create, upgrade or repair recrawl's own tables."""
    config, print_sql = session.load(), print_sql or schema_only
    assembly = session.open(config if config.settings.cooldown_enabled else stateful(config))
    with suppress(NoSuchTable, Unreachable, LoginRefused):  # The statements can be printed without a database.
        assembly = connect(session, config).assembly
    if print_sql:
        script = setup_sql(assembly, is_schema_only=schema_only)
        session.show({"sql": script}, map(Verbatim, script.expandtabs(4).splitlines()))
        return
    try:
        changed = create_tables(assembly, is_confirmed=yes)
    except WouldStopSubscribers as error:
        if not session.can_ask:
            raise
        session.remark("warning", str(error))
        session.confirm("Does each subscriber have the new tables?", otherwise="No table was created.")
        changed = create_tables(assembly, is_confirmed=True)
    text: list[Block] = [f"The tables are {'now' if changed else 'already'} at version {REVISIONS[-1]}."]
    dropped, drops = _drop_unused_tables(assembly) if assembly.store.is_enabled else ([], "")
    if dropped:
        text.append(f"Dropped {counted(len(dropped), 'empty table')} that recrawl no longer uses.")
    if drops:
        text.append("recrawl no longer uses these tables. They have rows, or this account may not drop them:")
        text += map(Verbatim, drops.splitlines())
    data = {"version": REVISIONS[-1], "changed": changed or bool(dropped), "dropped": dropped, "left_to_drop": drops}
    session.show(data, text)


def _drop_unused_tables(assembly: Assembly) -> tuple[Sequence[str], str]:
    """Returns those that were dropped, and the statements that would drop the others."""
    database, schema = assembly.database, assembly.store.schema
    dropped = removal.drop_unused_tables(database, schema)
    return dropped, _script(removal.drop_statements(database, schema, removal.unused_tables(database, schema)))


@subcommand(epilog=examples("recrawl uninstall", "recrawl uninstall --sql > for-the-dba.sql"))
@click.option("--sql", "print_sql", is_flag=True, help="Print the statements for a DBA, and change nothing.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@reporting
def uninstall(session: Session, print_sql: bool, yes: bool) -> None:
    """Drop recrawl's own tables.

    The crawler's tables stay as they are.
    """
    assembly = session.open(stateful(session.load()))
    database, schema = assembly.database, assembly.store.schema
    tables = removal.our_tables(database, schema)
    script = _script(removal.drop_statements(database, schema, tables))
    losses = removal.losses(database, schema, utc_now()) if tables else []
    data = {"tables": tables, "queues": list(map(asdict, losses)), "sql": script, "dropped": False}
    if print_sql:
        notes = (f"-- {printable(line)}" for line in _what_is_lost(losses))
        session.show(data, map(Verbatim, [*notes, *script.splitlines()]))
        return
    if not tables:
        session.show(data, ["This database has none of recrawl's tables."])
        return
    removal.refuse_if_in_use(database, schema)
    for line in _what_is_lost(losses):
        session.remark("warning", line)
    if not (yes or session.can_ask):
        raise UsageError(f"Give --yes to drop recrawl's {counted(len(tables), 'table')}.")
    if not yes:
        session.confirm(f"Drop recrawl's {counted(len(tables), 'table')}?", otherwise="No table was dropped.")
        removal.refuse_if_in_use(database, schema)
    removal.drop_tables(database, schema, tables)
    kept = [f"The schema `{schema}` stays."] if assembly.settings.state_schema else []
    kept += ["The cooldown table stays, because the crawler writes it."] * assembly.settings.cooldown_enabled
    session.show(data | {"dropped": True}, [f"Dropped {counted(len(tables), 'table')}.", *kept])


def _what_is_lost(losses: Sequence[removal.QueueLoss]) -> Iterator[str]:
    if losses[1:]:
        yield f"{len(losses)} queues share these tables, and all are uninstalled."
    for loss in losses:
        yield f"The queue `{loss.queue}` loses its history, its pauses and its URLs' attempts."
        if hosts := loss.paused_hosts:
            more = f" and {len(hosts) - _HOSTS_NAMED:,} more" if hosts[_HOSTS_NAMED:] else ""
            yield f"These hosts are paused, and any later reset releases them: {', '.join(hosts[:_HOSTS_NAMED])}{more}."
        if loss.parked:
            yield f"Any later reset releases the {counted(loss.parked, 'parked URL')}."


def _script(statements: Sequence[str]) -> str:
    return "".join(f"{statement};\n" for statement in statements)
