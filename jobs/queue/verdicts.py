"""What the judge makes of a page of skipped URLs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from jobs.queue.ledger.attempts import Pasts, url_at
from jobs.queue.policy.decision import WAITING_FOR_A_TURN, Hold, Reason, Terms, Url, decide, forgiven
from jobs.queue.tables.url_reader import UrlPage


class Ruling(NamedTuple):
    """URLs that have the same host, error and past share one."""

    terms: Terms
    hold: Hold | None = None
    reason: Reason | None = None  # of the hold
    applies_for_a_turn: bool = False

    @classmethod
    def on(cls, stored: Url, terms: Terms, now: int) -> "Ruling":
        if (hold := decide(forgiven(stored, terms, now), terms, now)) is None:
            return cls(terms)
        return cls(terms, hold, hold.reason, hold.reason in WAITING_FOR_A_TURN and bool(terms.turns))


class Verdict(NamedTuple):
    url: Url
    hold: Hold | None  # None if it is to be released
    terms: Terms

    @property
    def reason(self) -> Reason | None:
        return self.hold.reason if self.hold else None


@dataclass(frozen=True)
class JudgedPage:
    """Rows in key order. Most are only counted, so a row gets a `Verdict` of its own only when one is asked for."""

    rows: UrlPage
    pasts: Pasts
    rulings: list[Ruling]
    now: int

    def __len__(self) -> int:
        return len(self.rulings)

    def __iter__(self) -> Iterator[Verdict]:
        return map(self.verdict, range(len(self)))

    def verdict(self, place: int) -> Verdict:
        terms, hold, _, _ = self.rulings[place]
        return Verdict(forgiven(url_at(self.rows, self.pasts, place), terms, self.now), hold, terms)

    def free_places(self) -> list[int]:
        return [place for place, ruling in enumerate(self.rulings) if ruling.hold is None]

    def applicants(self) -> list[int]:
        """The places of the rows that may win one of their host's turns."""
        return [place for place, ruling in enumerate(self.rulings) if ruling.applies_for_a_turn]

    def lift_hold(self, place: int) -> None:
        self.rulings[place] = Ruling(self.rulings[place].terms)


NO_ROWS = JudgedPage(UrlPage([], [], [], []), [], [], 0)
