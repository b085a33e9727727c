"""One soak: the faults in a seeded order, and then the audit."""

import logging
import random
import time
from collections import Counter
from dataclasses import dataclass, field

from benchmarks.soak.audit import audit, audit_commands
from benchmarks.soak.faults import FAULTS
from benchmarks.soak.site import Failed, Site


@dataclass
class Result:
    survived: Counter = field(default_factory=Counter)  # by kind of fault
    facts: Counter = field(default_factory=Counter)
    broken: Counter = field(default_factory=Counter)  # each of these must be 0

    def add(self, other):
        self.survived.update(other.survived)
        self.facts.update(other.facts)
        self.broken.update(other.broken)


def plan(kinds, count, soaks):
    """`count` faults with the kinds in equal shares, dealt out so that each soak gets a like mix."""
    faults = sorted(kinds[number % len(kinds)] for number in range(count))
    return [faults[first::soaks] for first in range(soaks)]


def soak(kind_of_server, faults, seed):
    """With an odd seed, the daemons have retry rules and a cap."""
    has_rules = seed % 2 == 1
    logging.getLogger("sqlalchemy.pool").setLevel(logging.CRITICAL)  # the crawler loses its connections too
    chance, result = random.Random(seed), Result()
    with Site(kind_of_server, chance, has_rules=has_rules) as site:
        for number, fault in enumerate(chance.sample(faults, len(faults)), 1):
            began, label = time.monotonic(), f"seed {seed}, fault {number} of {len(faults)}, {fault}"
            try:
                FAULTS[fault](site)
                site.await_recovery()
            except Failed as failure:
                print(f"{label}: FAILED. {failure}", site.evidence(), sep="\n", flush=True)
                site.replace(*site.replicas)  # so that one failure does not spoil the faults after it
            else:
                print(f"{label}: survived in {time.monotonic() - began:.1f} s", flush=True)
                result.survived[fault] += 1
        site.crawler.stop()
        result.broken["replicas that no longer worked"] = _idle_replicas(site)
        facts, broken = audit(site.crawl, site.crawler.finished, site.calm_spans, has_rules=has_rules)
        command_facts, broken_by_commands = audit_commands(site.crawl, site.folder)
    result.add(Result(facts=facts | command_facts, broken=broken | broken_by_commands))
    return result


def _idle_replicas(site):
    """One healthy replica can hide two that are stuck, so each in turn has to do a reset, and is then stopped."""
    while site.replicas:
        try:
            replica = site.await_new_run("reset")
            if len(site.replicas) == 1:
                site.await_recovery()
        except Failed as failure:
            print(f"At the end: {failure}", site.evidence(), sep="\n", flush=True)
            break
        site.replicas.remove(replica)
        replica.daemon.stop()
    return len(site.replicas)
