"""Applies the rules to pages of skipped URLs. A run, the listings and the simulation all come here."""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import compress, count, repeat
from typing import NamedTuple

from jobs.queue.ledger.bulk import temporary_database
from jobs.queue.ledger.hosts import cap_group
from jobs.queue.policy.limits import Policy, RetryLimits
from jobs.queue.policy.records import UNKNOWN_HOST, HostState, Past
from jobs.queue.policy.rules import REASONS, Allowance, Reason, allowance, pseudo_random, why_held
from jobs.queue.tables.hosts import HostList
from jobs.queue.tables.url_reader import UrlPage


class Contender(NamedTuple):
    """A due URL whose release depends on its host's other URLs."""

    number: int  # how many URLs the pass had seen before it
    host: str
    turns: int | None  # that its host has. None if it needs none, because its slot has come.
    room: int | None  # under its cap. None if there is no cap.
    cap_rule: int
    failures: int
    released_at: int
    tiebreak: float


# Turns go to the least failed. Under a cap, the URLs that need no turn go first, so that a resumed run, which may give
# no turns, misses no slot. Then the URL that has waited longest goes first.
_RANK = """
    WITH by_turn AS (
      SELECT number, host, turns, room, cap_rule, released_at,
        row_number() OVER (PARTITION BY host ORDER BY failures, released_at, tiebreak) AS place
      FROM contenders WHERE turns IS NOT NULL
      UNION ALL SELECT number, host, turns, room, cap_rule, released_at, 0 FROM contenders WHERE turns IS NULL)
    INSERT INTO ranked
    SELECT number, host, turns,
      room IS NULL
      OR row_number() OVER (PARTITION BY host, cap_rule ORDER BY turns IS NOT NULL, released_at, number) <= room
    FROM by_turn WHERE place <= COALESCE(turns, 0)"""


class Turns:
    """Finds which of a host's due URLs get its turns, and fit under its cap. Enter all contenders first."""

    def __init__(self) -> None:
        self._database = temporary_database(self)
        self._database.execute(f"CREATE TABLE contenders ({', '.join(Contender._fields)})")

    def enter(self, contenders: Iterable[Contender]) -> None:
        self._database.executemany("INSERT INTO contenders VALUES (?, ?, ?, ?, ?, ?, ?, ?)", contenders)

    def winners(self, numbers: range) -> list[int]:
        """Find which of the URLs with these numbers are released."""
        query = "SELECT number FROM ranked WHERE fits AND number >= ? AND number < ?"
        return [number for (number,) in self._ranked.execute(query, (numbers.start, numbers.stop))]

    def hosts_at_their_caps(self) -> set[str]:
        """The hosts that had no room for a URL whose slot had come."""
        return {name for (name,) in self._ranked.execute("SELECT host FROM ranked WHERE NOT fits AND turns IS NULL")}

    @cached_property
    def _ranked(self) -> sqlite3.Connection:
        self._database.execute("CREATE TABLE ranked (number INTEGER PRIMARY KEY, host, turns, fits)")
        self._database.execute(_RANK)
        return self._database


class Judge:
    """Give it every page through `reasons`. Under probing or a cap, then give it each again through `free_the_winners`.

    Only after that is a URL's fate known, because a host's URLs compete for its turns and for the room under its cap.
    """

    def __init__(
        self, policy: Policy, now: int, used_of_caps: Counter[str] | None = None, *, ignores_backoff: bool = False
    ) -> None:
        self.policy, self.now, self._ignores_backoff = policy, now, ignores_backoff
        self.had_missed_slots: set[str] = set()  # the hosts that had some before this run
        self._used_of_caps, self._turns = used_of_caps or Counter(), Turns()
        self._allowances: dict[str, Allowance | None] = {"": None}  # No host rule holds a URL without a host.
        self._usual_allowance: Allowance | None = None  # of a host of which nothing is known
        self._cooling_in_a_slot: set[str] = set()
        self._urls_judged = 0

    def begin_probing(
        self,
        hosts: Iterable[tuple[str, HostState]],
        earned: Mapping[str, int],
        pending: Mapping[str, int],
        last_reset: int,
        *,
        may_probe: bool = True,
    ) -> None:
        """Work out each host's allowance. Equal ones are one object, so that half a million fit in memory."""
        probing, distinct = self.policy.probing, dict[Allowance, Allowance]()
        assert probing

        def work_out(host: HostState, *, earned: int = 0, has_pending: bool = False) -> Allowance:
            may_be_probed = may_probe and not has_pending
            found = allowance(
                probing, host, earned=earned, may_probe=may_be_probed, last_reset=last_reset, now=self.now
            )
            return distinct.setdefault(found, found)

        def add(name: str, host: HostState) -> None:
            self._allowances[name] = work_out(host, earned=earned.get(name, 0), has_pending=name in pending)

        self._usual_allowance = work_out(UNKNOWN_HOST)
        for name in filter(None, (*earned, *pending)):
            add(name, UNKNOWN_HOST)
        for name, host in hosts:
            if host.silent_since or host.missed_slots_since or name in self._allowances:
                add(name, host)
            if host.missed_slots_since:
                self.had_missed_slots.add(name)

    def allowance_of(self, name: str) -> Allowance | None:
        """None if hosts are not probed."""
        return self._allowances.get(name, self._usual_allowance)

    def own_reasons(self, page: UrlPage, pasts: list[Past], cooling: HostList, paused: HostList) -> list[Reason | None]:
        """Say why each URL is held, if it is, by all that does not depend on other URLs."""
        allowances = map(self._allowances.get, page.names, repeat(self._usual_allowance))
        limits = self.policy.limits_for_each(page.names, page.errors)
        reasons = list(map(why_held, page.url_crcs, pasts, limits, allowances, repeat(self.now)))
        if self._ignores_backoff:
            reasons = [None if reason == "backoff" else reason for reason in reasons]
        self._hold(page, reasons, paused, "paused")
        self._hold(page, reasons, cooling, "cooldown")
        return reasons

    def reasons(self, page: UrlPage, pasts: list[Past], *, cooling: HostList, paused: HostList) -> list[Reason | None]:
        """Say the same, and enter the URLs that compete. Such a URL's reason stands if it loses."""
        reasons = self.own_reasons(page, pasts, cooling, paused)
        if not self.policy.urls_compete:
            return reasons
        self._turns.enter(self._contenders(page, pasts, reasons))
        self._urls_judged += len(reasons)
        return reasons

    def _contenders(self, page: UrlPage, pasts: list[Past], reasons: list[Reason | None]) -> Iterator[Contender]:
        """Pick the URLs that need a turn, or room under a cap. Where the cap is the limit, that becomes the reason."""
        allowances = map(self._allowances.get, page.names, repeat(self._usual_allowance))
        limits = self.policy.limits_for_each(page.names, page.errors)
        urls = zip(count(self._urls_judged), page.names, page.url_crcs, pasts, reasons, allowances, limits)
        for number, name, crc, past, reason, granted, limit in urls:
            if reason == "probing" and granted and granted.turns:
                turns = granted.turns
            elif reason is None and name and limit.max_per_host:
                turns = None
            else:
                continue
            room = self._room(name, limit) if limit.max_per_host else None
            failures, _, released_at = past
            tiebreak = pseudo_random(crc, failures)
            yield Contender(number, name, turns, room, limit.cap_rule, failures, released_at, tiebreak)
            if turns is None or (room is not None and room <= turns):
                reasons[number - self._urls_judged] = "host_limit"

    def free_the_winners(self, reasons: list[Reason | None], first: int) -> None:
        """Take the holds off a page's URLs that have won. `first` is how many URLs came before the page."""
        for number in self._turns.winners(range(first, first + len(reasons))):
            reasons[number - first] = None

    def missed_slots(self) -> dict[str, int]:
        """Find the hosts whose URLs a cooldown or a cap has kept from their slots, each with the time of the first."""
        names = self._cooling_in_a_slot | self._turns.hosts_at_their_caps()
        allowances = zip(names, map(self.allowance_of, names), strict=True)
        return {name: granted.slots_since for name, granted in allowances if granted}

    def _room(self, name: str, limits: RetryLimits) -> int:
        """How many more URLs fit under the cap."""
        return max(0, limits.max_per_host - self._used_of_caps[cap_group(name, limits.cap_rule)])

    def _hold(self, page: UrlPage, reasons: list[Reason | None], hosts: HostList, hold: Reason) -> None:
        """Give the URLs of these hosts the reason `hold`, unless they have one that comes before it."""
        weaker = (None, *REASONS[REASONS.index(hold) :])
        for place in compress(range(len(reasons)), page.are_of(hosts)) if hosts else ():
            if reasons[place] is None and hold == "cooldown":
                self._cooling_in_a_slot.add(page.names[place])
            if reasons[place] in weaker:
                reasons[place] = hold
