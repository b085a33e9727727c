"""Finds the jobs in a file: each is a `-- name:` line, a `-- schedule:` line and one statement."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import tzinfo
from itertools import groupby

from config.jobfiles.sql_refusals import WRITING_VERBS, check_statement, doubts, second_statement
from config.jobfiles.sql_script import Family, LineError, SqlStatement
from config.jobfiles.sql_tokens import Piece, split
from config.schedule import Schedule
from config.textfile import split_lines, unquote
from jobs.statements.text import judge

_HEADER = re.compile(r"(?:--+|#)\s*(name|schedule)\s*[:\uff1a](.*)", re.IGNORECASE)
_UNSUPPORTED_HEADER = re.compile(
    r"--+\s*(time[ _-]?zone|tz|cron_tz|enabled|disabled|timeout|database|batch[ _-]?size)\s*[:=]", re.IGNORECASE
)
_COMMENTED_STATEMENT = re.compile(rf"[-#/*\s]*({'|'.join(WRITING_VERBS)}|WITH)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    value: str
    line: int


@dataclass
class Section:
    """The header lines of one job, and all that follows them up to the next job."""

    headers: dict[str, Header] = field(default_factory=dict)
    pieces: list[Piece] = field(default_factory=list)
    has_sql: bool = False


@dataclass
class Reading:
    statements: list[SqlStatement] = field(default_factory=list)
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


def _is_sql(piece: Piece, family: Family) -> bool:
    return not piece.is_comment or (family == "mysql" and piece.is_executable_comment)


def _sections(pieces: list[Piece], family: Family) -> list[Section]:
    sections = [Section()]
    for previous, piece in zip([None, *pieces], pieces, strict=False):
        starts_line = previous is None or previous.line + previous.text.count("\n") < piece.line
        if piece.is_comment and starts_line and (header := _HEADER.match(piece.text)):
            key = header[1].casefold()
            if sections[-1].has_sql or key in sections[-1].headers:
                sections.append(Section())
            value = re.split(r"\s(?:--|#)", header[2], maxsplit=1)[0]
            sections[-1].headers[key] = Header(unquote(value.strip()), piece.line)
        else:
            sections[-1].pieces.append(piece)
            sections[-1].has_sql |= _is_sql(piece, family) and piece.text != ";"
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
        statements = self._statements(section)
        first_line = statements[0][0].line
        problems_before = len(self.reading.problems)
        for pieces in statements:
            with self._noting_problems():
                check_statement(pieces, self._family)
        if len(self.reading.problems) == problems_before and statements[1:]:
            self.reading.problems.append(second_statement(statements[1][0]))
        with self._noting_problems():
            name = self._name(section, first_line)
        if "name" in section.headers:
            with self._noting_problems():
                schedule = self._schedule(section)
        if len(self.reading.problems) > problems_before:
            return
        [pieces] = statements
        text = self._source[pieces[0].start : pieces[-1].end]
        form = judge(pieces, self._source, self._family)
        self.reading.statements.append(SqlStatement(name, first_line, schedule, text, form))
        self.reading.warnings += doubts(pieces) + _ignored_headers(section)

    @contextmanager
    def _noting_problems(self) -> Iterator[None]:
        try:
            yield
        except LineError as problem:
            self.reading.problems.append(problem)

    def _statements(self, section: Section) -> list[list[Piece]]:
        """The pieces between semicolons, without the comments at either end."""
        statements = []
        for is_semicolon, group in groupby(section.pieces, lambda piece: piece.text == ";"):
            pieces = list(group)
            sql = [index for index, piece in enumerate(pieces) if _is_sql(piece, self._family)]
            if sql and not is_semicolon:
                statements.append(pieces[sql[0] : sql[-1] + 1])
        return statements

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


def _ignored_headers(section: Section) -> list[LineError]:
    return [
        LineError(piece.line, f"`{match[1]}` is only a comment here. A job has a name and a schedule, and no more.")
        for piece in section.pieces
        if (match := _UNSUPPORTED_HEADER.match(piece.text))
    ]
