"""How far a run has got. It is stored with each commit, so that another process can go on from there."""

from dataclasses import dataclass

from jobs.db.key import Key, dump_keys, load_keys


@dataclass(frozen=True)
class Cursor:
    """The rows in (after, upto] are still to do. `upto` is fixed at the start, so every run comes to an end."""

    key_names: tuple[str, ...]
    after: Key | None
    upto: Key | None

    @property
    def is_finished(self) -> bool:
        return bool(self.after == self.upto)


@dataclass(frozen=True)
class Position:
    step: int = 0  # how many statements are done
    cursor: Cursor | None = None  # within the next one, if that runs in batches and has begun

    def encode(self) -> str:
        cursor = self.cursor
        return dump_keys([self.step, cursor.key_names, cursor.after, cursor.upto] if cursor else [self.step])

    @classmethod
    def decode(cls, text: str | None) -> "Position":
        step, *cursor = load_keys(text or "[0]")
        return cls(step, Cursor(*cursor) if cursor else None)


START = Position()
