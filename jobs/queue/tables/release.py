"""The write that puts a URL back: its status becomes pending, along with whatever RECRAWL_URLS_SET assigns."""

import sqlalchemy as sa

from config.errors import suggest
from config.fragments import set_columns
from config.settings import UrlTableSettings
from jobs.db.dialect import Column, Condition, explain
from jobs.db.key import KeyIndex
from jobs.db.table import Table
from jobs.errors import TRANSIENT, DatabaseError, Denied, LoginRefused, MappingError, TooSlow
from jobs.queue.tables.statuses import Statuses
from jobs.queue.tables.url_reader import users_url
from jobs.sweep.change import Change, Update, WriteStatement, users_condition, without_index


def release_write(table: Table, statuses: Statuses, key: KeyIndex | None, settings: UrlTableSettings) -> Update:
    protected = dict.fromkeys((*table.primary, *(key.names if key else ())), "part of the key, which batches follow")
    protected[settings.urls_url_column] = "the URL, to which attempts belong"
    protected[statuses.column.name] = "the status, which the reset itself sets to RECRAWL_URLS_STATUS_PENDING"
    roles = {name.strip('`"').casefold(): role for name, role in protected.items()}
    known = {name.casefold() for name in table.info}
    for name in set_columns(settings.urls_set, table.database.url.family):
        if role := roles.get(name.casefold()):
            raise MappingError(f"RECRAWL_URLS_SET: it assigns `{name}`. That is {role}. Drop that assignment.")
        if name.casefold() not in known:
            raise MappingError(
                f"RECRAWL_URLS_SET: table `{table.name}` has no column `{name}`. {suggest(name, table.info)}"
            )
    return Update({statuses.column.name: statuses.pending}, settings.urls_set)


def release_change(table: Table, key: KeyIndex, statuses: Statuses, in_scope: Condition, write: Update) -> Change:
    # A status that is part of the key's own index is needed to reach the row. Any other index on it must stay unused,
    # or each batch would pass over every skipped row.
    still_skipped = statuses.is_skipped if table.is_partial(key) else without_index(statuses.is_skipped)
    return Change(
        table=table,
        key=key,
        condition=sa.and_(statuses.is_skipped, in_scope),
        write=write,
        recheck=sa.and_(still_skipped, in_scope),
        guard=still_skipped,
        ordered_index=_status_index(table, key, statuses),
    )


def verify_release(table: Table, status: Column, settings: UrlTableSettings) -> None:
    """Have the server read the pieces of SQL that the settings may hold."""
    if settings.urls_where:
        ask_for_a_plan(table, "RECRAWL_URLS_WHERE", sa.select(status).where(users_condition(settings.urls_where)))
    if settings.urls_url_sql:
        ask_for_a_plan(
            table, "RECRAWL_URLS_URL_SQL", sa.select(sa.func.substr(users_url(settings.urls_url_sql), 1, 1), status)
        )
    if settings.urls_set:
        update = WriteStatement(table, Update(assignments=settings.urls_set), sa.literal_column("1 = 0"))
        ask_for_a_plan(table, "RECRAWL_URLS_SET", update)


def ask_for_a_plan(table: Table, variable: str, statement: sa.Executable) -> None:
    """Have the server plan a statement with a user's SQL in it. `variable` says where that came from."""
    try:
        with table.database.connect() as conn:
            explain(conn, statement)
    except DatabaseError as error:
        if isinstance(error, Denied) and isinstance(statement, WriteStatement):
            return  # a dry run needs no such grant, and a real one checks its grants
        if isinstance(error, (*TRANSIENT, TooSlow, LoginRefused)):
            raise
        raise MappingError(f"{variable}: the server refuses it. {error.cause} Correct it.") from None


def _status_index(table: Table, key: KeyIndex, statuses: Statuses) -> str | None:
    wanted = (statuses.column.name, *key.names)
    implied = table.primary if table.dialect.indexes_end_in_key and table.is_transactional else ()
    fitting = (index.name for index in table.indexes if (index.columns + implied)[: len(wanted)] == wanted)
    return next(fitting, None) if len(statuses.skipped) == 1 else None
