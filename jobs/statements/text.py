"""Decides from its text whether a statement can run in batches, and cuts it into the parts that a batch needs.

sqlglot's syntax tree is only consulted. SQL that is generated from the tree differs from what the user wrote.
"""

import logging
import re
import string
from itertools import accumulate, pairwise

from sqlglot import exp

from config.jobfiles.sql_script import Family, Parts, TableName, Whole
from config.jobfiles.sql_tokens import Piece, dialect_of
from jobs.statements.functions import REPEATABLE

# sqlglot logs what it finds odd in a statement. The server is the judge of that.
logging.getLogger("sqlglot").setLevel(logging.CRITICAL)

_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_BARE_NAME = re.compile(r"(?!\d+$)[\w$]+")
_MODIFIERS: dict[Family, set[str]] = {
    "mysql": {"LOW_PRIORITY", "QUICK", "IGNORE", "HISTORY"},
    "postgresql": {"ONLY"},
    "sqlite": {"OR"},
}
# These count wherever they stand. In a subquery, a LIMIT may pick other rows each time that it is evaluated.
_NODES: dict[type[exp.Expr], str] = {
    exp.Order: "it has an ORDER BY",
    exp.Limit: "it has a LIMIT",
    exp.Fetch: "it has a LIMIT",
    exp.Offset: "it has an OFFSET",
    exp.Returning: "it has a RETURNING clause",
    exp.With: "it has a WITH clause",
    exp.Lock: "a subquery locks rows",
    exp.Hint: "it has an optimizer hint",
    exp.NextValueFor: "it takes values from a sequence",
}
_DEEPEST_BRACKETS = 12  # for some nested calls, sqlglot's time multiplies with each level
_SEVERAL_TABLES = "it joins several tables"
_NOT_UNDERSTOOD = "recrawl does not understand all of its syntax"


class _NotBatchable(Exception):
    """Its message is the reason."""


def judge(pieces: list[Piece], source: str, family: Family) -> Parts | Whole:
    """`pieces` are those of one statement, whose brackets match. Their positions refer to `source`."""
    tokens = [piece for piece in pieces if not piece.is_comment]
    try:
        if family == "mysql" and any(piece.is_executable_comment for piece in pieces):
            raise _NotBatchable("it has a /*! comment, whose text the server runs")
        _check_opening(tokens, family)
        tree = _parse(tokens, source, family)
        _check_tree(tree)
        parts = _cut(tokens, source, family, _subquery_tables(tree, family))
        _check_repeatable(tokens, family)
    except _NotBatchable as reason:
        return Whole(str(reason))
    # Case and schema are ignored, as only the server knows whether they make a difference.
    if any(table.name.casefold() == parts.table.casefold() for table in parts.subquery_tables):
        return Whole("a subquery reads the table that it changes")
    # MySQL assigns from left to right, except when its optimizer turns a subquery into a join.
    if family == "mysql" and parts.subquery_tables and _reads_an_earlier_assignment(tree, parts):
        return Whole("it has a subquery and reads a column that it has just assigned, which MySQL may do in any order")
    return parts


def outermost(tokens: list[Piece]) -> list[int]:
    """The indexes of the tokens that are outside all brackets."""
    indexes, depth = [], 0
    for index, token in enumerate(tokens):
        depth += token.text in ("(", "[")
        if depth == 0:
            indexes.append(index)
        depth -= token.text in (")", "]")
    return indexes


def _check_opening(tokens: list[Piece], family: Family) -> None:
    verb = tokens[0].word
    if verb == "WITH":
        raise _NotBatchable(_NODES[exp.With])
    if verb not in ("UPDATE", "DELETE"):
        raise _NotBatchable(f"it is {'an' if verb == 'INSERT' else 'a'} {verb} statement")
    following = [token.word for token in tokens[1:4] if token.word != "FROM"]
    if following and following[0] in _MODIFIERS[family]:
        raise _NotBatchable(f"it has the modifier {' '.join(following[: 2 if following[0] == 'OR' else 1])}")
    # sqlglot takes this keyword for the name of a column.
    if any(token.word == "TABLE" for token in tokens):
        raise _NotBatchable("it reads a table with the TABLE keyword")


def _parse(tokens: list[Piece], source: str, family: Family) -> exp.Update | exp.Delete:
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


def _check_tree(tree: exp.Update | exp.Delete) -> None:
    clauses = {name for name, value in tree.args.items() if value}
    target = tree.this.args if isinstance(tree.this, exp.Table) else {}
    if clauses & {"from_", "using", "tables"} or target.get("joins"):
        raise _NotBatchable(_SEVERAL_TABLES)
    if target.get("hints") or target.get("indexed") is not None:
        raise _NotBatchable("it has an index hint")
    if target.get("partition"):
        raise _NotBatchable("it names a partition")
    for node in tree.walk():
        if reason := _NODES.get(type(node)):
            raise _NotBatchable(reason)
        # SQLite's `id IN other_table` reads a table without a subquery.
        if isinstance(node, exp.In) and node.args.get("field"):
            raise _NotBatchable(_NOT_UNDERSTOOD)
    if clauses - {"this", "expressions", "where"}:
        raise _NotBatchable(_NOT_UNDERSTOOD)


def _check_repeatable(tokens: list[Piece], family: Family) -> None:
    for index, (token, following) in enumerate(pairwise(tokens)):
        if family == "mysql" and token.text in ("@", "@@", ":="):
            raise _NotBatchable("it uses a variable")
        if following.text == "(" and (token.is_quoted_name or _BARE_NAME.fullmatch(token.text)):
            in_a_schema = tokens[index - 1].text == "."
            if in_a_schema or token.word not in REPEATABLE[family]:
                raise _NotBatchable(f"it calls {token.text[:64]}(), which may not give the same result each time")


def _reads_an_earlier_assignment(tree: exp.Update | exp.Delete, parts: Parts) -> bool:
    assigned = [name.casefold() for name in parts.assigned_columns]
    return any(
        column.name.casefold() in assigned[:place]
        for place, assignment in enumerate(tree.expressions)
        for column in assignment.find_all(exp.Column)
    )


def _subquery_tables(tree: exp.Update | exp.Delete, family: Family) -> tuple[TableName, ...]:
    def resolved(name: exp.Expr) -> str:
        return name.name if name.args.get("quoted") else _folded(name.name, family)

    names = [
        TableName(resolved(table.args["db"]) if table.args.get("db") else None, resolved(table.this))
        for table in tree.find_all(exp.Table)
        if table is not tree.this and table.this and not (family == "mysql" and table.name.upper() == "DUAL")
    ]
    return tuple(dict.fromkeys(names))


def _cut(tokens: list[Piece], source: str, family: Family, subquery_tables: tuple[TableName, ...]) -> Parts:
    def text(part: list[Piece]) -> str:
        if not part:
            raise _NotBatchable(_NOT_UNDERSTOOD)
        return source[part[0].start : part[-1].end]

    head, *conditions = _split_at("WHERE", tokens)
    target, *set_lists = _split_at("SET", head)
    is_update = tokens[0].word == "UPDATE"
    opening = ["UPDATE"] if is_update else ["DELETE", "FROM"]
    if [token.word for token in target[: len(opening)]] != opening or len(set_lists) != is_update or conditions[1:]:
        raise _NotBatchable(_NOT_UNDERSTOOD)
    table, alias = _target(target[len(opening) :], family)
    assignments = _split_at(",", set_lists[0]) if is_update else []
    return Parts(
        verb="UPDATE" if is_update else "DELETE",
        schema=table.schema,
        table=table.name,
        alias=alias,
        assignments=text(set_lists[0]) if is_update else None,
        assigned_columns=tuple(column for assignment in assignments for column in _assigned(assignment, family)),
        condition=text(conditions[0]) if conditions else None,
        subquery_tables=subquery_tables,
        constant_columns=tuple(_assigned(each, family)[0] for each in assignments if _assigns_a_literal(each)),
    )


def _split_at(word: str, tokens: list[Piece]) -> list[list[Piece]]:
    cuts = [index for index in outermost(tokens) if tokens[index].word == word]
    return [tokens[start + 1 : end] for start, end in pairwise([-1, *cuts, len(tokens)])]


def _target(tokens: list[Piece], family: Family) -> tuple[TableName, str | None]:
    """Reads `[schema.]table [[AS] alias]`, and nothing else."""
    schema = None
    if len(tokens) > 2 and tokens[1].text == ".":
        schema, tokens = _name(tokens[0], family), tokens[2:]
    if len(tokens) == 3 and tokens[1].word == "AS":
        tokens = [tokens[0], tokens[2]]
    if len(tokens) not in (1, 2):
        raise _NotBatchable(_NOT_UNDERSTOOD)
    return TableName(schema, _name(tokens[0], family)), _name(tokens[1], family) if tokens[1:] else None


def _assigned(assignment: list[Piece], family: Family) -> list[str]:
    left, *values = _split_at("=", assignment)
    if not left or not values:
        raise _NotBatchable(_NOT_UNDERSTOOD)
    columns = _split_at(",", left[1:-1]) if left[0].text == "(" else [left]
    if not all(columns):
        raise _NotBatchable(_NOT_UNDERSTOOD)
    # `a.b` is a field of the column `a` on PostgreSQL, and the column `b` of a table on MySQL.
    return [_name(column[0 if family == "postgresql" else -1], family) for column in columns]


def _assigns_a_literal(assignment: list[Piece]) -> bool:
    value = assignment[[token.text for token in assignment].index("=") + 1 :]
    is_string = len(value) == 1 and value[0].text.startswith("'")
    return is_string or re.fullmatch(r"-?[0-9.]+|NULL|TRUE|FALSE", "".join(token.word for token in value)) is not None


def _name(piece: Piece, family: Family) -> str:
    if piece.token and piece.is_quoted_name:
        return piece.token.text
    if not _BARE_NAME.fullmatch(piece.text):
        raise _NotBatchable(_NOT_UNDERSTOOD)
    return _folded(piece.text, family)


def _folded(name: str, family: Family) -> str:
    return name.translate(_ASCII_LOWER) if family == "postgresql" else name
