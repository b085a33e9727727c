"""What a file of SQL jobs says. Every piece of SQL here is cut from the user's own text."""

import hashlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from config.jobfiles.options import Options
from config.schedule import Schedule

if TYPE_CHECKING:
    from config.jobfiles.sql_tokens import Piece

Family = Literal["mysql", "postgresql", "sqlite"]


@dataclass(frozen=True, kw_only=True)
class Statement:
    number: int  # its place in the script, from 0. People are told of "step 1".
    line: int
    text: str  # without the semicolon, and without the comments before and after it
    verb: str  # its first word in capitals, or after a WITH the word that says what it does
    pieces: "tuple[Piece, ...]" = field(compare=False, repr=False)  # their positions are in the file
    is_rolled_back: bool = False  # by a ROLLBACK further on in the script

    @property
    def tokens(self) -> "list[Piece]":
        return [piece for piece in self.pieces if not piece.is_comment]

    @property
    def words(self) -> list[str]:
        return [token.word for token in self.tokens]

    def text_of(self, tokens: "list[Piece]") -> str:
        """From the first of them to the last."""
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
