"""The walk-through's commands work as they stand in the page, and print what it shows."""

import re

import pytest

from tests.conftest import program
from tests.support.transcript import WALKTHROUGH, real_steps, shown_steps

WHAT_VARIES = [
    r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d[+-]\d\d:\d\d| [+-]\d\d\b| GMT)?",
    r"\b(in \d+ (second|minute|hour|day)s?|\d+ (second|minute)s? ago|just now|now)\b",
    r"Etc/GMT([+-]\d+)?",
    r"\bin \d+(\.\d+)?s\b",
    r"version [\d.]+",
    r"\S+:\d+:[0-9a-f]{4}\b",
]


def steady_words(output):
    """The output without its line breaks, times, versions and process names."""
    return re.sub("|".join(WHAT_VARIES), "*", " ".join(output.split()))


@pytest.mark.slow
def test_the_walkthrough_is_what_really_happens():
    program("curl")
    page = WALKTHROUGH.read_text()
    shown, real = shown_steps(page), list(real_steps(page))
    assert len(shown) == len(re.findall(r"^\$ ", page, re.MULTILINE)) > 0
    for expected, step in zip(shown, real, strict=True):
        assert step.exit_status == 0, step
        assert steady_words(step.output) == steady_words(expected.output), (
            f"`{step.command}` has changed. To update the page: python -m tests.support.transcript"
        )
