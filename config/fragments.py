"""Pieces of a user's SQL that go into our own UPDATE, and that must not be able to leave their place."""

import re

from config.jobfiles.sql_script import Family, LineError, Piece, outermost

# A server ends a number at the first letter, as in `1WHERE`.
_CLAUSE = re.compile(r"(?:[0-9][0-9.]*(?:E[0-9]+)?)?(WHERE|ORDER(?: BY)?|LIMIT|RETURNING|FROM)")
_NO_CONDITION = ("SELECT", "UPDATE", "DELETE", "SET", "UNION", "GROUP BY", ",")


def set_columns(text: str | None, family: Family) -> list[str]:
    """The columns that a SET list assigns. Raises ValueError for any text that is more than such a list."""
    if not text:
        return []
    from config.jobfiles.sql_tokens import assigned_columns

    tokens, can_leave = _tokens_of(text, family)
    words = [tokens[index].word for index in outermost(tokens)]
    clauses = (
        _CLAUSE.fullmatch(word) for before, word in zip(["", *words], words, strict=False) if before != "DISTINCT"
    )
    if clause := next(filter(None, clauses), None):
        cause = f"it has a {clause[1]} clause"
    elif can_leave:
        cause = "it has a `;`, or a comment that a server may run as SQL"
    elif columns := assigned_columns(tokens, family):
        return columns
    else:
        cause = "a part of it is not COLUMN = VALUE"
    raise ValueError(f"{cause}. Write only assignments, such as `last_error = NULL, updated_at = NOW()`.")


def check_condition(text: str, table: str, family: Family) -> None:
    """Raise ValueError unless the text is one condition that can be tested a batch of `table` at a time."""
    from config.jobfiles.sql_tokens import name_of

    tokens, can_leave = _tokens_of(text, family)
    words = [tokens[index].word for index in outermost(tokens)]
    is_more = any(word in _NO_CONDITION or _CLAUSE.fullmatch(word) for word in words if word != "FROM")
    if not tokens or is_more or can_leave:
        raise ValueError("write one condition, such as `last_error = 'timeout'`: no WHERE, ORDER BY, LIMIT or `;`.")
    for token, following in zip(tokens, [*tokens[1:], None], strict=True):
        names_the_table = (name_of(token, family) or "").casefold() == table.casefold()
        if names_the_table and not (following and following.text == ".") and "SELECT" in (t.word for t in tokens):
            raise ValueError(
                f"a subquery reads `{table}`, so its result would change from batch to batch. "
                "Copy those keys to another table first."
            )


def _tokens_of(text: str, family: Family) -> tuple[list[Piece], bool]:
    """Split a piece of SQL. Also say whether it has a `;`, or a comment that a server may run."""
    # These bring in sqlglot, which most commands do without.
    from config.jobfiles.sql_refusals import check_brackets
    from config.jobfiles.sql_tokens import split

    try:
        pieces = split(text, family)
        check_brackets(tokens := [piece for piece in pieces if not piece.is_comment])
    except LineError as problem:
        raise ValueError(str(problem)) from None
    return tokens, any(piece.text == ";" or piece.is_executable_comment for piece in pieces)
