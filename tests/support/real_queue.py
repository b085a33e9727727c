"""The simulation's queue, with the real reset on SQLite in the place of the rules alone."""

from benchmarks.memory_queue import MemoryQueue
from config.times import from_ms
from jobs.run.listener import Listener
from tests.support.crawl import NoRest


class RealQueue(MemoryQueue):
    """Copies the crawler's marks to a database before each reset, and its releases back."""

    def __init__(self, crawl, assembly):
        super().__init__()
        self._crawl, self._assembly, self._new_rows, self._marks = crawl, assembly, [], {}

    def add(self, key, url, host, status):
        super().add(key, url, host, status)
        self._new_rows.append((key, url, status))

    def mark(self, key, status):
        super().mark(key, status)
        self._marks[key] = status

    def reset(self, now):
        crawl, new_rows, marks, self._new_rows, self._marks = self._crawl, self._new_rows, self._marks, [], {}
        crawl.insert("urls", "id url visited", new_rows)
        if marks:
            with crawl.engine.begin() as conn:
                conn.exec_driver_sql("UPDATE urls SET visited = ? WHERE id = ?", [(marks[key], key) for key in marks])
        runner = self._assembly.runner(Listener(), NoRest(), lambda: from_ms(now))
        assert runner.run_now(self._assembly.job("reset")).status == "success"
        for (key,) in crawl.sql("SELECT id FROM urls WHERE visited = 0"):
            super().mark(key, 0)
