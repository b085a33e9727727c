"""Which of a host's waiting URLs get its turns."""

from bisect import bisect_left, insort
from collections.abc import Callable

from jobs.queue.policy.decision import Terms, Url


class Turns:
    """Every waiting URL first applies. Then each asks whether it has won; among equals, the first to ask has.

    A host has one line, and one more for each rule that caps those of its URLs that have some error.
    """

    def __init__(self, rank: Callable[[Url], int]) -> None:
        self._rank = rank
        # 500,000 hosts must fit in memory. So a line goes by a hash, one with a single winner needs no list, and equal
        # ranks share one object.
        self._winners: dict[int, int | list[int]] = {}  # their ranks, in order
        self._ranks: dict[int, int] = {}
        self._shared: dict[int, tuple[int, set[int]]] = {}  # the turns and the lines of each host that has several

    def __bool__(self) -> bool:
        return bool(self._winners)

    def apply(self, url: Url, terms: Terms) -> None:
        if not (turns := terms.turns):
            return
        line, rank = hash(url.host) + terms.limits.pool, self._rank(url)
        winners = self._winners_of(line)
        if len(winners) < turns or rank < winners[-1]:
            insort(winners, self._ranks.setdefault(rank, rank))
            del winners[turns:]
            self._winners[line] = winners if len(winners) > 1 else winners[0]
        if terms.limits.pool and terms.allowance.turns is not None:
            self._shared.setdefault(hash(url.host), (terms.allowance.turns, {hash(url.host)}))[1].add(line)

    def take(self, url: Url, terms: Terms) -> bool:
        if self._shared:
            self._share_out()
        line, rank = hash(url.host) + terms.limits.pool, self._rank(url)
        winners = self._winners_of(line)
        place = bisect_left(winners, rank)
        if place == len(winners) or winners[place] != rank:
            return False
        del winners[place]
        if not winners:
            del self._winners[line]
        return True

    def _share_out(self) -> None:
        """A host's lines together get no more than the host is allowed."""
        for turns, lines in self._shared.values():
            best = sorted((rank, line) for line in lines for rank in self._winners_of(line))[:turns]
            self._winners.update({line: [rank for rank, its_line in best if its_line == line] for line in lines})
        self._shared.clear()

    def _winners_of(self, line: int) -> list[int]:
        winners = self._winners.get(line, [])
        return [winners] if isinstance(winners, int) else winners
