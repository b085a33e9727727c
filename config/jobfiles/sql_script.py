"""What a file of SQL jobs says. Every piece of SQL here is cut from the user's own text."""

import hashlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from config.jobfiles.options import Options
from config.schedule import Schedule

if TYPE_CHECKING:
    from sqlglot.tokenizer_core import Token

Family = Literal["mysql", "postgresql", "sqlite"]


@dataclass(frozen=True)
class Piece:
    """A token or a comment."""

    text: str
    start: int
    line: int
    token: "Token | None"  # None for a comment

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
        return self.token is not None and self.token.token_type.name == "IDENTIFIER" and self.text[0] in '"`['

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


@dataclass(frozen=True, kw_only=True)
class Statement:
    number: int  # its place in the script, from 0. People are told of "step 1".
    line: int
    text: str  # without the semicolon, and without the comments before and after it
    verb: str  # its first word in capitals, or after a WITH the word that says what it does
    pieces: tuple[Piece, ...] = field(compare=False, repr=False)  # their positions are in the file
    is_rolled_back: bool = False  # by a ROLLBACK further on in the script

    @property
    def tokens(self) -> list[Piece]:
        return [piece for piece in self.pieces if not piece.is_comment]

    @property
    def words(self) -> list[str]:
        return [token.word for token in self.tokens]

    def text_of(self, tokens: list[Piece]) -> str:
        """The statement's text from the first of these tokens to the last."""
        offset = self.pieces[0].start
        return self.text[tokens[0].start - offset : tokens[-1].end - offset]


Block = tuple[Statement, ...]  # what commits together: a single statement, or all from a BEGIN to its COMMIT


@dataclass(frozen=True, kw_only=True)
class Script:
    """One job."""

    name: str
    line: int = field(compare=False)  # of its schedule
    schedule: Schedule
    options: Options
    blocks: tuple[Block, ...]
    why_not_one_transaction: str | None

    @property
    def needs_our_transaction(self) -> bool:
        """Whether we put BEGIN and COMMIT around it. A single statement is a transaction by itself."""
        return not self.why_not_one_transaction and len(self.blocks[0]) > 1

    @property
    def statements(self) -> list[Statement]:
        return [statement for block in self.blocks for statement in block]

    @property
    def digest(self) -> str:
        return hashlib.sha256(";\n".join(statement.text for statement in self.statements).encode()).hexdigest()


@dataclass(frozen=True)
class SqlJobFile:
    scripts: tuple[Script, ...] = ()
    warnings: tuple[str, ...] = ()


class LineError(Exception):
    """A problem on one line of the file, with its remedy."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line
