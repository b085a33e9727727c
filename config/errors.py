"""The root of every error that is reported without a traceback."""

import difflib
import re
from collections.abc import Iterable
from typing import Self

MOST_PROBLEMS = 20  # of one file that are reported
# A database's password may hold any character unescaped, so everything up to the line's last `@` is hidden. In a web
# address the password cannot go past the host, and an `@` in the path is just a character.
_CREDENTIALS = re.compile(
    r"""
      (?P<web> (?<![\w+]) (?:https?|ftps?|wss?):// ) (?: (?P<user> [^:/?\#\s]*: ) [^/?\#\s]* (?=@) )?
    | :// (?: [^:/\s]+@[^:/\s]+ :[0-9,]+ /[^\s@]* (?!\S) )  # USER@HOST:PORT/DATABASE has no password
    | (?P<login> ://[^:/\s]*: ) (?!PASSWORD@HOST) .* (?=@)
    | (?P<option> password= ) [^\s`]+
    """,
    re.VERBOSE | re.IGNORECASE,
)


def mask_credentials(text: str) -> str:
    def masked(match: re.Match[str]) -> str:
        before = match["web"] + match["user"] if match["user"] else match["login"] or match["option"]
        return f"{before}***" if before else match[0]

    return _CREDENTIALS.sub(masked, text)


class RecrawlError(Exception):
    """Its message says what is wrong, where, and what to do. One problem per line."""

    code = "error"
    exit_status = 1
    is_final = False  # a run that ends with it gets no further try

    @property
    def traceback(self) -> dict[str, BaseException | None]:
        """What a log line should add. Only a bug has a traceback that is of any use."""
        return {}

    def as_final(self) -> Self:
        self.is_final = True
        return self

    def __str__(self) -> str:
        # Messages quote wrong values, and a database URL may have been put in any variable.
        return mask_credentials(super().__str__())


class SettingsError(RecrawlError):
    code = "settings"
    exit_status = 2


class UsageError(RecrawlError):
    code = "usage"
    exit_status = 2


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    folded = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(word.casefold(), folded, n=1, cutoff=cutoff)
    return folded[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that leads from a wrong name to the right one."""
    names = sorted(choices)
    if match := nearest(word, names):
        return f"Did you mean `{match}`?"
    if not names:
        return "There are none to choose from."
    return f"Choose from: {', '.join(names[:12])}{', ...' if len(names) > 12 else '.'}"
