"""Cuts a job's text into statements, and groups those by the transactions that the script opens and closes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from config.jobfiles.options import Options
from config.jobfiles.sql_refusals import VERBS, WRITING_VERBS, check_statement, created_program
from config.jobfiles.sql_script import Block, Family, LineError, Piece, Statement, outermost

MOST_STATEMENTS = 1000
PROGRAM = "BEGIN ... END"  # the verb of a block of MySQL's that has variables or loops, and so cannot be cut up
_PROGRAM_WORDS = ("DECLARE", "IF", "CASE", "WHILE", "REPEAT", "LOOP", "FOR", "LEAVE", "SIGNAL", "GET", "OPEN")
_AFTER_A_BEGIN = {*VERBS, *_PROGRAM_WORDS, "WITH", "RETURN", "ATOMIC", "NOT"} - {"DESC"}
_AFTER_AN_INNER_END = ("IF", "CASE", "WHILE", "LOOP", "REPEAT", "FOR")
_COMMITS_ON_MYSQL = re.compile(
    r"(ALTER|ANALYZE|CHECK|CREATE|DROP|FLUSH|GRANT|LOCK|OPTIMIZE|RENAME|REPAIR|REVOKE|TRUNCATE|UNLOCK) "
    r"(?!(OR REPLACE )?TEMPORARY |PREPARE )"
)
_NOT_IN_A_TRANSACTION = re.compile(r"VACUUM\b|(REINDEX|CREATE|DROP) (\S+ ){1,6}CONCURRENTLY ")
_SETS_AUTOCOMMIT = re.compile(r"SET (?:.* )?AUTOCOMMIT :?= '?(\w+)")
_ENDS_A_TRANSACTION = ("COMMIT", "END", "ROLLBACK", "ABORT")


def is_sql(piece: Piece, family: Family) -> bool:
    return not piece.is_comment or (family == "mysql" and piece.is_executable_comment)


def read_blocks(pieces: list[Piece], source: str, family: Family) -> tuple[Block, ...]:
    """Raises LineError. The positions of `pieces` refer to `source`."""
    statements: list[Statement] = []
    for part in _split(pieces, family):
        if len(statements) == MOST_STATEMENTS:
            raise LineError(part[0].line, f"a job has at most {MOST_STATEMENTS} statements. Put them in a procedure.")
        tokens = _tokens(part)
        verb = PROGRAM if _starts_a_body(tokens, family) else _verb(tokens)
        text = source[part[0].start : part[-1].end]
        statements.append(
            Statement(number=len(statements), line=part[0].line, text=text, verb=verb, pieces=tuple(part))
        )
        check_statement(statements[-1], family, is_program=verb == PROGRAM)
    return tuple(_grouped(statements, family))


def why_not_one_transaction(blocks: Sequence[Block], options: Options, family: Family) -> str | None:
    """On PostgreSQL a script is one transaction, as under `psql -c`. This completes "It is not, because ..."."""
    if family != "postgresql":
        return "only PostgreSQL makes one of a script"
    if options.transaction is False or options.batches:
        return f"it has `{'batches: on' if options.batches else 'transaction: off'}`"
    for first, *_ in blocks:
        if first.verb in ("BEGIN", "START", *_ENDS_A_TRANSACTION):
            return f"it has a {first.verb} of its own, on line {first.line}"
        if _NOT_IN_A_TRANSACTION.match(" ".join(first.words)):
            return f"the {first.verb} on line {first.line} cannot be part of one"
    return None


def refuse_unclear_transaction(blocks: Sequence[Block], options: Options) -> None:
    """Raise LineError if `psql -c` and `psql -f` would keep different things of a script for PostgreSQL.

    Under `psql -c`, the statements outside a transaction become part of the next one. Under `psql -f`, each commits.
    """
    if options.transaction is False or options.batches:
        return
    outside: list[Statement] = []
    for first, *_ in blocks:
        if _NOT_IN_A_TRANSACTION.match(" ".join(first.words)):  # `psql -c` would refuse the script.
            return
        if first.verb not in ("BEGIN", "START", *_ENDS_A_TRANSACTION):
            outside += [first] if outside or first.verb not in ("SET", "RESET") else []
            continue
        if _could_differ(outside, first.verb):
            raise LineError(
                first.line,
                f"it is unclear whether this {first.verb} covers the statement on line {outside[0].line}, as it does "
                "under `psql -c`. If it should, put a BEGIN before that statement. If each statement is to commit by "
                "itself, add `-- transaction: off`.",
            )
        outside = []


def _could_differ(outside: Sequence[Statement], verb: str) -> bool:
    """Whether it matters if the statement with this `verb` covers those before it."""
    if verb in ("BEGIN", "START"):  # A failure further on would undo them too.
        return any(statement.verb in ("DELETE", "UPDATE", "MERGE", "TRUNCATE", "DROP") for statement in outside)
    return len(outside) > (1 if verb in ("COMMIT", "END") else 0)


def _split(pieces: list[Piece], family: Family) -> Iterator[list[Piece]]:
    """The body of a MySQL event is unwrapped, where it is only a list of statements."""
    for part in _between_semicolons(pieces, family):
        if (tokens := _tokens(part)) and _starts_a_body(tokens, family):
            inside = list(_between_semicolons(_inside_of_body(part), family))
            if not any(_is_control_flow(_tokens(each), family) for each in inside):
                yield from inside
                continue
        yield part


def _between_semicolons(pieces: list[Piece], family: Family) -> Iterator[list[Piece]]:
    """Cut at each semicolon that is not between a BEGIN and its END, and drop the comments at either end."""
    part: list[Piece] = []
    depth = 0
    for segment in _ending_in_semicolons(pieces):
        tokens = _tokens(segment)
        if depth or _may_have_a_body(tokens, family):
            depth = max(0, depth + _bodies_opened(tokens, before=";" if depth else ""))
        part += segment
        if not depth:
            yield from _trimmed(part[:-1] if part[-1].text == ";" else part, family)
            part = []
    if depth:
        first = _tokens(part)[0]
        raise LineError(first.line, "this BEGIN has no END. Add one, or write `BEGIN;` to start a transaction.")


def _ending_in_semicolons(pieces: list[Piece]) -> Iterator[list[Piece]]:
    ends = [index + 1 for index, piece in enumerate(pieces) if piece.text == ";"]
    return filter(None, (pieces[start:end] for start, end in pairwise([0, *ends, len(pieces)])))


def _trimmed(part: list[Piece], family: Family) -> Iterator[list[Piece]]:
    if sql := [index for index, piece in enumerate(part) if is_sql(piece, family)]:
        yield part[sql[0] : sql[-1] + 1]


def _tokens(part: list[Piece]) -> list[Piece]:
    return [piece for piece in part if not piece.is_comment]


def _starts_a_body(tokens: list[Piece], family: Family) -> bool:
    """`BEGIN` alone starts a transaction. A body may have a label, as in `tidy: BEGIN`."""
    words = [token.word for token in tokens[:3]]
    is_labelled = words[1:] == [":", "BEGIN"]
    return family == "mysql" and (is_labelled or (words[:1] == ["BEGIN"] and words[1:] not in ([], ["WORK"])))


def _may_have_a_body(tokens: list[Piece], family: Family) -> bool:
    opening = [token for token in tokens[:14] if token.text != ";"]
    return _starts_a_body(opening, family) or bool(created_program([token.word for token in opening]))


def _bodies_opened(tokens: list[Piece], *, before: str) -> int:
    """Count BEGINs less ENDs. Both may be columns too, but as keywords they precede and follow a statement."""
    words, depth = [before, *(token.word for token in tokens), "", ""], 0
    for last, word, after, then in zip(words, words[1:], words[2:], words[3:], strict=False):
        if word == "BEGIN" and last != ".":
            depth += not last or after.partition(" ")[0] in _AFTER_A_BEGIN or then == ":"
        elif word == "END" and last in (";", "BEGIN", "ATOMIC") and after not in _AFTER_AN_INNER_END:
            depth -= 1
    return depth


def _inside_of_body(part: list[Piece]) -> list[Piece]:
    words = [piece.word for piece in part]
    start, end = words.index("BEGIN") + 1, len(words) - 1 - words[::-1].index("END")
    if len(_tokens(part[end:])) > 2:  # the END, and perhaps a label
        raise LineError(part[end].line, "more SQL follows this END. Put a semicolon after the END.")
    return part[start + 2 if words[start : start + 2] == ["NOT", "ATOMIC"] else start : end]


def _is_control_flow(tokens: list[Piece], family: Family) -> bool:
    words = [token.word for token in tokens[:2]]
    return bool(words) and (words[0] in _PROGRAM_WORDS or words[1:] == [":"] or _starts_a_body(tokens, family))


def _verb(tokens: list[Piece]) -> str:
    """It is empty for a statement that is all inside a /*! comment."""
    words = [token.word.split()[0] for token in tokens if token.text != "("]
    if words[:1] != ["WITH"]:
        return words[0] if words else ""
    outer = (tokens[index].word for index in outermost(tokens))
    return next((word for word in outer if word in (*WRITING_VERBS, "SELECT")), "SELECT")


def _grouped(statements: list[Statement], family: Family) -> Iterator[Block]:
    block: list[Statement] = []
    is_open, autocommits = False, True
    for statement in statements:
        text, verb = " ".join(statement.words), statement.verb
        block.append(statement)
        if verb in ("ROLLBACK", "ABORT"):
            block = _rolled_back(block, savepoint=statement.words[-1] if " TO " in text else None)
        if family == "mysql" and (setting := _SETS_AUTOCOMMIT.match(text)):
            was_off, autocommits = not autocommits, setting[1] not in ("0", "OFF", "FALSE")
            is_open = is_open and not (was_off and autocommits)
        elif verb in _ENDS_A_TRANSACTION and " TO " not in text:
            is_open = is_open and " AND CHAIN" in text
        elif family == "mysql" and _COMMITS_ON_MYSQL.match(text):
            is_open = False
        elif verb == "RELEASE":  # on SQLite, a savepoint can be the transaction itself
            is_open = is_open and (block[0].verb, block[0].words[-1]) != ("SAVEPOINT", statement.words[-1])
        elif (
            verb == "BEGIN"
            or text.startswith("START TRANSACTION")
            or (verb == "SAVEPOINT" and family == "sqlite")
            or (not autocommits and verb not in ("SET", ""))
        ):
            is_open = True
        if not is_open:
            yield tuple(block)
            block = []
    if block:
        advice = "A client would roll it back at the end, and nothing of it would be kept. Add a COMMIT."
        raise LineError(block[0].line, f"the transaction that starts here is left open. {advice}")


def _rolled_back(block: list[Statement], savepoint: str | None) -> list[Statement]:
    """The block, with the statements marked that its last one undoes."""
    kept = [
        index
        for index, statement in enumerate(block)
        if statement.verb in ("BEGIN", "START", "COMMIT")
        or (statement.verb == "SAVEPOINT" and statement.words[-1] == savepoint)
    ]
    start = kept[-1] + 1 if kept else int(block[0].verb == "SAVEPOINT")
    return [
        replace(each, is_rolled_back=True) if start <= index < len(block) - 1 else each
        for index, each in enumerate(block)
    ]
