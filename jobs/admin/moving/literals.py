"""The strings in a program's source. Pygments tells them from its code and its comments."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from pygments.lexer import Lexer
from pygments.token import Comment, String, is_token_subtype

from jobs.admin.moving.shell import UNKNOWN

_QUOTED = re.compile(r"""(?s)(?P<prefix>[a-zA-Z]{0,2})(?P<quote>\"{3}|'{3}|["'`])(?P<text>.*)(?P=quote)""")
_HERE_DOCUMENT = re.compile(r"""(?s)<<<(?P<prefix>)(?P<quote>['"]?)(?P<tag>\w+)['"]?\n(?P<text>.*)\n\s*(?P=tag)""")
_JOINED_BEFORE = re.compile(r"(?:\+=?|\.=?|\?|\|\||\belse|\bor)[ (]*$")
_JOINS = r"\s*(?:[+%*\[]|\.(?!trim\(|strip\())"
_JOINED_AFTER = re.compile(rf"{_JOINS}|if\b")
_ASSIGNED_TO = re.compile(r"(\w+) ?(?:: ?\w+ ?=|=>?|:)[ (]*$")
_FILLS_IN = re.compile(r"\$[{\w]|#\{")


class _Stretch(NamedTuple):
    """A string as it is written, or the code between two strings without its comments, on one line."""

    is_string: bool
    text: str


def strings_of(source: str, lexer: Lexer) -> Iterator[str]:
    """List the strings' values. One has UNKNOWN in it if the program fills something in, or adds to it."""
    stretches, language = [_Stretch(False, ""), *_stretches(source, lexer), _Stretch(False, "")], lexer.name
    text, before = "", ""
    for previous, stretch, following in zip(stretches, stretches[1:], stretches[2:], strict=False):
        if not stretch.is_string:
            continue
        before = before if text else previous.text
        text += _value(stretch.text, language)
        if language == "Python" and not following.text.strip("\\ ") and following is not stretches[-1]:
            continue  # Python joins strings that stand side by side.
        is_a_docstring = language == "Python" and not before.endswith(("(", "=", ",", "[", "+", "return"))
        is_changed = _JOINED_BEFORE.search(before) or _JOINED_AFTER.match(following.text)
        if not (is_a_docstring and stretch.text.endswith(('"""', "'''"))):
            yield text + UNKNOWN * bool(is_changed or _is_changed_later(before, source))
        text = ""


def _stretches(source: str, lexer: Lexer) -> Iterator[_Stretch]:
    tokens = [
        (is_token_subtype(kind, String) and kind is not String.Regex, value)
        for kind, value in lexer.get_tokens(source)
        if not is_token_subtype(kind, Comment)
    ]
    for are_strings, group in groupby(tokens, lambda token: token[0]):
        text = "".join(value for _, value in group)
        yield _Stretch(are_strings, text if are_strings else " ".join(text.split()))


def _is_changed_later(before: str, source: str) -> bool:
    """Whether the string goes into a variable to which the program adds, or which it assigns again."""
    if not (assigned := _ASSIGNED_TO.search(before[-200:])):
        return False
    name = assigned[1]
    # The assignment itself is one of these uses.
    uses = re.findall(rf"\b{name}(?:{_JOINS}|\s*[:=](?![=>]))", source)
    return len(uses) > 1


def _value(written: str, language: str) -> str:
    if not (literal := _QUOTED.fullmatch(written) or _HERE_DOCUMENT.fullmatch(written.strip())):
        return written + UNKNOWN  # It is cut off by something that the program fills in.
    quote, text, is_python = literal["quote"][:1], literal["text"], language == "Python"
    is_plain = quote == "'" and language in ("PHP", "Perl", "Ruby")
    is_template = quote == "`" if language in ("JavaScript", "TypeScript") else not (is_python or is_plain)
    escapes = {quote: quote} if is_plain else {quote: quote, "n": "\n", "t": "\t", "\n": "", "\\": "\\"}
    if "r" in literal["prefix"].lower():
        escapes = {}
    if (is_template and _FILLS_IN.search(text)) or ("f" in literal["prefix"].lower() and "{" in text):
        return text + UNKNOWN
    return re.sub(r"(?s)\\(.)", lambda match: escapes.get(match[1], UNKNOWN), text)
