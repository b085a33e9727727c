"""Our own tables, for the commands that must show what they can while the mapping is wrong."""

from jobs.assembly import Assembly
from jobs.db.table import split_name
from jobs.errors import MappingError
from jobs.state.tables import State


def readable_state(parts: Assembly) -> State:
    """If the URL table is missing, this is what was stored under its name."""
    try:
        return parts.store.for_reading()
    except MappingError:
        return parts.store.for_reading(split_name(parts.settings.urls_table, None)[1])
