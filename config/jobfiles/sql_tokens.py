"""Splits SQL into tokens and comments that know their place in the text."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from sqlglot import Tokenizer, TokenType
from sqlglot.dialects.dialect import Dialect
from sqlglot.errors import TokenError
from sqlglot.tokenizer_core import Token

from config.jobfiles.sql_script import Family, LineError

_DIALECTS = {"mysql": "mysql", "postgresql": "postgres", "sqlite": "sqlite"}
# MySQL's server wants a space after `--`. Its client also drops `--note` and `------` between statements.
_TIGHT_COMMENT = re.compile(r"((?:^|;)[^\S\n]*)-(?=-\S)", re.MULTILINE)
_COMMENT_MARK = re.compile(r"/\*|\*/")
_NOT_SPACE = re.compile(r"\S")


@dataclass(frozen=True)
class Piece:
    """A token or a comment."""

    text: str
    start: int
    line: int
    token: Token | None  # None for a comment

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def word(self) -> str:
        """The text in upper case. Strings and quoted names keep their quotes, so they never equal a keyword.

        Some pairs of words, such as ORDER BY, are one token.
        """
        return " ".join(self.text.upper().split())

    @property
    def is_comment(self) -> bool:
        return self.token is None

    @property
    def is_string(self) -> bool:
        return self.token is not None and self.token.token_type.name.endswith("STRING")

    @property
    def is_quoted_name(self) -> bool:
        return self.token is not None and self.token.token_type == TokenType.IDENTIFIER and self.text[0] in '"`['

    @property
    def is_executable_comment(self) -> bool:
        """MySQL and MariaDB run what such a comment holds."""
        return self.text.startswith(("/*!", "/*M!"))


def outermost(tokens: list[Piece]) -> list[int]:
    """The indexes of the tokens that are outside all brackets."""
    indexes, depth = [], 0
    for index, token in enumerate(tokens):
        depth += token.text in ("(", "[")
        if depth == 0:
            indexes.append(index)
        depth -= token.text in (")", "]")
    return indexes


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


@cache
def _tokenizer_class(family: Family) -> type[Tokenizer]:
    """By default sqlglot makes one string of all that follows REPLACE or CALL, up to the next semicolon."""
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
