"""A simulated crawler in a process of its own: about 200 single-row writes a second, each one timed."""

import multiprocessing
import random
import time
import uuid
from contextlib import contextmanager

import sqlalchemy as sa

WRITES_PER_SECOND = 200
LONGEST_LIFE = 3600
HOSTS = 10_000


def _work(url, rows, seed, started, done, results):
    chance, samples = random.Random(seed), []
    upsert = (
        "ON CONFLICT (url) DO UPDATE SET seen = urls.seen + 1"
        if "postgres" in url
        else "ON DUPLICATE KEY UPDATE seen = seen + 1"
    )
    with sa.create_engine(url, isolation_level="AUTOCOMMIT").connect() as conn:
        started.set()
        due = born = time.monotonic()
        while not done.is_set() and due < born + LONGEST_LIFE:
            key, draw = chance.randint(1, rows), chance.random()
            if draw < 0.5:
                statement = f"UPDATE urls SET visited = 1 WHERE id = {key}"
            elif draw < 0.75:
                statement = (
                    f"INSERT INTO urls (url, visited) VALUES ('https://h{key % HOSTS}.example/{uuid.uuid4().hex}', 0)"
                )
            else:
                statement = (
                    f"INSERT INTO urls (url, visited) VALUES ('https://h{key % HOSTS}.example/page/{key}', 0) {upsert}"
                )
            began, failed = time.monotonic(), False
            try:
                conn.exec_driver_sql(statement)
            except sa.exc.DBAPIError:
                failed = True
            samples.append((began, time.monotonic() - began, failed))
            due = max(due + 1 / WRITES_PER_SECOND, time.monotonic())
            time.sleep(max(0, due - time.monotonic()))
    results.put(samples)


@contextmanager
def crawling(engine, rows, seed):
    """Yields a list that holds (start, seconds, failed) for every write, once the block has ended."""
    context = multiprocessing.get_context("fork")
    started, done, results, samples = context.Event(), context.Event(), context.SimpleQueue(), []
    url = engine.url.render_as_string(hide_password=False)
    process = context.Process(target=_work, args=(url, rows, seed, started, done, results))
    process.start()
    assert started.wait(30)
    try:
        yield samples
    finally:
        done.set()
        samples += results.get()
        process.join()
