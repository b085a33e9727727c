"""Puts the daemon's parts together, starts them, and stops them."""

import signal
import socket
import threading
import time
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version

import structlog
from prometheus_client import CollectorRegistry, ProcessCollector

from config.errors import RecrawlError
from config.loading import Config
from config.settings import Settings
from config.times import utc_now
from jobs.assembly import Assembly
from jobs.commands.job import CommandJob
from jobs.commands.recorder import LocalRecorder, take_cut_off_run
from jobs.commands.shell import KILL_AFTER
from jobs.errors import DatabaseError
from jobs.run.database_health import PREPARING, DatabaseHealth
from jobs.run.listener import Listener, Listeners
from jobs.run.stop import Stop
from jobs.state.leases import instance_name
from jobs.state.snapshot import Snapshot
from scheduler import signals
from scheduler.daemon.alerting import Alerting
from scheduler.daemon.command_jobs import CommandJobs
from scheduler.daemon.database_jobs import DatabaseJobs
from scheduler.daemon.database_watch import DatabaseWatch
from scheduler.daemon.job_list import JobList
from scheduler.daemon.self_check import SelfCheck, notify_systemd, tick_seconds
from scheduler.daemon.timetable import POLL_SECONDS, Task, Timetable
from scheduler.observe import logs
from scheduler.observe.counters import Counters
from scheduler.observe.gauges import Gauges
from scheduler.observe.http import serve_http
from scheduler.observe.own_runs import OwnRuns
from scheduler.observe.view import DaemonView

log = structlog.get_logger()

_READY_WITHIN = 5  # seconds for a first word from the database, so that wrong settings fail the start itself
_RECORD_WITHIN = 1  # seconds that a stop allows for its last writes, after a command has had to be killed
_SEND_WITHIN = 3  # seconds that a stop waits for a notification which is on its way
_RELOAD, _RETRY = "reload jobs", "retry cut-off commands"


class Daemon:
    def __init__(self, config: Config) -> None:
        self._settings = settings = config.settings
        self.stop = Stop(settings.stop_timeout.total_seconds())
        self._reload_asked, health = threading.Event(), DatabaseHealth()
        self._assembly = assembly = Assembly(settings)
        self._timetable = timetable = Timetable(assembly.liveness, self.stop)
        self._self_check = SelfCheck(timetable, assembly.liveness)
        self._job_list = job_list = JobList(config, assembly)
        self._scheduled: set[str] = set()
        self._ever_scheduled: set[str] = set()  # A job that has gone may still be running.
        self._is_reload_put_off = False
        self._own_runs = own_runs = OwnRuns()

        self._watch: DatabaseWatch | None = None
        self._recorder: LocalRecorder | None = None
        if settings.has_database:
            self._watch = DatabaseWatch(assembly, health, timetable=timetable, job_list=job_list, own_runs=own_runs)
            self._recorder = LocalRecorder(assembly.store, settings.history_limit, health, self._watch.read_again)
        self._alerting = Alerting(settings, assembly.store, timetable, self._view)

        self._registry = CollectorRegistry()
        self._counters = Counters(self._registry)
        self._registry.register(Gauges(self._view, queue=_queue_label(settings)))
        ProcessCollector(registry=self._registry)

        # In this order, a run that the log shows is already in the metrics.
        listener = Listeners(own_runs, self._counters, logs.RunLog(), self._alerting, self._watch or Listener())
        self._runner = assembly.runner(listener, self.stop)
        self._database_jobs = DatabaseJobs(assembly, health, self._runner, listener, own_runs, self.stop)
        self._commands = CommandJobs(
            listener,
            own_runs,
            self.stop,
            is_paused=self._watch.is_paused if self._watch else lambda _: False,
            recorder=self._recorder,
        )

    def serve(self) -> None:
        self._start()
        tick = tick_seconds()
        while not self.stop.is_set():
            self._timetable.tick()
            self._self_check.log_changes()
            if self._self_check.is_alive():
                notify_systemd("WATCHDOG=1")
            self.stop.wait(tick)
        self._shut_down()
        if self._database_jobs.fatal:
            raise self._database_jobs.fatal

    def _start(self) -> None:
        settings, timetable = self._settings, self._timetable
        if self._watch:
            self._assembly.check_database_kind()
        if not (settings.has_queue_jobs or settings.crontab or settings.sql_jobs):
            log.warning("nothing is scheduled", detail="RECRAWL_RESET_SCHEDULE is off, and there is no other job.")
        signals.listen(self._on_signal, reloads=True)
        timetable.start()  # after the signals are let through, or every command would start with them blocked
        self._counters.start_at_zero(job.name for job in self._job_list.jobs)
        address = "off"
        if settings.metrics_address:
            probes = {"/healthz": lambda: self._view().is_alive, "/readyz": lambda: self._view().is_ready}
            address = serve_http(settings.metrics_address, self._registry, probes)
        zone = str(settings.timezone)
        log.info("started", version=version("recrawl"), timezone=zone, metrics=address, instance=instance_name())

        self._schedule_jobs()
        at_start = [job.name for job in self._job_list.jobs if isinstance(job, CommandJob) and job.at_start]
        timetable.begin(Task(name=_RELOAD, work=self._reload_if_asked))
        self._alerting.start()
        if self._watch and self._recorder:
            self._watch.start(self._runner.run_queue)
            self._recorder.start()
            timetable.begin(Task(name=PREPARING, work=self._prepare))
            self._database_jobs.has_tried_to_prepare.wait(_READY_WITHIN)
        if not self.stop.is_set():
            notify_systemd("READY=1")
            for name in at_start:
                timetable.wake(name)

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGHUP:
            self._reload_asked.set()
            self._timetable.wake(_RELOAD)
        else:
            self.stop.set()

    def _view(self) -> DaemonView:
        stored = self._watch.snapshot if self._watch else Snapshot()
        unread = [job for job in self._runner.run_queue.own_jobs if job.name not in stored.ours]
        return DaemonView(
            instance=instance_name(),
            snapshot=self._own_runs.laid_over(replace(stored, jobs=[*stored.jobs, *unread])),
            jobs=self._job_list.jobs,
            running=self._own_runs.running.copy(),
            is_alive=self._self_check.is_alive(),
            database=self._watch.view() if self._watch else None,
        )

    def _prepare(self) -> float | None:
        return self._database_jobs.prepare(self._job_list.jobs, then=self._start_with_tables)

    def _start_with_tables(self) -> None:
        assert self._watch
        self._watch.start_with_tables()
        if any(job.is_local and job.options.retries for job in self._job_list.jobs):
            self._timetable.begin(Task(name=_RETRY, work=self._retry_cut_off_commands))

    def _retry_cut_off_commands(self) -> float | None:
        """Give a command that a stop has cut off its remaining tries.

        This task repeats, because in a rolling restart the daemon that is stopped may outlive the start of this one.
        """
        assert self._watch
        stored = self._watch.snapshot.ours
        for job in self._job_list.jobs:
            if job.is_local and job.name in stored and job.name not in self._own_runs.running:
                with suppress(RecrawlError):
                    state = self._assembly.store.for_writing()
                    if run := take_cut_off_run(state, stored[job.name], job.options.retries or 0, utc_now()):
                        self._commands.go_on_with(run)
                        self._timetable.wake(job.name)
        return POLL_SECONDS if self._watch.has_snapshot else 0.2

    def _schedule_jobs(self) -> None:
        """Give APScheduler a task for each job. A run that is under way goes on, even if its job has gone."""
        jobs, now = self._job_list.jobs, utc_now()
        self._counters.start_at_zero(job.name for job in jobs)
        self._runner.run_queue.set_jobs(jobs)
        before, self._scheduled = self._scheduled, {job.name for job in jobs}
        self._ever_scheduled |= self._scheduled
        for name in before - self._scheduled:
            self._timetable.remove(name)
            self._database_jobs.forget(name)
        for job in jobs:
            if job.is_local and isinstance(job, CommandJob):
                self._timetable.add(self._commands.task(job))
            elif self._watch:
                self._timetable.add(self._database_jobs.task(job))
            next_run = job.schedule.next_after(now) or "none"
            log.info("job scheduled", job=job.name, schedule=job.schedule.text, next_run=next_run)
        if self._watch:
            self._watch.note_new_jobs()

    def _reload_if_asked(self) -> float | None:
        if not self._reload_asked.is_set():
            return None
        self._reload_asked.clear()
        try:
            reloaded = self._job_list.reload()
        except DatabaseError as error:
            if not self._is_reload_put_off:
                log.warning("reload put off", error=str(error), action="retrying")
            self._is_reload_put_off = True
            self._reload_asked.set()
            return POLL_SECONDS
        self._is_reload_put_off = False
        if reloaded:
            self._schedule_jobs()
        for what, count in reloaded:
            log.info(f"{what} reloaded", **{"rules" if what == "retry rules" else "jobs": count})
        return None

    def _shut_down(self) -> None:
        notify_systemd("STOPPING=1")
        self._timetable.stop()
        if running := sorted(self._own_runs.running.copy()):
            log.info("stopping", jobs=",".join(running), detail="A second signal ends the wait for these jobs.")
        began = time.monotonic()

        def seconds_left() -> float:
            return max(0, self.stop.seconds_left + KILL_AFTER + _RECORD_WITHIN)

        while self._timetable.is_at_work(self._ever_scheduled):
            if not seconds_left():
                log.warning("stopped", detail="The database did not answer in time. It rolls back an unfinished batch.")
                return
            time.sleep(0.02)
        self._alerting.wait_for_sends(max(0, began + _SEND_WITHIN - time.monotonic()))
        last_writes = threading.Thread(target=self._write_last_records, name="last records", daemon=True)
        last_writes.start()
        last_writes.join(min(seconds_left(), KILL_AFTER))
        log.info("stopped")

    def _write_last_records(self) -> None:
        if self._recorder:
            self._recorder.close()
        with suppress(RecrawlError):  # our row then runs out by itself
            self._alerting.finish()
            if self._watch:
                self._watch.registration.record_stop()
        self._assembly.close()


def _queue_label(settings: Settings) -> str:
    """What tells this queue from others, and is the same for its replicas. Without a database there are none."""
    if not settings.has_database:
        return f"{socket.gethostname()}:{settings.crontab}"
    url = settings.connection()
    return "/".join(filter(None, (url.host, url.database, settings.urls_table)))
