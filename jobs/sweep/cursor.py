"""How far a run has got. It is stored with each batch, so that another process can go on from there."""

from dataclasses import dataclass

from jobs.db.key import Key, dump_keys, load_keys
from jobs.errors import MappingError


@dataclass(frozen=True)
class Cursor:
    """The rows in (after, upto] are still to do. `upto` is fixed at the start, so every run comes to an end."""

    key_names: tuple[str, ...]
    after: Key | None
    upto: Key | None

    @property
    def is_finished(self) -> bool:
        return bool(self.after == self.upto)

    def encode(self) -> str:
        return "done" if self == AFTER_WHOLE_STATEMENT else dump_keys([self.key_names, self.after, self.upto])

    @classmethod
    def decode(cls, text: str) -> "Cursor":
        return AFTER_WHOLE_STATEMENT if text == "done" else cls(*load_keys(text))


# A whole statement follows no key. It is either done, or failed and could not be rolled back.
AFTER_WHOLE_STATEMENT = Cursor((), None, None)
WHOLE_STATEMENT_BROKE_OFF = Cursor((), None, "broke off")


def stored_cursor(text: str | None, key_names: tuple[str, ...]) -> Cursor | None:
    """None for a run that has done nothing yet. `key_names` is the key that the run would follow now."""
    if text is None:
        return None
    cursor = Cursor.decode(text)
    if cursor.key_names != key_names:
        before, now = (f"({', '.join(names)})" if names else "no key" for names in (cursor.key_names, key_names))
        raise MappingError(
            f"The table's key changed in mid-run, from {before} to {now}, so this run cannot go on. "
            "A NULL in a unique column does that too. The next run starts afresh."
        )
    return cursor
