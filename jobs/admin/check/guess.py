"""A guess at the URL table, its status column and its statuses, from their names. A person has to confirm it."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from config.errors import nearest
from config.settings import UrlTableSettings, variable
from jobs.admin.check.catalogue import column_types, sample_values, table_names
from jobs.db.database import Database
from jobs.db.dialect import SqlType
from jobs.db.table import Table, split_name

_MOST_TABLES = 200

# In each of these lists, an earlier pattern is the better match. Names are compared in snake case.
_TABLES = (r".*(queue|frontier).*", r".*(url|task|job|request).*", r".*(page|link|crawl|download).*")
_URL_COLUMNS = (r"url", r"uri|link|address|href|loc", r".*_ur[li]", r"url_?(text|string)")
_URL_KEYS = (r"(ur[li]|link|page)_?id",)
_STATUS_COLUMNS = (
    r"visited",
    r"status|state",
    r"(?!http|response).*_(status|state)",
    r"(is_)?(visited|crawled|fetched|processed|scraped|done)",
)
_PENDING = (
    r"pending|queued|discovered",
    r"new|waiting|todo|ready|open|created|scheduled|un(visited|fetched|processed)",
)
_FINISHED = (r"done|finished|completed?|success(ful)?|succeeded|fetched|visited|crawled|scraped|processed|ok",)
# A crawler that has a status for a passing failure means its plain `error` to be final.
_SKIPPED = (
    r"fetch_error|skip(ped)?|retry.*|later|deferred|blocked|throttled|rate_limited|time(d_)?out|temp.*"
    r"|(server|dns|network|connection|ssl|tls|proxy)_(error|fail(ed|ure))",
    r"fail(ed|ure)?|error(ed)?",
)


@dataclass(frozen=True)
class Guess:
    table: str
    status_column: str
    counts: Counter[str]  # of the statuses in its first rows
    variables: dict[str, str]  # only those that are to change
    unknown: list[str]  # the variables for which no value suggests itself
    unplaced: list[str]  # the statuses that it takes for neither pending, finished nor skipped


class _Candidate(NamedTuple):
    table: str
    status_column: str
    url_column: str | None
    columns: Mapping[str, SqlType]


class _Statuses(NamedTuple):
    pending: str | None
    visited: str | None
    skipped: str | None


def guess_mapping(database: Database, settings: UrlTableSettings) -> Guess | None:
    """None if no table looks like a queue of URLs."""
    schema, named = split_name(settings.urls_table, database.url.schema)
    if not (found := _likeliest_table(database, schema, named, settings)):
        return None
    with database.connect() as conn:
        table = Table(database, conn, schema, found.table)
        checks = [check["sqltext"] for check in sa.inspect(conn).get_check_constraints(table.name, schema)]
    column = table.source.c[found.status_column]
    values = sample_values(table, column, sa.true())
    allowed = (label for check in checks if found.status_column in check for label in re.findall(r"'([^',]+)'", check))
    labels = [*values, *getattr(table.type_of(column), "enums", ()), *allowed]
    statuses = _statuses(found, labels, table.info[found.status_column].get("comment") or "", settings)

    url_column = None if settings.urls_url_sql else found.url_column
    qualifier, dot, _ = settings.urls_table.rpartition(".")
    guessed_and_present = {
        "urls_table": (qualifier + dot + found.table, settings.urls_table),
        "urls_status_column": (found.status_column, settings.urls_status_column),
        "urls_url_column": (url_column or settings.urls_url_column, settings.urls_url_column),
        "urls_status_pending": (statuses.pending, _written([settings.urls_status_pending])),
        "urls_status_visited": (statuses.visited, _written(settings.urls_status_visited)),
        "urls_status_skipped": (statuses.skipped, _written(settings.urls_status_skipped)),
    }
    changes = {variable(field): new for field, (new, old) in guessed_and_present.items() if new and new != old}
    if not (found.url_column or settings.urls_url_sql) and (url_sql := _url_behind_a_key(table)):
        changes[variable("urls_url_sql")] = url_sql
    unknown = [variable(field) for field, (new, _) in guessed_and_present.items() if new is None]
    placed = ",".join(filter(None, statuses)).split(",")
    unplaced = [label for label in dict.fromkeys(labels) if label not in placed]
    return Guess(found.table, found.status_column, values, changes, unknown, unplaced)


def rank_as_status_column(name: str) -> int:
    """Rank a column by its name. The lower it is, the likelier it is a status."""
    return _rank(name, _STATUS_COLUMNS)


def _likeliest_table(
    database: Database, schema: str | None, named: str, settings: UrlTableSettings
) -> _Candidate | None:
    """The table that the settings name comes first, and then those with the most telling names."""
    names = table_names(database, schema)
    meant = nearest(named, names, cutoff=0.8)
    if "urls_table" in settings.model_fields_set and meant and meant.casefold() == named.casefold():
        names = [meant]  # The user has said which it is.
    names.sort(key=lambda name: (name != meant, _rank(name, _TABLES), name))
    for name in names[:_MOST_TABLES]:
        columns = column_types(database, schema, name)
        status = nearest(settings.urls_status_column, columns, cutoff=0.9) or _best(columns, _STATUS_COLUMNS)
        url = nearest(settings.urls_url_column, columns, cutoff=1) or _best(columns, _URL_COLUMNS)
        if status and (url or name == meant or _best(columns, _URL_KEYS)):
            return _Candidate(name, status, url, columns)
    return None


def _url_behind_a_key(table: Table) -> str | None:
    """SQL for the URL, if a foreign key leads to a table that has it."""
    with table.database.connect() as conn:
        keys = sa.inspect(conn).get_foreign_keys(table.name, table.schema)
        quote = conn.dialect.identifier_preparer.quote
    for key in keys:
        if url := _best(column_types(table.database, table.schema, key["referred_table"]), _URL_COLUMNS):
            theirs, ours = quote(key["referred_columns"][0]), quote(key["constrained_columns"][0])
            source = f"{quote(key['referred_table'])} u"
            return f"(SELECT u.{quote(url)} FROM {source} WHERE u.{theirs} = {quote(table.name)}.{ours})"
    return None


def _statuses(found: _Candidate, values: Sequence[str], comment: str, settings: UrlTableSettings) -> _Statuses:
    labels = list(dict.fromkeys(value for value in values if value != "NULL"))
    meanings = dict(re.findall(r"([A-Za-z_]+) *= *(-?\d+)", comment))  # new=0, done=1
    meanings = meanings or {word: number for number, word in re.findall(r"(-?\d+)\W+([A-Za-z_]+)", comment)}  # 0: new
    is_text = isinstance(found.columns[found.status_column], sa.String)
    has_numbers = all(re.fullmatch(r"-?[0-9]+", label) for label in labels) if labels else not is_text
    if {"taskid", "fetch"} <= set(found.columns):  # pyspider's table
        guess = _Statuses(pending="1", visited="2", skipped="3")
    elif has_numbers and not meanings:  # Numbers say little, so go by the usual ones.
        negative = sorted(label for label in labels if label.startswith("-"))
        is_usual = set(labels) <= {"-1", "0", "1", "2"}
        guess = _Statuses(
            "0" if is_usual or "0" in labels else None, "1", "-1" if is_usual else next(iter(negative), None)
        )
    else:
        meanings = meanings or {label: label for label in (*labels, *re.findall(r"\w+", comment))}
        kinds = (_all_best(meanings, patterns) for patterns in (_PENDING, _FINISHED, _SKIPPED))
        pending, finished, skipped = ([meanings[word] for word in words] for words in kinds)
        guess = _Statuses(next(iter(pending), None), next(iter(finished), None), ",".join(sorted(skipped)) or None)

    def choose(field: str, present: Sequence[str | None], guessed: str | None) -> str | None:
        """What the user has set stands, unless the column shows that it is a slip."""
        if field not in settings.model_fields_set:
            return guessed
        spelt = [nearest(value, labels, cutoff=0.8) if value else "NULL" for value in present]
        return _written(spelt) if all(spelt) else guessed or _written(present)

    return _Statuses(
        choose("urls_status_pending", [settings.urls_status_pending], guess.pending),
        choose("urls_status_visited", settings.urls_status_visited, guess.visited),
        choose("urls_status_skipped", settings.urls_status_skipped, guess.skipped),
    )


def _written(statuses: Iterable[str | None]) -> str:
    return ",".join("NULL" if status is None else status for status in statuses)


def _rank(name: str, patterns: Sequence[str]) -> int:
    """The position of the first pattern that fits, or the number of patterns if none does."""
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", name).lower()
    return next((rank for rank, pattern in enumerate(patterns) if re.fullmatch(pattern, snake_case)), len(patterns))


def _all_best(names: Collection[str], patterns: Sequence[str]) -> list[str]:
    best = min((_rank(name, patterns) for name in names), default=len(patterns))
    return [name for name in names if _rank(name, patterns) == best < len(patterns)]


def _best(names: Collection[str], patterns: Sequence[str]) -> str | None:
    return next(iter(_all_best(names, patterns)), None)
