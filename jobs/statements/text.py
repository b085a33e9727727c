"""The first half of the judgement on batches: what a statement's text shows. batchable.py then asks the database.

sqlglot's syntax tree is only consulted. SQL that is generated from the tree differs from what the user wrote.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

from sqlglot import exp

from config.jobfiles.sql_script import Family, Piece, Statement
from config.jobfiles.sql_tokens import BARE_NAME, assigned_columns, dialect_of, name_of, split_at
from jobs.statements.functions import REPEATABLE

# sqlglot logs what it finds odd in a statement. The server is the judge of that.
logging.getLogger("sqlglot").setLevel(logging.CRITICAL)

_MODIFIERS: dict[Family, set[str]] = {
    "mysql": {"LOW_PRIORITY", "QUICK", "IGNORE", "HISTORY"},
    "postgresql": {"ONLY"},
    "sqlite": {"OR"},
}
_CLAUSES = {
    "order": "it has an ORDER BY",
    "returning": "it has a RETURNING clause",
    "hint": "it has an optimizer hint",
    **dict.fromkeys(("from_", "using", "tables"), "it joins several tables"),
}
_DEEPEST_BRACKETS = 12  # for some nested calls, sqlglot's time multiplies with each level
_NOT_UNDERSTOOD = "recrawl does not understand all of its syntax"
DROP_THE_LIMIT = (
    "One run changes only that many rows. If cron repeated it in a loop, drop the LIMIT: "
    "recrawl can then go through all the rows in batches."
)


class Hazard(NamedTuple):
    """Why batches might not leave what the whole statement leaves."""

    reason: str  # it completes "It runs whole, because ..."
    assumption: str  # it completes "Batches assume that ..."


@dataclass(frozen=True)
class Unbatched:
    """The statement is sent as it stands. The reason completes "It runs whole, because ..."."""

    reason: str
    remedy: str = ""  # whole sentences on what would allow batches


@dataclass(frozen=True, kw_only=True)
class Parts:
    """An UPDATE or DELETE of one table. No piece starts or ends with a comment, and a condition may hold an OR.

    Names are as the server resolves them: without quotes, and on PostgreSQL in lower case unless they were quoted.
    """

    verb: Literal["UPDATE", "DELETE"]
    schema: str | None
    table: str
    alias: str | None
    assignments: str | None  # what follows SET; None for a DELETE
    assigned_columns: tuple[str, ...]
    condition: str | None  # what follows WHERE
    columns_read: frozenset[str]  # case-folded
    hazards: tuple[Hazard, ...]


class _NotBatchable(Exception):
    """Its arguments are those of `Unbatched`."""


def judge(statement: Statement, family: Family) -> Parts | Unbatched:
    """Unbatched, unless the statement has one table to walk, and no clause that a batch would lose."""
    try:
        if family == "mysql" and any(piece.is_executable_comment for piece in statement.pieces):
            raise _NotBatchable("it has a /*! comment, whose text the server runs")
        _check_opening(statement, family)
        tree = _parse(statement, family)
        _check_clauses(tree)
        return _cut(statement, family, tree)
    except _NotBatchable as reason:
        return Unbatched(*reason.args)


def _check_opening(statement: Statement, family: Family) -> None:
    words = statement.words
    if words[0] == "WITH":
        raise _NotBatchable("it has a WITH clause")
    if words[0] not in ("UPDATE", "DELETE"):
        raise _NotBatchable(f"it is {'an' if statement.verb[0] in 'AEIO' else 'a'} {statement.verb} statement")
    following = [word for word in words[1:4] if word != "FROM"]
    if following and following[0] in _MODIFIERS[family]:
        raise _NotBatchable(f"it has the modifier {' '.join(following[: 2 if following[0] == 'OR' else 1])}")


def _parse(statement: Statement, family: Family) -> exp.Update | exp.Delete:
    tokens = statement.tokens
    source = " " * statement.pieces[0].start + statement.text  # the tokens' positions are in the file
    depths = accumulate((token.text in ("(", "[")) - (token.text in (")", "]")) for token in tokens)
    if max(depths) > _DEEPEST_BRACKETS:
        raise _NotBatchable(f"its brackets are nested more than {_DEEPEST_BRACKETS} deep")
    try:
        [tree] = dialect_of(family).parser().parse([piece.token for piece in tokens if piece.token], source)
    except Exception:  # Besides ParseError, odd input makes sqlglot raise RecursionError, IndexError and others.
        raise _NotBatchable(_NOT_UNDERSTOOD) from None
    if not isinstance(tree, exp.Update | exp.Delete):
        raise _NotBatchable(_NOT_UNDERSTOOD)
    return tree


def _check_clauses(tree: exp.Update | exp.Delete) -> None:
    clauses = {name for name, value in tree.args.items() if value}
    target = tree.this.args if isinstance(tree.this, exp.Table) else {}
    if "limit" in clauses:
        raise _NotBatchable("it has a LIMIT", DROP_THE_LIMIT)
    for clause, reason in _CLAUSES.items():
        if clause in clauses:
            raise _NotBatchable(reason)
    if target.get("joins"):
        raise _NotBatchable(_CLAUSES["from_"])
    if target.get("hints") or target.get("indexed") is not None:
        raise _NotBatchable("it has an index hint")
    if target.get("partition"):
        raise _NotBatchable("it names a partition")
    if clauses - {"this", "expressions", "where"}:
        raise _NotBatchable(_NOT_UNDERSTOOD)


def _hazards(tokens: list[Piece], tree: exp.Update | exp.Delete, family: Family) -> Iterator[Hazard]:
    """Anything but the row's own columns, constants, the clock and the functions on our list."""
    words = {token.word for token in tokens}
    is_in_a_table = any(node.args.get("field") for node in tree.find_all(exp.In))  # SQLite's `id IN other_table`
    if words & {"SELECT", "TABLE"} or is_in_a_table:
        yield Hazard("it has a subquery", "the subquery's answer does not change in the course of a run")
    if (family == "mysql" and words & {"@", "@@", ":="}) or tree.find(exp.NextValueFor):
        yield Hazard("it uses a variable or a sequence", "its value is the same each time that a row is looked at")
    for before, token, following in zip(tokens, tokens[1:], tokens[2:], strict=False):
        is_call = following.text == "(" and (token.is_quoted_name or BARE_NAME.fullmatch(token.text))
        if is_call and (before.text == "." or token.word not in REPEATABLE[family]):
            yield function_hazard(token.text[:64])


def function_hazard(name: str) -> Hazard:
    return Hazard(f"it calls {name}()", f"{name}() changes nothing, and gives a row the same result each time")


def _cut(statement: Statement, family: Family, tree: exp.Update | exp.Delete) -> Parts:
    def text(part: list[Piece]) -> str:
        if not part:
            raise _NotBatchable(_NOT_UNDERSTOOD)
        return statement.text_of(part)

    head, *conditions = split_at("WHERE", statement.tokens)
    target, *set_lists = split_at("SET", head)
    is_update = statement.verb == "UPDATE"
    opening = ["UPDATE"] if is_update else ["DELETE", "FROM"]
    if [token.word for token in target[: len(opening)]] != opening or len(set_lists) != is_update or conditions[1:]:
        raise _NotBatchable(_NOT_UNDERSTOOD)
    schema, table, alias = _target(target[len(opening) :], family)
    if (assigned := assigned_columns(set_lists[0], family) if is_update else []) is None:
        raise _NotBatchable(_NOT_UNDERSTOOD)
    own_columns = (column for column in tree.find_all(exp.Column) if not column.find_ancestor(exp.Select))
    return Parts(
        verb="UPDATE" if is_update else "DELETE",
        schema=schema,
        table=table,
        alias=alias,
        assignments=text(set_lists[0]) if is_update else None,
        assigned_columns=tuple(assigned),
        condition=text(conditions[0]) if conditions else None,
        columns_read=frozenset(column.name.casefold() for column in own_columns),
        hazards=tuple(dict.fromkeys(_hazards(statement.tokens, tree, family))),
    )


def _target(tokens: list[Piece], family: Family) -> tuple[str | None, str, str | None]:
    """Reads `[schema.]table [[AS] alias]`, and nothing else."""
    schema = None
    if len(tokens) > 2 and tokens[1].text == ".":
        schema, tokens = _name(tokens[0], family), tokens[2:]
    if len(tokens) == 3 and tokens[1].word == "AS":
        tokens = [tokens[0], tokens[2]]
    if len(tokens) not in (1, 2):
        raise _NotBatchable(_NOT_UNDERSTOOD)
    return schema, _name(tokens[0], family), _name(tokens[1], family) if tokens[1:] else None


def _name(piece: Piece, family: Family) -> str:
    if (name := name_of(piece, family)) is None:
        raise _NotBatchable(_NOT_UNDERSTOOD)
    return name
