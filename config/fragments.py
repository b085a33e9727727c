"""The SET list that a setting adds to our own UPDATE, and that must not be able to leave its place."""

import re

from config.jobfiles.sql_script import Family, LineError, outermost

# A server ends a number at the first letter, as in `1WHERE`.
_CLAUSE = re.compile(r"(?:[0-9][0-9.]*(?:E[0-9]+)?)?(WHERE|ORDER(?: BY)?|LIMIT|RETURNING|FROM)")


def set_columns(text: str | None, family: Family) -> list[str]:
    """The columns that a SET list assigns. Raises ValueError for any text that is more than such a list."""
    if not text:
        return []
    # These bring in sqlglot, which most commands do without.
    from config.jobfiles.sql_refusals import check_brackets
    from config.jobfiles.sql_tokens import assigned_columns, split

    try:
        pieces = split(text, family)
        check_brackets(tokens := [piece for piece in pieces if not piece.is_comment])
    except LineError as problem:
        raise ValueError(str(problem)) from None
    words = [tokens[index].word for index in outermost(tokens)]
    clauses = (
        _CLAUSE.fullmatch(word) for before, word in zip(["", *words], words, strict=False) if before != "DISTINCT"
    )
    if clause := next(filter(None, clauses), None):
        cause = f"it has a {clause[1]} clause"
    elif any(piece.text == ";" or piece.is_executable_comment for piece in pieces):
        cause = "it has a `;`, or a comment that a server may run as SQL"
    elif columns := assigned_columns(tokens, family):
        return columns
    else:
        cause = "a part of it is not COLUMN = VALUE"
    raise ValueError(f"{cause}. Write only assignments, such as `last_error = NULL, updated_at = NOW()`.")
