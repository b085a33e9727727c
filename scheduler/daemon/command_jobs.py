"""The daemon's local commands, as tasks. None of them waits for the database."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial

from config.times import utc_now
from config.wording import counted
from jobs.commands.job import CommandJob
from jobs.commands.recorder import LocalRecorder
from jobs.errors import Busy
from jobs.result import Counts, Failure, Run
from jobs.run.health import HANGING, is_trouble
from jobs.run.listener import Listener
from jobs.run.plan import LONGEST_WAIT, missed_because
from jobs.run.stop import Stop
from jobs.state.leases import instance_name
from jobs.state.snapshot import GRACE
from scheduler.daemon.timetable import Task
from scheduler.observe.own_runs import OwnRuns

_HANGS_AFTER = 3  # skipped times


class CommandJobs:
    def __init__(
        self,
        listener: Listener,
        own_runs: OwnRuns,
        stop: Stop,
        *,
        is_paused: Callable[[str], bool],
        recorder: LocalRecorder | None,
    ) -> None:
        """`recorder` is None if there is no database."""
        self._listener, self._own_runs, self._stop = listener, own_runs, stop
        self._is_paused, self._recorder = is_paused, recorder
        self._skipped: Counter[str] = Counter()  # times in a row, by job
        self._started_at: dict[str, datetime] = {}
        self._cut_off: dict[str, Run] = {}

    def task(self, job: CommandJob) -> Task:
        return Task(
            name=job.name,
            work=partial(self._run, job),
            schedule=job.schedule,
            on_overlap=partial(self._skip, job),
            is_watched=False,
        )

    def go_on_with(self, cut_off: Run) -> None:
        """Let the job's next run use the tries that this interrupted run had left."""
        self._cut_off[cut_off.job] = cut_off

    def _run(self, job: CommandJob) -> None:
        now, earlier = utc_now(), self._cut_off.pop(job.name, None)
        time = job.schedule.latest(after=now - timedelta(days=366), until=now)
        tries = earlier.tries if earlier and earlier.scheduled_at == time else 0
        if self._is_paused(job.name):
            return
        if time and now - time > GRACE and not tries:  # The machine was asleep, or its clock has jumped.
            self._end(
                job, replace(_failed_run(job, missed_because(job.name, time, now)), state="missed", scheduled_at=time)
            )
            return
        try:
            run = job.run_locally(self._stop, self._start, is_manual=False, scheduled_at=time, tries=tries)
        except Busy:
            self._skip(job)
        else:
            del self._skipped[job.name], self._started_at[job.name]
            self._end(job, run)

    def _start(self, run: Run) -> None:
        self._started_at[run.job] = run.started_at
        self._listener.started(run.job)
        if self._recorder:
            self._recorder.add_start(run)

    def _end(self, job: CommandJob, run: Run) -> None:
        trouble = is_trouble(run, job.schedule, utc_now())
        if trouble:
            self._own_runs.note_failure(run)
        self._listener.finished(run, Counts())
        if self._recorder:
            self._recorder.add(run, trouble)

    def _skip(self, job: CommandJob) -> None:
        self._listener.skipped(job.name)
        self._skipped[job.name] += 1
        count, now = self._skipped[job.name], utc_now()
        has_run_for_long = now - self._started_at.get(job.name, now) > LONGEST_WAIT
        if (count >= _HANGS_AFTER or has_run_for_long) and not job.options.timeout:
            message = f"It is still running, so it has been skipped {counted(count, 'time')}. {HANGING}"
            self._own_runs.note_failure(_failed_run(job, Failure("still_running", message)))


def _failed_run(job: CommandJob, failure: Failure) -> Run:
    return replace(Run.refused(job.name, failure, utc_now()), instance=instance_name())
