"""Applies the rules to pages of skipped URLs. A run, the listings and the simulation all come here."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import compress, repeat

from jobs.queue.ledger.host_releases import cap_group
from jobs.queue.policy.decision import REASONS, Past, Policy, Reason, decide, draw
from jobs.queue.policy.host import UNKNOWN_HOST, Allowance, HostState, allowance
from jobs.queue.tables.hosts import HostList
from jobs.queue.tables.url_reader import UrlPage
from jobs.queue.turns import Contender, Turns


class Judge:
    """Whose turn it is on a host is known only once all pages have been seen. So `free_the_winners` follows."""

    def __init__(self, policy: Policy, now: int, used_of_caps: Counter[str] | None = None) -> None:
        self.policy, self.now, self._turns, self._used = policy, now, Turns(), used_of_caps or Counter()
        self._usual: Allowance | None = None
        self._allowances: dict[str, Allowance | None] = {"": None}  # No host rule holds a URL without a host.
        self.had_missed_slots: set[str] = set()  # the hosts that had some before this run
        self._cooling_in_a_slot: set[str] = set()
        self._judged = 0  # URLs

    def begin_probing(
        self,
        hosts: Iterable[tuple[str, HostState]],
        successes: Mapping[str, int],
        pending: Mapping[str, int],
        last_reset: int,
        *,
        may_probe: bool = True,
    ) -> None:
        """Work out each host's allowance. Equal ones are one object, so that half a million fit in memory."""
        probing, distinct = self.policy.probing, dict[Allowance, Allowance]()
        assert probing

        def work_out(name: str | None, host: HostState) -> Allowance:
            earned, has_pending = successes.get(name, 0) if name else 0, name in pending or not may_probe
            found = allowance(
                probing, host, successes=earned, has_pending=has_pending, last_reset=last_reset, now=self.now
            )
            return distinct.setdefault(found, found)

        self._usual = work_out(None, UNKNOWN_HOST)
        self._allowances.update((name, work_out(name, UNKNOWN_HOST)) for name in (*successes, *pending) if name)
        for name, host in hosts:
            if host.silent_since or host.missed_slots_since or name in self._allowances:
                self._allowances[name] = work_out(name, host)
            if host.missed_slots_since:
                self.had_missed_slots.add(name)

    def allowance_of(self, name: str) -> Allowance | None:
        return self._allowances.get(name, self._usual)

    def reasons(self, page: UrlPage, pasts: list[Past], *, cooling: HostList, paused: HostList) -> list[Reason | None]:
        """Why each URL is held, if it is. Those that may yet get a turn are entered for one."""
        names, policy = page.names, self.policy
        allowances = list(map(self._allowances.get, names, repeat(self._usual)))
        limits = policy.limits_for_each(names, page.errors)
        reasons = list(map(decide, page.url_crcs, pasts, limits, allowances, repeat(self.now)))
        self._hold(page, reasons, paused, "paused")
        self._hold(page, reasons, cooling, "cooldown")

        entries = []
        for place, reason in enumerate(reasons):
            if reason == "probing":
                turns = allowances[place].turns  # type: ignore[union-attr]
                if not turns:
                    continue
            elif reason is None and limits[place].max_per_host and names[place]:
                turns = None
            else:
                continue
            name, past, cap_rule = names[place], pasts[place], limits[place].cap_rule
            cap = limits[place].max_per_host
            room = max(0, cap - self._used[cap_group(name, cap_rule)]) if cap else None
            if turns is None or (room is not None and room <= turns):
                reasons[place] = "host_limit"
            rank = (past.failures, past.released_at, draw(page.url_crcs[place], past.failures))
            entries.append(Contender(self._judged + place, name, turns, room, cap_rule, *rank))
        self._turns.enter(entries)
        self._judged += len(reasons)
        return reasons

    def free_the_winners(self, reasons: list[Reason | None], first: int) -> None:
        """Take the holds off a page's URLs that have won a turn. `first` is how many URLs came before the page."""
        for number in self._turns.winners(range(first, first + len(reasons))):
            reasons[number - first] = None

    def missed_slots(self) -> dict[str, int]:
        """Find the hosts whose URLs a cooldown or a cap has kept from their slots, each with the time of the first."""
        names = self._cooling_in_a_slot.union(self._turns.hosts_at_their_caps())
        return {name: found.slots_since for name in names if (found := self.allowance_of(name))}

    def _hold(self, page: UrlPage, reasons: list[Reason | None], hosts: HostList, hold: Reason) -> None:
        weaker = (None, *REASONS[REASONS.index(hold) :])
        for place in compress(range(len(reasons)), page.are_of(hosts)) if hosts else ():
            if reasons[place] is None and hold == "cooldown":
                self._cooling_in_a_slot.add(page.names[place])
            if reasons[place] in weaker:
                reasons[place] = hold
