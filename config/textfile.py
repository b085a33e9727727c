"""Small text files as editors save them: with a byte order mark, or any line ending."""

import re
from pathlib import Path

import webencodings

MAX_BYTES = 1_000_000
_QUOTES = {"'": "'", '"': '"', "\u2018": "\u2019", "\u201c": "\u201d", "\u201e": "\u201c"}


def read_text(path: Path) -> str:
    """Bytes that are not UTF-8 are kept as surrogates, so that they reach a command or a login unchanged."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is larger than 1 MB. Check that it is the right file.")
    try:
        text: str = webencodings.decode(data, "utf-8", errors="surrogateescape")[0]
    except UnicodeDecodeError:
        raise ValueError(f"{path} is broken UTF-16. Save it as UTF-8.") from None
    return text


def is_utf8(text: str) -> bool:
    return not re.search("[\ud800-\udfff]", text)


def split_lines(text: str) -> list[str]:
    return re.split(r"\r*\n|\r", text)


def unquote(value: str) -> str:
    """Drop one pair of quotes that encloses the whole value. A word processor's curly quotes count too."""
    closer = _QUOTES.get(value[:1])
    if len(value) > 1 and value[-1] == closer and closer not in value[1:-1]:
        return value[1:-1]
    return value
