"""A cron line's UPDATE, read as a reset. Each piece of SQL in the result is cut from the user's own text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import sqlglot
from sqlglot import exp

from config.fragments import check_condition
from config.jobfiles.sql_script import Family, LineError, Piece, outermost
from config.jobfiles.sql_tokens import assigned_columns, dialect_of, name_of, split, split_at
from jobs.admin.check.guess import rank_as_status_column
from jobs.admin.moving.shell import UNKNOWN

Status = str | None  # None is NULL

_CLIENTS_OWN_LINE = re.compile(r"^[ \t]*[\\.][a-z].*", re.MULTILINE)  # such as psql's \timing
_PLACEHOLDER = re.compile(r"""[?:{@]|\$\w*|['"](%s|%d|%\(\w+\)s|\?|.*\{\w*\}.*|.*%%.*)['"]""")
_HARMLESS = ("USE", "BEGIN", "START", "COMMIT", "END", "SELECT", "PRAGMA")
_OTHER_CLAUSES = ("FROM", "ORDER BY", "LIMIT")
_FILLED_IN = "its UPDATE has placeholders, or is put together from pieces"


class Unreadable(Exception):
    """Its message completes "The line cannot be read, because ...". It quotes nothing of the line or the file."""


@dataclass(frozen=True, kw_only=True)
class OldReset:
    """`UPDATE table SET column = pending, further_assignments WHERE column IN (skipped) AND further_condition`."""

    table: str
    column: str
    pending: Status
    skipped: tuple[Status, ...]
    further_assignments: str | None
    further_condition: str | None
    whole_condition: str
    has_other_statements: bool


def statements_of(texts: Sequence[str], family: Family) -> list[list[Piece]]:
    """Split texts into statements, each without its comments."""
    statements: list[list[Piece]] = []
    for text in texts:
        try:
            pieces = split(_CLIENTS_OWN_LINE.sub("", text) if "\n" in text else text, family)
        except LineError:
            raise Unreadable(_FILLED_IN if UNKNOWN in text else "a quote in its SQL is never closed") from None
        if any(piece.is_executable_comment for piece in pieces):
            raise Unreadable("its SQL has a comment that the server runs")
        statements += filter(None, split_at(";", [piece for piece in pieces if not piece.is_comment]))
    return statements


def read_old_reset(texts: Sequence[str], family: Family) -> OldReset | None:
    """Read the one UPDATE among these texts. None if they have none. Raises Unreadable."""
    if any(UNKNOWN in text and re.search(r"(?i)\b(update|set)\b", text) for text in texts):
        raise Unreadable(_FILLED_IN)
    statements = statements_of(texts, family)
    updates = [tokens for tokens in statements if _is_an_update(tokens)]
    if len(updates) > 1:
        raise Unreadable(f"it has {len(updates)} UPDATEs")
    if any(tokens[0].word == "ROLLBACK" for tokens in statements):
        raise Unreadable("its SQL has a ROLLBACK")
    if not updates and any(re.search(r"(?is)\bupdate\b.*\bset\b", text) for text in texts):
        raise Unreadable("its UPDATE is inside other code")
    if not updates:
        return None
    others = [tokens for tokens in statements if tokens is not updates[0] and not _is_harmless(tokens)]
    return _read_update(updates[0], family, has_other_statements=bool(others))


def _is_harmless(tokens: list[Piece]) -> bool:
    calls = {token.word for token, following in pairwise(tokens) if following.text == "("}
    return tokens[0].word in _HARMLESS and calls <= {"COUNT", "ROW_COUNT", "CHANGES", "NOW", "IN"}


def _is_an_update(tokens: list[Piece]) -> bool:
    words = [token.word for token in tokens]
    return "UPDATE" in words and "SET" in words and words[0] not in ("INSERT", "SELECT")


def _read_update(tokens: list[Piece], family: Family, *, has_other_statements: bool) -> OldReset:
    if any(_PLACEHOLDER.fullmatch(token.text) for token in tokens):
        raise Unreadable(_FILLED_IN)
    tokens = split_at("RETURNING", tokens)[0]
    head, *after_set = split_at("SET", tokens)
    if (
        head[0].word != "UPDATE"
        or len(after_set) != 1
        or any(tokens[at].word in _OTHER_CLAUSES for at in outermost(tokens))
    ):
        raise Unreadable("its UPDATE has a WITH, a FROM, an ORDER BY or a LIMIT")
    set_list, *after_where = split_at("WHERE", after_set[0])
    columns = assigned_columns(set_list, family)
    assignments = split_at(",", set_list)
    if len(after_where) != 1 or not after_where[0] or not columns or len(columns) != len(assignments):
        raise Unreadable("its UPDATE is not of the form UPDATE table SET column = value WHERE condition")
    reader = _Reader(head[1:], family)

    for place in sorted(range(len(columns)), key=lambda place: rank_as_status_column(columns[place])):
        column, value = columns[place], reader.parse(split_at("=", assignments[place])[-1])
        pending, tested = _constants([value]), reader.take_out_statuses(after_where[0], column)
        if not (pending and tested and len(split_at("=", assignments[place])) == 2):
            continue
        others = assignments[:place] + assignments[place + 1 :]
        reader.refuse_what_depends_on_order(others, column)
        return OldReset(
            table=reader.table,
            column=column,
            pending=pending[0],
            skipped=tested[0],
            further_assignments=", ".join(map(reader.text, others)) or None,
            further_condition=tested[1] or None,
            whole_condition=reader.text(after_where[0]),
            has_other_statements=has_other_statements,
        )
    raise Unreadable("its UPDATE does not change a column from some named values to one other")


class _Reader:
    """Reads the parts of one UPDATE. It puts the table's name in place of its alias."""

    def __init__(self, target: list[Piece], family: Family) -> None:
        self._family = family
        target = [token for token in target if token.word not in ("LOW_PRIORITY", "ONLY", "AS")]
        *qualifiers, last = split_at(".", target)
        names = [name_of(part[0], family) for part in (*qualifiers, last) if part]
        if not (len(last) in (1, 2) and all(names) and all(len(part) == 1 for part in qualifiers)):
            raise Unreadable("its UPDATE joins tables, or has a modifier such as IGNORE")
        self.table, self._name = ".".join(filter(None, names)), names[-1] or ""
        self._written, self._alias = last[0].text, last[1].word if last[1:] else None

    def text(self, tokens: list[Piece]) -> str:
        """Write tokens as they stood, on one line."""
        text = ""
        for token, following in pairwise([*tokens, None]):
            assert token
            is_alias = token.word == self._alias and following and following.text == "."
            text += self._written if is_alias else token.text
            text += " " if following and following.start > token.end else ""
        if "\n" in text:
            raise Unreadable("a string in its UPDATE has a line break")
        return text

    def parse(self, tokens: list[Piece]) -> exp.Expr:
        return self._parse(self.text(tokens))

    def take_out_statuses(self, condition: list[Piece], column: str) -> tuple[tuple[Status, ...], str] | None:
        """Find the part of a condition that names this column's values. Returns them, and the rest of the condition."""
        while condition[2:] and condition[0].text == "(" and not outermost(condition):
            condition = condition[1:-1]
        whole, parts = self.parse(condition), split_at("AND", condition)
        if statuses := _statuses_tested(whole, column):
            return statuses, ""
        for place, part in enumerate(parts if isinstance(whole, exp.And) else ()):
            rest = " AND ".join(map(self.text, parts[:place] + parts[place + 1 :]))
            try:
                tested = self.parse(part)
                # An AND may also belong to a BETWEEN or a CASE, so the parts must add up to the whole.
                adds_up = set(_conjuncts(whole)) == {*_conjuncts(tested), *_conjuncts(self._parse(rest))}
            except Unreadable:
                continue
            if adds_up and (statuses := _statuses_tested(tested, column)):
                self._refuse_own_subquery(rest)
                return statuses, rest
        return None

    def refuse_what_depends_on_order(self, assignments: list[list[Piece]], column: str) -> None:
        for tokens in assignments:
            names = {(name_of(token, self._family) or "").casefold() for token in tokens}
            if "select" in names or (self._family == "mysql" and column.casefold() in names):
                raise Unreadable("an assignment of its UPDATE reads the status, or has a subquery")

    def _refuse_own_subquery(self, condition: str) -> None:
        try:
            check_condition(condition, self._name, self._family)
        except ValueError:
            raise Unreadable("its condition reads the table itself, which batches would change") from None

    def _parse(self, text: str) -> exp.Expr:
        try:
            return sqlglot.parse_one(text, dialect=dialect_of(self._family))
        except (sqlglot.errors.SqlglotError, RecursionError):
            raise Unreadable("its UPDATE has placeholders, or SQL that recrawl does not know") from None


def _conjuncts(condition: exp.Expr) -> list[exp.Expr]:
    return list(condition.flatten()) if isinstance(condition, exp.And) else [condition.unnest()]


def _statuses_tested(condition: exp.Expr, column: str) -> tuple[Status, ...]:
    """The values for which a test of this column alone is true. There are none unless it names each of them."""
    condition = condition.unnest()
    if isinstance(condition, exp.Or):
        left, right = (_statuses_tested(side, column) for side in (condition.left, condition.right))
        return left + right if left and right else ()
    if not (isinstance(condition.this, exp.Column) and condition.this.name.casefold() == column.casefold()):
        return ()
    if isinstance(condition, exp.Is):
        return (None,) if isinstance(condition.expression, exp.Null) and not condition.args.get("negate") else ()
    if not isinstance(condition, exp.EQ | exp.In):
        return ()
    values = _constants([condition.expression] if isinstance(condition, exp.EQ) else condition.expressions)
    return () if None in values else values  # `= NULL` matches nothing.


def _constants(values: Sequence[exp.Expr]) -> tuple[Status, ...]:
    """Write constants as a setting has them. There are none unless all are constants that a setting can hold."""
    texts: list[Status] = []
    for value in (value.unnest() for value in values):
        if isinstance(value, exp.Null):
            texts.append(None)
        elif isinstance(value, exp.Boolean) or value.is_int:
            texts.append(value.sql().lower())
        elif value.is_string and re.fullmatch(r"(?!(?i:null)$)[\w-]+([ .:/][\w-]+)*", value.name):
            texts.append(value.name)
        else:
            return ()
    return tuple(texts)
