"""`migrate`: our tables, and the default cooldown table for a crawler that has none."""

import sqlalchemy as sa
import structlog

from jobs.assembly import Assembly
from jobs.errors import LoginRefused, Unreachable
from jobs.queue.tables.cooldowns import default_table
from jobs.state.migrate import migrate, migration_sql, repair, stored_revision, table_definitions
from jobs.state.schema import VERSION_TABLE
from jobs.state.tables import State

log = structlog.get_logger()


def create_tables(assembly: Assembly, *, is_confirmed: bool) -> bool:
    """Create, upgrade or repair the tables, and return whether anything was changed."""
    assembly.store.queue_name()  # a wrong table name is refused before anything is created
    database, schema, changed = assembly.database, assembly.store.schema, False
    if assembly.store.is_enabled:
        changed = migrate(database, schema, is_confirmed=is_confirmed) | repair(database, schema)
    assembly.store.for_writing()  # it checks the grants
    if (table := default_table(assembly.settings, assembly.database.url.schema)) is not None:
        with assembly.database.connect() as conn:
            if not sa.inspect(conn).has_table(table.name, table.schema):
                conn.execute(sa.schema.CreateTable(table, if_not_exists=True))
                return True
    return changed


def setup_sql(assembly: Assembly, *, is_schema_only: bool) -> str:
    """What is missing from the database, or everything if it cannot be asked."""
    database, schema, dialect = assembly.database, assembly.store.schema, assembly.database.engine.dialect
    statements: list[sa.schema.BaseDDLElement] = []
    if assembly.settings.state_schema:
        statements.append(sa.schema.CreateSchema(assembly.settings.state_schema, if_not_exists=True))
    if (table := default_table(assembly.settings, database.url.schema)) is not None:
        statements.append(sa.schema.CreateTable(table, if_not_exists=True))
    script = "".join(f"{str(statement.compile(dialect=dialect)).strip()};\n\n" for statement in statements)
    if not assembly.settings.state_enabled:
        return script
    if is_schema_only:
        return script + "".join(f"{statement};\n\n" for statement in table_definitions(database, schema).values())
    try:
        start = stored_revision(database, schema)
    except (Unreachable, LoginRefused) as error:
        log.warning("printing the statements of a first install", error=error.cause)
        start = None
    script += migration_sql(database, schema, start)
    if database.url.family != "sqlite":
        tables = [
            *State(database, schema, "").metadata.tables.values(),
            sa.table(VERSION_TABLE, schema=schema),
        ]
        script += "-- The daemon's account needs:\n"
        if schema and database.url.family == "postgresql":
            script += f"-- GRANT USAGE ON SCHEMA {dialect.identifier_preparer.quote_schema(schema)} TO <account>;\n"
        for name in map(dialect.identifier_preparer.format_table, tables):
            script += f"-- GRANT SELECT, INSERT, UPDATE, DELETE ON {name} TO <account>;\n"
    return script
