"""Imported once by the process from which recrawl's are forked, so that none of them has to import or warm anything."""

import gc
import importlib
import pkgutil
from contextlib import closing

import sqlglot
from apprise import Apprise

import config
import jobs
import scheduler
from config.loading import load
from jobs.assembly import Assembly

for package in (config, jobs, scheduler):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
for driver in ("mysql.pymysql", "postgresql.psycopg"):
    importlib.import_module(f"sqlalchemy.dialects.{driver}")
for dialect in ("mysql", "postgres", "sqlite"):
    sqlglot.parse_one("UPDATE t SET n = 1", dialect).sql(dialect)
with closing(Assembly(load({"TZ": "UTC"}, needs_database=False).settings)) as assembly:
    assembly.store.scratch()
Apprise("json://localhost")  # It loads every plug-in, and sends nothing.
gc.freeze()  # a collection in a fork would copy every page
