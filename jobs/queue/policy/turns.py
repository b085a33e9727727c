"""Which of a host's waiting URLs get its turns."""

from bisect import bisect_left, insort
from collections.abc import Callable

from jobs.queue.policy.decision import Url


class Turns:
    """Every waiting URL first applies. Then each asks whether it has won; among equals, the first to ask has."""

    def __init__(self, rank: Callable[[Url], int]) -> None:
        self._rank = rank
        # 500,000 hosts must fit in memory. So they go by the hashes of their names, a host with one winner needs no
        # list, and equal ranks share one object.
        self._winners: dict[int, int | list[int]] = {}  # their ranks, in order
        self._ranks: dict[int, int] = {}

    def __bool__(self) -> bool:
        return bool(self._winners)

    def apply(self, url: Url, turns: int) -> None:
        rank, winners = self._rank(url), self._winners_of(url)
        if len(winners) < turns or rank < winners[-1]:
            insort(winners, self._ranks.setdefault(rank, rank))
            del winners[turns:]
            self._winners[hash(url.host)] = winners if len(winners) > 1 else winners[0]

    def take(self, url: Url) -> bool:
        rank, winners = self._rank(url), self._winners_of(url)
        place = bisect_left(winners, rank)
        if place == len(winners) or winners[place] != rank:
            return False
        del winners[place]
        if not winners:
            del self._winners[hash(url.host)]
        return True

    def _winners_of(self, url: Url) -> list[int]:
        winners = self._winners.get(hash(url.host), [])
        return [winners] if isinstance(winners, int) else winners
