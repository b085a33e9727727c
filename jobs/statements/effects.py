"""What a statement may do: to which tables, and to its session. It goes by the words, and errs on the safe side."""

import re
from collections.abc import Collection
from itertools import pairwise

from config.jobfiles.sql_refusals import WRITING_VERBS
from config.jobfiles.sql_script import Block, Statement
from jobs.db.catalogue import Catalogue
from jobs.db.footprint import ANY_TABLE, Footprint, Tracer, events_of, mentioned
from jobs.statements.text import Parts, Unbatched

_TRANSACTION_VERBS = ("BEGIN", "START", "COMMIT", "END", "ROLLBACK", "ABORT", "SAVEPOINT", "RELEASE")
_MAINTENANCE_VERBS = ("VACUUM", "ANALYZE", "ANALYSE", "REINDEX", "CLUSTER", "OPTIMIZE", "REPAIR", "CHECK", "REFRESH")
_SESSION_VERBS = ("SET", "USE", "SHOW", "LOCK", "UNLOCK", "PRAGMA")
_WRITE_NO_ROW = {*_TRANSACTION_VERBS, *_MAINTENANCE_VERBS, *_SESSION_VERBS} - {"REFRESH"}
ROW_VERBS = (*WRITING_VERBS, "SELECT")
KEEP_EVERY_NAME = (*ROW_VERBS, *_TRANSACTION_VERBS, *_MAINTENANCE_VERBS, "TRUNCATE")  # later steps can be planned
_NEED_NO_SESSION = (*KEEP_EVERY_NAME, "CREATE", "DROP", "ALTER", "RENAME", "PURGE", "CHECKPOINT")
_SESSION_WORDS = re.compile(
    r"LAST_INSERT_(ROW)?ID|ROW_COUNT|FOUND_ROWS|(TOTAL_)?CHANGES|LASTVAL|CURRVAL|PREVIOUS|SET_CONFIG|GET_LOCK"
    r"|PG_\w*ADVISORY\w*|(PG_)?TEMP(ORARY)?|@|@@"
)


def users_functions(statement: Statement, catalogue: Catalogue) -> list[str]:
    """The user's functions that it may call. On PostgreSQL that includes operators, and `row.name` for `name(row)`."""
    tokens = statement.tokens
    called = [token.text for token, following in pairwise(tokens) if following.text == "("]
    called += [token.text for before, token in pairwise(tokens) if before.text == "."]
    operators = "".join(token.text if not (token.is_string or token.text[0].isalnum()) else " " for token in tokens)
    return sorted(mentioned(catalogue.functions, " ".join([*called, operators])))


def footprint_of(
    statement: Statement, form: Parts | Unbatched, catalogue: Catalogue, declared_tables: Collection[str] | None
) -> Footprint:
    tracer, code = Tracer(catalogue, declared_tables), _code(statement)
    calls_hidden_code = bool(users_functions(statement, catalogue))
    if isinstance(form, Unbatched):
        footprint = tracer.of_text(code)
        # Such as a VACUUM of the whole database, or DROP SCHEMA. CREATE reaches no table that it does not name.
        if statement.verb in (*_MAINTENANCE_VERBS, "DROP", "ALTER") and not footprint.tables:
            footprint = Footprint(frozenset(declared_tables or [ANY_TABLE]))
    else:
        footprint = tracer.of_tables([form.table.casefold()], {form.verb.lower()})
        footprint |= tracer.of_tables(mentioned(catalogue.tables, code)) if form.hazards else Footprint()
        footprint |= tracer.of_hidden_code() if calls_hidden_code else Footprint()
    return footprint | _by_its_own_verbs(statement, calls_hidden_code=calls_hidden_code)


def _by_its_own_verbs(statement: Statement, *, calls_hidden_code: bool) -> Footprint:
    verb, words = statement.verb, statement.words
    if verb not in ("DELETE", "TRUNCATE", "SELECT"):
        return Footprint(changes_rows=verb not in _WRITE_NO_ROW or calls_hidden_code)
    inner = events_of(" ".join(words)) if words[0] == "WITH" else set()
    exports = verb == "SELECT" and any(word == "INTO" and after != "@" for word, after in pairwise(words))
    return Footprint(
        deletes=verb != "SELECT" or "delete" in inner,
        changes_rows=bool(inner - {"delete"}) or exports or (verb == "SELECT" and calls_hidden_code),
    )


def uses_session_state(statement: Statement) -> bool:
    """Whether it may leave something in the session for a later statement, or read what an earlier one has left."""
    return statement.verb not in _NEED_NO_SESSION or any(map(_SESSION_WORDS.fullmatch, statement.words))


def is_atomic(block: Block, footprint: Footprint, catalogue: Catalogue) -> bool:
    """Whether the block is one transaction that writes, so that our checkpoint can commit along with it."""
    lacking = catalogue.without_transactions
    if not lacking.isdisjoint(footprint.tables) or (lacking and footprint.runs_hidden_code):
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
    """Its text without comments and strings, except where those hold SQL or a table's name."""
    kept = [statement.pieces[0].text]
    for before, piece in pairwise(statement.pieces):
        follows_a_keyword = before.word in ("FROM", "UPDATE", "INTO", "JOIN", "TABLE")
        holds_code = piece.is_string and (statement.verb == "DO" or follows_a_keyword)
        may_be_a_name = piece.text.startswith('"')  # as it is on MySQL under ANSI_QUOTES
        if piece.is_executable_comment or holds_code or may_be_a_name or not (piece.is_comment or piece.is_string):
            kept.append(piece.text)
    return " ".join(kept)
