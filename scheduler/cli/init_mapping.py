"""How `recrawl init` finds the mapping: from the user's own UPDATE, or else by asking."""

from collections.abc import Mapping
from typing import NamedTuple

import click
import sqlalchemy as sa

from config.errors import SettingsError, UsageError
from config.loading import Config
from config.settings import variable
from config.wording import counted
from jobs.admin.check.catalogue import column_types, list_values, sample_values, table_names
from jobs.admin.check.guess import guess_mapping
from jobs.admin.moving.old_reset import OldReset
from jobs.assembly import Assembly
from jobs.db.table import Table, split_name
from jobs.errors import MappingError
from jobs.queue.tables.urls import UrlTable
from jobs.sweep.change import users_condition
from scheduler.cli.session import Session

TABLE, COLUMN, URL_COLUMN = map(variable, ("urls_table", "urls_status_column", "urls_url_column"))
PENDING, SKIPPED, FINISHED = map(variable, ("urls_status_pending", "urls_status_skipped", "urls_status_visited"))
WHERE, SET = map(variable, ("urls_where", "urls_set"))
_NONE = "none"  # as an answer


class Mapped(NamedTuple):
    variables: dict[str, str]
    urls: UrlTable
    rows: int  # that the reset would now change


class Mapper:
    def __init__(self, session: Session, variables: Mapping[str, str]) -> None:
        """`variables` are those that the user has set."""
        self._session, self._given = session, dict(variables)
        self._database = self._assembly({}).database

    def from_the_update(self, old: OldReset) -> Mapped:
        table = old.table.removeprefix(f"{self._database.url.database}.")
        schema, name = split_name(table, self._database.url.schema)
        spelt = _as_spelt(name, table_names(self._database, schema))
        variables = {
            TABLE: table.removesuffix(name) + spelt,
            COLUMN: _as_spelt(old.column, list(column_types(self._database, schema, spelt))),
            PENDING: old.pending or "NULL",
            SKIPPED: ",".join(status or "NULL" for status in old.skipped),
            WHERE: old.further_condition or "",
            SET: old.further_assignments or "",
        }
        for each, value in variables.items():
            if self._given.get(each, value) != value:
                raise UsageError(f"{each}: it differs from the line's UPDATE. Unset it, or give `--line 0`.")
        mapped = self._checked(variables)
        _refuse_other_rows(mapped.urls, old)
        return mapped

    def from_the_settings(self) -> Mapped:
        """Take the user's variables, and for the rest our defaults if the table bears them out."""
        advice = f"Run init on a terminal, or set {TABLE}, {COLUMN}, {PENDING} and {SKIPPED}."
        try:
            mapped = self._checked({})
        except MappingError as error:
            raise MappingError(f"{error}\n{advice}") from None
        urls, counts = mapped.urls, mapped.urls.count()
        if SKIPPED not in self._given and counts["other"] and not counts["skipped"]:
            held = list_values(sample_values(urls.table, urls.status, sa.true()))
            raise MappingError(f"`{urls.status.name}` holds {held}, which our defaults do not fit. {advice}")
        return mapped

    def by_asking(self, proposed: Mapping[str, str]) -> Mapped:
        """Ask for each part. What `proposed` lacks is proposed from the names in the database."""
        answers: dict[str, str] = {}

        def ask(name: str, question: str, *, is_optional: bool = False) -> None:
            default = proposed.get(name) or self._proposal(name, answers) or (_NONE if is_optional else None)
            answer = click.prompt(question, default).strip()
            answers[name] = "" if is_optional and answer == _NONE else answer

        self._say("Press Enter to take the proposal in brackets, or type another answer.")
        while True:
            answers.clear()
            try:
                ask(TABLE, "Which table is the crawler's queue?")
                ask(COLUMN, "Which of its columns holds the status?")
                self._say(f"It holds: {self._statuses_held(answers)}")
                ask(SKIPPED, "Which statuses should the reset change (with commas between them)?")
                ask(PENDING, "Which status should it give those rows, so that they are fetched?")
                ask(WHERE, "Is there a further condition, such as tries < 5?", is_optional=True)
                ask(SET, "Is there a further assignment, such as tries = 0?", is_optional=True)
                return self._checked(answers)
            except (MappingError, SettingsError) as error:
                self._session.report(error)
                proposed = dict(answers)

    def with_the_rest(self, mapped: Mapped, *, may_ask: bool) -> tuple[dict[str, str], list[str]]:
        """Add the URL column and the finished status, which no UPDATE shows. Returns the variables, and remarks."""
        variables, remarks, urls = dict(mapped.variables), [], mapped.urls
        has_urls = self._config(variables).settings.urls_url_sql or urls.table.info.keys() & {"url"}
        counts = urls.count()
        is_missing = {
            URL_COLUMN: not has_urls,
            FINISHED: "visited" not in counts or counts["other"] > counts["visited"],
        }
        for name, what in [(URL_COLUMN, "column holds the URL"), (FINISHED, "statuses mean finished")]:
            if name in self._given or not is_missing[name]:
                continue
            if not may_ask:
                remarks.append(f"Retry rules need to know which {what}. Set {name} before you turn them on.")
            while may_ask:
                answer = click.prompt(
                    f"Which {what}? Only retry rules and lists need that", self._proposal(name, variables) or _NONE
                )
                try:
                    variables = self._checked(variables | {name: "" if answer == _NONE else answer}).variables
                    break
                except (MappingError, SettingsError) as error:
                    self._session.report(error)
        return variables, remarks

    def _proposal(self, name: str, answers: Mapping[str, str]) -> str | None:
        config = self._config(answers)
        if name in self._given or name in (WHERE, SET):
            return self._given.get(name)
        guess = guess_mapping(self._database, config.settings)
        if guess is None or name in guess.unknown:
            return None
        return guess.variables.get(name) or config.public_settings().get(name)

    def _statuses_held(self, answers: Mapping[str, str]) -> str:
        with self._database.connect() as conn:
            table = Table.named_by(self._database, conn, answers[TABLE], "urls_table")
        counts = sample_values(table, table.column(answers[COLUMN], "urls_status_column"), sa.true())
        return ", ".join(f"{value} ({counted(count, 'row')})" for value, count in counts.most_common()) or "no rows"

    def _checked(self, variables: Mapping[str, str]) -> Mapped:
        urls = self._assembly(variables).urls()
        urls.verify()
        everything = {name: value for name, value in (self._given | dict(variables)).items() if value}
        return Mapped(everything, urls, urls.count_matching())

    def _config(self, variables: Mapping[str, str]) -> Config:
        return self._session.load_with({**self._given, **variables})

    def _assembly(self, variables: Mapping[str, str]) -> Assembly:
        return self._session.open(self._config(variables))

    def _say(self, line: str) -> None:
        self._session.show({}, [line])


def _as_spelt(name: str, names: list[str]) -> str:
    """Give a name as the database spells it. SQL may write it in another case."""
    return name if name in names else next((each for each in names if each.casefold() == name.casefold()), name)


def _refuse_other_rows(urls: UrlTable, old: OldReset) -> None:
    """Have the server confirm that the mapping finds the UPDATE's own rows. MySQL takes any word for 0, for example."""
    ours, theirs = (sa.case((each, 1), else_=0) for each in (urls.matches, users_condition(old.whole_condition)))
    with urls.database.long_read() as conn:
        if urls.table.exists(conn, ours != theirs):
            raise MappingError("The line's UPDATE finds other rows than its values name. Correct the statement.")
