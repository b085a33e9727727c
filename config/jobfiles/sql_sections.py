"""Finds the jobs in a file: each is a `-- name:` line, a `-- schedule:` line, perhaps options, and a script."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import tzinfo
from itertools import chain

from config.jobfiles.options import FOR_SQL, Options, parse_option
from config.jobfiles.sql_blocks import is_sql, read_blocks, refuse_unclear_transaction, why_not_one_transaction
from config.jobfiles.sql_refusals import WRITING_VERBS, warnings_on
from config.jobfiles.sql_script import Family, LineError, Piece, Script
from config.jobfiles.sql_tokens import split
from config.schedule import Schedule
from config.textfile import split_lines, unquote

_HEADER = re.compile(r"(?:--+|#)\s*(name|schedule)\s*[:\uff1a](.*)", re.IGNORECASE)
_DISABLED_HEADER = re.compile(r"(?:--+|#)\s*(?:--+|#)\s*name\s*:", re.IGNORECASE)
_COMMENTED_STATEMENT = re.compile(rf"[-#/*\s]*({'|'.join(WRITING_VERBS)}|WITH|SELECT|CALL|VACUUM)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    value: str
    line: int


@dataclass
class Section:
    """The header lines of one job, the comments just above them, and all that follows up to the next job."""

    headers: dict[str, Header] = field(default_factory=dict)
    pieces: list[Piece] = field(default_factory=list)
    has_sql: bool = False


@dataclass
class Reading:
    scripts: list[Script] = field(default_factory=list)
    problems: list[LineError] = field(default_factory=list)
    warnings: list[LineError] = field(default_factory=list)


def read_sections(text: str, zone: tzinfo, family: Family, taken_names: Iterable[str]) -> Reading:
    text = "\n".join(split_lines(text))
    try:
        pieces = split(text, family)
    except LineError as problem:
        return Reading(problems=[problem])
    reader = _Reader(_with_plain_spaces(text, pieces), zone, family, taken_names)
    for section in _sections(pieces, family):
        reader.read(section)
    return reader.reading


def _with_plain_spaces(text: str, pieces: list[Piece]) -> str:
    """Text that is copied from a web page has no-break spaces between its words, which no server accepts."""
    chunks, position = [], 0
    for piece in pieces:
        chunks += [re.sub(r"[^\t\n]", " ", text[position : piece.start]), piece.text]
        position = piece.end
    return "".join(chunks)


def _sections(pieces: list[Piece], family: Family) -> list[Section]:
    sections = [Section()]
    own_lines: list[Piece] = []  # the comments that stand on lines of their own, with no empty line after them
    for previous, piece in zip([None, *pieces], pieces, strict=False):
        lines_on = piece.line - previous.line - previous.text.count("\n") if previous else 2
        is_own_line = piece.is_comment and lines_on > 0 and not is_sql(piece, family)
        if lines_on > 1 or not is_own_line:
            own_lines = []
        if is_own_line and (header := _HEADER.match(piece.text)):
            key = header[1].casefold()
            if sections[-1].has_sql or key in sections[-1].headers or not sections[-1].headers:
                del sections[-1].pieces[len(sections[-1].pieces) - len(own_lines) :]
                sections.append(Section(pieces=own_lines))
            value = re.split(r"\s(?:--|#)", header[2], maxsplit=1)[0]
            sections[-1].headers[key] = Header(unquote(value.strip()), piece.line)
            own_lines = []
        else:
            sections[-1].pieces.append(piece)
            sections[-1].has_sql |= is_sql(piece, family) and piece.text != ";"
            if is_own_line and not _COMMENTED_STATEMENT.match(piece.text):
                own_lines.append(piece)
            else:
                own_lines = []
    return [section for section in sections if section.headers or section.has_sql]


class _Reader:
    def __init__(self, source: str, zone: tzinfo, family: Family, taken_names: Iterable[str]) -> None:
        self._source, self._zone, self._family = source, zone, family
        # Names that differ only in case are one name, so that no collation can confuse two jobs.
        self._owners = {name.casefold(): "a built-in job or a crontab job" for name in taken_names}
        self.reading = Reading()

    def read(self, section: Section) -> None:
        if not section.has_sql:
            self._note_missing_statement(section)
            return
        sql_lines = [piece.line for piece in section.pieces if is_sql(piece, self._family) and piece.text != ";"]
        problems_before = len(self.reading.problems)
        with self._noting_problems():
            _refuse_disabled_headers(section, sql_lines)
            blocks = read_blocks(section.pieces, self._source, self._family)
            if not blocks:
                raise LineError(sql_lines[0], "there is no statement between this BEGIN and its END. Add one.")
        with self._noting_problems():
            options = self._options(section, sql_lines[0])
        with self._noting_problems():
            name = self._name(section, sql_lines[0])
        if "name" in section.headers:
            with self._noting_problems():
                schedule = self._schedule(section)
        if len(self.reading.problems) > problems_before:
            return
        if self._family == "postgresql":
            with self._noting_problems():
                refuse_unclear_transaction(blocks, options)
        why_not = why_not_one_transaction(blocks, options, self._family)
        if why_not and options.transaction:
            cause = f"it has `transaction: on`, but {why_not}. Drop that option, or write BEGIN and COMMIT."
            self.reading.problems.append(LineError(sql_lines[0], cause))
        script = Script(
            name=name,
            line=section.headers["schedule"].line,
            schedule=schedule,
            options=options,
            blocks=blocks if why_not else (tuple(chain(*blocks)),),
            why_not_one_transaction=why_not,
        )
        self.reading.scripts.append(script)
        self.reading.warnings += [warning for statement in script.statements for warning in warnings_on(statement)]

    @contextmanager
    def _noting_problems(self) -> Iterator[None]:
        try:
            yield
        except LineError as problem:
            self.reading.problems.append(problem)

    def _options(self, section: Section, first_line_of_sql: int) -> Options:
        options = Options()
        for comment in (piece for piece in section.pieces if piece.is_comment):
            try:
                if not (option := parse_option(comment.text, FOR_SQL)):
                    continue
                if comment.line >= first_line_of_sql:
                    raise ValueError("this is only a comment here. To make it an option, put it beside `-- name:`.")
            except ValueError as error:
                self.reading.warnings.append(LineError(comment.line, str(error)))
                continue
            try:
                options = options.with_option(option)
            except ValueError as error:
                raise LineError(comment.line, str(error)) from None
        return options

    def _note_missing_statement(self, section: Section) -> None:
        line = min(header.line for header in section.headers.values())
        if any(_COMMENTED_STATEMENT.match(piece.text) for piece in section.pieces):
            self.reading.warnings.append(LineError(line, "this job's statement is commented out, so it does not run."))
        else:
            advice = "A job is one `-- name:` line, one `-- schedule:` line and a statement. Add it, or remove this."
            self.reading.problems.append(LineError(line, f"no statement follows this line. {advice}"))

    def _name(self, section: Section, first_line: int) -> str:
        header = section.headers.get("name")
        if header is None:
            advice = "Put `-- name: NAME` and `-- schedule: 0 5 * * *` above it, each on a line of its own."
            raise LineError(first_line, f"this statement has no name. {advice}")
        name = header.value
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
            rule = "a job's name is one word of up to 64 letters, digits, `_`, `.` and `-`. Change it."
            raise LineError(header.line, rule)
        if owner := self._owners.get(name.casefold()):
            raise LineError(header.line, f"the name `{name}` belongs to {owner}. Choose another.")
        self._owners[name.casefold()] = f"line {header.line}"
        return name

    def _schedule(self, section: Section) -> Schedule:
        header = section.headers.get("schedule")
        if header is None:
            advice = "Add a line such as `-- schedule: 0 5 * * *` below it, or `-- schedule: off` to run it by hand."
            raise LineError(section.headers["name"].line, f"this job has no schedule. {advice}")
        try:
            return Schedule.parse(header.value, self._zone)
        except ValueError as error:
            raise LineError(header.line, f"the schedule is not valid: {error}") from None


def _refuse_disabled_headers(section: Section, sql_lines: list[int]) -> None:
    """The statement under such a line would become part of the job above it."""
    for piece in section.pieces:
        if sql_lines[0] < piece.line < sql_lines[-1] and _DISABLED_HEADER.match(piece.text):
            advice = "Comment its SQL out too, or give it `-- schedule: off`."
            raise LineError(piece.line, f"this job's name is commented out, but its SQL is not. {advice}")
