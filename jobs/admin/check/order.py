"""Which jobs take turns, and which are not made up when they are late."""

from collections.abc import Iterator, Sequence

from config.times import format_duration
from jobs.catalog import database_jobs
from jobs.result import Finding
from jobs.run.job import Job
from jobs.run.order import MOST_LATENESS


def findings(jobs: Sequence[Job]) -> Iterator[Finding]:
    scheduled = [job for job in database_jobs(jobs) if not job.schedule.is_off]
    footprints = {job.name: job.footprint() for job in scheduled}
    for job in (job for job in scheduled if job.fingerprint):
        ours = footprints[job.name]
        sharing = [name for name, theirs in footprints.items() if name != job.name and ours.overlaps(theirs)]
        sentences = [f"takes turns with {', '.join(sharing)}"] if sharing else []
        late = f"is left out if it is over {format_duration(MOST_LATENESS)} late"
        if job.options.catch_up is False:
            sentences.append(f"{late}, as `catch-up: off` asks")
        elif job.options.catch_up is None and any(ours.may_remove_rows_of(footprints[name]) for name in sharing):
            sentences.append(f"{late}, because it may remove rows")
        if sentences:
            yield Finding("ok", "order", f"{job.name} {', and '.join(sentences)}.")
