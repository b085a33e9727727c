"""Reading the file of retry rules."""

import random
from datetime import timedelta

import pytest

from config.errors import SettingsError
from config.retry_rules import read_rules

RULE = '[[rule]]\nhost = "*.shop.example"\nbackoff = "2d,8d"\n'


def read(tmp_path, data):
    (tmp_path / "rules.toml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_rules(tmp_path / "rules.toml")


@pytest.mark.parametrize(
    "data",
    [
        RULE.replace("\n", "\r\n").encode("utf-8-sig"),
        RULE.encode("utf-16"),
        RULE.replace("\n", "\r"),
        RULE.encode() + "# Grüße".encode("latin-1"),
        "  [[ rule ]]  # shops\nhost = ' *.SHOP.example. '\nbackoff = ['2d', '8d']",
    ],
)
def test_a_file_as_people_save_it(tmp_path, data):
    [rule] = read(tmp_path, data)
    assert (rule.line, rule.backoff) == (1, (timedelta(days=2), timedelta(days=8)))
    assert rule.matches("www.shop.example", "") and not rule.matches("shop.example", "")


@pytest.mark.parametrize(
    ("key", "pattern", "text", "other"),
    [
        ("host", "*.bücher.example", "www.xn--bcher-kva.example", "www.bucher.example"),
        ("host", "::1", "[::1]", "1"),
        ("host", "2001:DB8:0:0::1", "[2001:db8::1]", "[2001:db8::2]"),
        ("host", "a.example", "a.example", "a.example.org"),
        ("error", "[Errno 8]*what?", "[errno 8] a\nb what?", "E whatx"),
        ("error", "5*", "503", "405"),
    ],
)
def test_only_a_star_is_special(tmp_path, key, pattern, text, other):
    [rule] = read(tmp_path, f'[[rule]]\n{key} = "{pattern}"\nrelease = false')
    assert rule.matches(text, text) and not rule.matches(other, other)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (RULE + "[[rule]]\nhots = 'a'\nrelease = false", "line 5: `hots`: there is no such key. Did you mean `host`?"),
        (RULE + "max_per_host = 0", "line 4: `max_per_host`: write a whole number"),
        (RULE + "max_attempts = true", "line 4: `max_attempts`"),
        (RULE + "release = 'false'", "line 4: `release`: write true or false"),
        (RULE.replace("2d,8d", "soon"), "line 3: `backoff`"),
        (RULE.replace('"2d,8d"', "2"), "line 3: `backoff`"),
        (RULE.replace("*.shop", "https://shop"), "line 2: `host`: `https://shop.example` is not a host pattern"),
        (RULE.replace(".example", ".example:8080"), "line 2: `host`"),
        (RULE.replace('"*.shop.example"', '["a", "b"]'), "line 2: `host`: write one pattern"),
        (RULE.replace('"*.shop.example"', "\u201ca\u201d"), "line 2, column 8"),
        (RULE.replace("[[rule]]", "[rule]"), "line 1: this is not part of a rule"),
        (RULE.replace("[[rule]]", "[[rules]]"), "line 1: this is not part of a rule"),
        ("\n[[rule]]\nrelease = false", "line 2: the rule does not say which URLs"),
        ("[[rule]]\nhost = 'a'", "line 1: the rule sets nothing"),
        (RULE * 1001, "over 1,000 rules"),
    ],
    ids=lambda value: value[-25:],
)
def test_a_bad_rule_is_named_with_its_place(tmp_path, text, words):
    with pytest.raises(SettingsError) as error:
        read(tmp_path, text)
    assert words in str(error.value) and "rules.toml" in str(error.value) and "\n" not in str(error.value)


@pytest.mark.parametrize("seed", range(5))
def test_one_pass_over_many_patterns_finds_the_rules_that_match_one_by_one(tmp_path, seed):
    chance = random.Random(seed)

    def text(letters, longest):
        return "".join(chance.choices(letters, k=chance.randint(1, longest)))

    rules = read(tmp_path, "".join(f'[[rule]]\nerror = "{text("abc*", 5)}"\nrelease = false\n' for _ in range(300)))
    for error in (text("abcA", 8) for _ in range(100)):
        assert rules.matching("", error) == tuple(place for place, rule in enumerate(rules) if rule.matches("", error))
