"""What a statement may do: to which tables, and to its session. It goes by the words, and errs on the safe side."""

import re
from collections.abc import Collection
from itertools import pairwise

from config.jobfiles.sql_refusals import WRITING_VERBS
from config.jobfiles.sql_script import Block, Statement
from jobs.db.catalogue import Catalogue
from jobs.db.footprint import ANY_TABLE, Footprint, Tracer, mentioned
from jobs.statements.text import Parts, Whole

_TRANSACTION_VERBS = ("BEGIN", "START", "COMMIT", "END", "ROLLBACK", "ABORT", "SAVEPOINT", "RELEASE")
_MAINTENANCE_VERBS = ("VACUUM", "ANALYZE", "ANALYSE", "REINDEX", "CLUSTER", "OPTIMIZE", "REPAIR", "CHECK", "REFRESH")
ROW_VERBS = (*WRITING_VERBS, "SELECT")
KEEP_EVERY_NAME = (*ROW_VERBS, *_TRANSACTION_VERBS, *_MAINTENANCE_VERBS, "TRUNCATE")  # later steps can be planned
_NEED_NO_SESSION = (*KEEP_EVERY_NAME, "CREATE", "DROP", "ALTER", "RENAME", "PURGE", "CHECKPOINT")
_SESSION_WORDS = re.compile(
    r"LAST_INSERT_(ROW)?ID|ROW_COUNT|FOUND_ROWS|(TOTAL_)?CHANGES|LASTVAL|CURRVAL|PREVIOUS|SET_CONFIG|GET_LOCK"
    r"|PG_\w*ADVISORY\w*|(PG_)?TEMP(ORARY)?|@|@@"
)


def users_functions(statement: Statement, catalogue: Catalogue) -> list[str]:
    """Those that the statement may call. On PostgreSQL that includes operators, and `row.name` for `name(row)`."""
    tokens = statement.tokens
    called = [token.text for token, following in pairwise(tokens) if following.text == "("]
    called += [token.text for before, token in pairwise(tokens) if before.text == "."]
    operators = "".join(token.text if not (token.is_string or token.text[0].isalnum()) else " " for token in tokens)
    return sorted(mentioned(catalogue.functions, " ".join([*called, operators])))


def footprint_of(
    statement: Statement, form: Parts | Whole, catalogue: Catalogue, declared_tables: Collection[str] | None
) -> Footprint:
    tracer = Tracer(catalogue, declared_tables)
    if isinstance(form, Whole):
        footprint = tracer.of_text(_code(statement))
        if statement.verb in _MAINTENANCE_VERBS and not footprint.uses:  # such as a VACUUM of the whole database
            return Footprint(uses=frozenset(declared_tables or [ANY_TABLE]))
        return footprint
    footprint = tracer.of_tables([form.table.casefold()], {form.verb.lower()})
    if form.doubts:
        footprint |= tracer.of_tables(mentioned(catalogue.tables, _code(statement)))
    return footprint | tracer.of_hidden_code() if users_functions(statement, catalogue) else footprint


def uses_session_state(statement: Statement) -> bool:
    """Whether it may leave something in the session for a later statement, or read what an earlier one has left."""
    return statement.verb not in _NEED_NO_SESSION or any(map(_SESSION_WORDS.fullmatch, statement.words))


def is_atomic(block: Block, footprint: Footprint, catalogue: Catalogue) -> bool:
    """Whether the block is one transaction that writes, so that our checkpoint can commit along with it."""
    lacking = catalogue.without_transactions
    if not lacking.isdisjoint(footprint.uses) or (lacking and footprint.runs_hidden_code):
        return False
    if any({"FAIL", "OUTFILE", "DUMPFILE", "CHAIN"}.intersection(statement.words) for statement in block):
        return False
    if len(block) == 1:
        return block[0].verb in WRITING_VERBS
    first, *inner, last = block
    is_plain_transaction = (
        first.verb in ("BEGIN", "START") and "ONLY" not in first.words and last.verb in ("COMMIT", "END")
    )
    return is_plain_transaction and all(each.verb in (*ROW_VERBS, "SAVEPOINT", "RELEASE", "ROLLBACK") for each in inner)


def _code(statement: Statement) -> str:
    """Without comments and strings, except where those hold SQL or a table's name."""
    kept = [statement.pieces[0].text]
    for before, piece in pairwise(statement.pieces):
        holds_code = statement.verb == "DO" or before.word in ("FROM", "UPDATE", "INTO", "JOIN", "TABLE")
        if piece.is_executable_comment or not (piece.is_comment or (piece.is_string and not holds_code)):
            kept.append(piece.text)
    return " ".join(kept)
