"""Splits SQL into tokens and comments that know their place in the text."""

import re
import string
from bisect import bisect_right
from collections.abc import Iterator
from functools import cache
from itertools import pairwise

from sqlglot import Tokenizer
from sqlglot.dialects.dialect import Dialect
from sqlglot.errors import TokenError
from sqlglot.tokenizer_core import Token

from config.jobfiles.sql_script import Family, LineError, Piece, outermost

_DIALECTS = {"mysql": "mysql", "postgresql": "postgres", "sqlite": "sqlite"}
# MySQL's server wants a space after `--`. Its client also drops `--note` and `------` between statements.
_TIGHT_COMMENT = re.compile(r"((?:^|;)[^\S\n]*)-(?=-\S)", re.MULTILINE)
_COMMENT_MARK = re.compile(r"/\*|\*/")
_NOT_SPACE = re.compile(r"\S")
_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
BARE_NAME = re.compile(r"(?!\d+$)[\w$]+")


def dialect_of(family: Family) -> Dialect:
    return Dialect.get_or_raise(_DIALECTS[family])


def split(text: str, family: Family) -> list[Piece]:
    """Every token and comment of the text, in order. Only white space lies between them."""
    line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
    tokenizer = _tokenizer_class(family)(dialect_of(family))
    try:
        tokenizer.tokenize(_TIGHT_COMMENT.sub(r"\1#", text) if family == "mysql" else text)
        complete = True
    except TokenError:
        complete = False

    pieces: list[Piece] = []

    def add(start: int, end: int, token: Token | None) -> None:
        pieces.append(Piece(text[start:end], start, bisect_right(line_starts, start), token))

    def add_comments(until: int) -> None:
        for start, end in _comments(text, pieces[-1].end if pieces else 0, until, nested=family == "postgresql"):
            if end is None:
                raise _unclosed(pieces, bisect_right(line_starts, start))
            add(start, end, None)

    for token in tokenizer.tokens:
        add_comments(token.start)
        add(token.start, token.end + 1, token)
    add_comments(len(text))
    if not complete:
        raise _unclosed(pieces, len(line_starts))
    return pieces


def split_at(word: str, tokens: list[Piece]) -> list[list[Piece]]:
    """Cut them wherever the word stands outside brackets."""
    cuts = [index for index in outermost(tokens) if tokens[index].word == word]
    return [tokens[start + 1 : end] for start, end in pairwise([-1, *cuts, len(tokens)])]


def name_of(piece: Piece, family: Family) -> str | None:
    """The name as the server resolves it, or None if this is no name."""
    if piece.token and piece.is_quoted_name:
        return piece.token.text
    if not BARE_NAME.fullmatch(piece.text):
        return None
    return piece.text.translate(_ASCII_LOWER) if family == "postgresql" else piece.text


def assigned_columns(set_list: list[Piece], family: Family) -> list[str] | None:
    """None unless each part of the list is COLUMN = VALUE."""
    names = []
    for assignment in split_at(",", set_list):
        left, *values = min((split_at(sign, assignment) for sign in ("=", ":=")), key=lambda parts: len(parts[0]))
        if not (left and values and values[0]):
            return None
        for column in split_at(",", left[1:-1]) if left[0].text == "(" else [left]:
            if not column or (column[1:] and column[1].text not in (".", "[")):
                return None
            # `a.b` is a field of the column `a` on PostgreSQL, and the column `b` of a table on MySQL.
            names.append(name_of(column[0 if family == "postgresql" else -1], family))
    return list(filter(None, names)) if all(names) else None


@cache
def _tokenizer_class(family: Family) -> type[Tokenizer]:
    """A tokenizer that splits what follows REPLACE or CALL, of which sqlglot would make one string."""
    return type("Tokenizer", (dialect_of(family).tokenizer_class,), {"COMMANDS": set()})


def _comments(text: str, start: int, stop: int, *, nested: bool) -> Iterator[tuple[int, int | None]]:
    """The comments between two tokens, as sqlglot keeps no positions for them. Other text has None as its end."""
    while found := _NOT_SPACE.search(text, start, stop):
        start, end = found.start(), None
        if text.startswith(("--", "#"), start):
            end = newline if (newline := text.find("\n", start)) >= 0 else len(text)
        elif text.startswith("/*", start) and nested:
            depth = 0
            for mark in _COMMENT_MARK.finditer(text, start):
                depth += 1 if mark[0] == "/*" else -1
                if depth == 0:
                    end = mark.end()
                    break
        elif text.startswith("/*", start) and (close := text.find("*/", start + 2)) >= 0:
            end = close + 2
        yield start, end
        start = end or stop


def _unclosed(before: list[Piece], line: int) -> LineError:
    # A quote that lacks its partner pairs up with the next one, so the first string that spans lines is the suspect.
    spanning = (piece.line for piece in before if (piece.is_string or piece.is_quoted_name) and "\n" in piece.text)
    return LineError(
        next(spanning, line),
        "a quote or a comment that starts here is never closed. Close it, and write a quote inside a string twice.",
    )
