"""Goes through the topics, and gathers what they find."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from config.errors import RecrawlError
from config.loading import Config
from jobs.admin.check import cooldowns, crontab, database, mapping, order, retries
from jobs.admin.check.guess import Guess, guess_mapping
from jobs.assembly import Assembly
from jobs.errors import DatabaseError, MappingError
from jobs.result import Finding
from jobs.run.job import Job


@dataclass(frozen=True)
class CheckReport:
    findings: list[Finding]
    guess: Guess | None  # a mapping that would probably be right, if the present one seems wrong


def check(config: Config, assembly: Assembly, jobs: Sequence[Job], now: datetime) -> CheckReport:
    findings = [Finding("warning", "settings", warning) for warning in config.warnings]
    findings += (Finding("warning", "env file", remark) for remark in config.env_file_remarks)
    if config.settings.has_database:
        findings += _against_the_database(config, assembly, jobs, now)
    findings += crontab.findings(config.settings, config.crontab, config.family, now)
    guess = None
    if any(map(_is_against_the_mapping, findings)):
        with suppress(DatabaseError):
            guess = guess_mapping(assembly.database, config.settings)
    return CheckReport(findings, guess if guess and guess.variables else None)


def _against_the_database(config: Config, assembly: Assembly, jobs: Sequence[Job], now: datetime) -> Iterator[Finding]:
    """A topic that fails does not hide the others, unless it is the connection."""
    topics: list[tuple[str, Callable[[], Iterator[Finding]]]] = [
        ("connection", partial(database.connection_findings, assembly)),
        ("mapping", partial(mapping.findings, assembly)),
        ("state", partial(database.state_findings, assembly)),
        ("daemons", partial(database.daemon_findings, config, assembly)),
        ("cooldowns", partial(cooldowns.findings, assembly, now)),
        ("throttle", partial(database.throttle_findings, assembly)),
        ("retries", partial(retries.findings, config, now)),
        *((job.name, partial(job.findings, now)) for job in jobs),
        ("order", partial(order.findings, assembly, jobs, now)),
    ]
    reported: set[str] = set()
    for topic, findings in topics:
        try:
            yield from findings()
        except RecrawlError as error:
            if str(error) not in reported:  # Several topics need the URL table, and fail alike without it.
                reported.add(str(error))
                yield Finding("error", topic, str(error), error)
            if topic == "connection":
                return


def _is_against_the_mapping(finding: Finding) -> bool:
    return finding.topic == "mapping" and (finding.level == "warning" or isinstance(finding.error, MappingError))
