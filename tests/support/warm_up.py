"""Imported once by the process from which recrawl's are forked, so that each finds the libraries' caches filled."""

import gc
from contextlib import closing

from config.loading import load
from jobs.assembly import Assembly

with closing(Assembly(load({"TZ": "UTC"}, needs_database=False).settings)) as assembly:
    assembly.store.scratch()
gc.freeze()  # a collection in a fork would copy every page
