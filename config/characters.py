"""Characters that look like ASCII and are not, as input methods, word processors and web pages produce them."""

import re
import unicodedata

INVISIBLE = "\u200b\u200c\u200d\u200e\u200f\u2060\ufeff"
# NFKC is not used, because it also turns a superscript or a fraction into digits, which changes a number.
_LOOKALIKES = {
    **{code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)},  # the full-width forms
    **dict.fromkeys([0xA0, *range(0x2000, 0x200B), 0x202F, 0x205F, 0x3000], ord(" ")),
    **dict.fromkeys([0x2010, 0x2011, 0x2012, 0x2013, 0x2014, 0x2212], ord("-")),
    0x3001: ord(","),
}


def plain(text: str) -> str:
    """Replace each lookalike by its ASCII character. The length stays the same."""
    return text.translate(_LOOKALIKES)


def ascii_only(text: str) -> str:
    """Make a number, a schedule or a keyword plain, or name the character that has no plain meaning."""
    text = plain(text)
    if odd := re.search(r"[^\t\r\n -~]", text):
        raise ValueError(f"it has the character {character_name(odd[0])}. Retype it with plain letters and digits.")
    return text


def character_name(character: str) -> str:
    return f"U+{ord(character):04X} {unicodedata.name(character, '')}".strip()
