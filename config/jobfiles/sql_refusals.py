"""What cannot be part of an SQL job, and the slips that come with text pasted from a crontab or a word processor."""

import re
import unicodedata

from config.jobfiles.sql_script import Family, LineError, Piece, Statement, outermost
from config.textfile import is_utf8

WRITING_VERBS = ("UPDATE", "DELETE", "INSERT", "REPLACE", "MERGE")
_OTHER_VERBS = """
    ABORT ALTER ANALYSE ANALYZE ATTACH BEGIN CACHE CALL CHECK CHECKPOINT CHECKSUM CLOSE CLUSTER COMMENT COMMIT COPY
    CREATE DEALLOCATE DECLARE DESC DESCRIBE DETACH DISCARD DO DROP END EXECUTE EXPLAIN FETCH FLUSH GRANT IMPORT KILL
    LOAD LOCK MOVE NOTIFY OPTIMIZE PRAGMA PREPARE PURGE REASSIGN REFRESH REINDEX RELEASE RENAME REPAIR RESET REVOKE
    ROLLBACK SAVEPOINT SELECT SET SHOW START STOP TABLE TRUNCATE UNLOCK VACUUM VALUES
"""
VERBS = frozenset([*WRITING_VERBS, *_OTHER_VERBS.split()])
_CLIENTS = ("MYSQL", "MARIADB", "PSQL", "SQLITE3")
_CLIENT_COMMANDS = (".", "DELIMITER", "SOURCE", "SYSTEM", "TEE", "CHARSET", "CONNECT", "EXIT", "QUIT")
ONLY_THE_CLIENT = "Remove it, or keep this job as a crontab line that calls the client: see RECRAWL_CRONTAB."
_PROGRAM_HEAD = re.compile(
    r"CREATE (?:OR REPLACE )?(?:DEFINER = (?:\S+ ){1,5}?)?(?:TEMP |TEMPORARY |AGGREGATE |CONSTRAINT )?"
    r"(TRIGGER|PROCEDURE|FUNCTION|EVENT) "
)
# Invisible characters, and the dashes and curly quotes that word processors put in place of plain ones.
_LOOK_ALIKES = ("Cf", "Cc", "Pd", "Pi", "Pf")


def check_statement(statement: Statement, family: Family, *, is_program: bool) -> None:
    """Raises LineError for what no server would take, or would take for something else than was meant."""
    for piece in statement.pieces:
        _check_characters(piece, family)
    if not (tokens := statement.tokens):
        return
    if not is_program:
        _check_verb(statement, family)
    _check_backslashes(tokens)
    check_brackets(tokens)
    _check_for_a_missing_semicolon(tokens)


def created_program(words: list[str]) -> str | None:
    """The kind of stored program that a statement creates, if any."""
    match = _PROGRAM_HEAD.match(" ".join(words[:14]))
    return match[1] if match else None


def warnings_on(statement: Statement) -> list[LineError]:
    """What is valid SQL, but probably not what was meant."""
    for piece in statement.pieces:
        if piece.text.startswith(("'", '"')) and re.search(r"\$\([a-z]|\$\{?[A-Z][A-Z_]+|`date ", piece.text):
            advice = "this string looks as if a shell should fill it in, but it is sent as it stands. Use SQL instead."
            return [LineError(piece.line, advice)]
    return []


def _check_characters(piece: Piece, family: Family) -> None:
    if "\0" in piece.text or not is_utf8(piece.text):
        raise LineError(piece.line, "it holds bytes that are not UTF-8 text. Save the file as UTF-8.")
    if piece.is_comment and family == "mysql" and re.match(r"--\S", piece.text):
        raise LineError(piece.line, "inside a statement, MySQL needs a space after the `--` of a comment. Add one.")
    if piece.is_comment or piece.is_string or piece.is_quoted_name or piece.text.isascii():
        return
    for character in piece.text:
        if not character.isascii() and unicodedata.category(character) in _LOOK_ALIKES:
            described = f"U+{ord(character):04X} ({unicodedata.name(character, 'a control character').lower()})"
            raise LineError(piece.line, f"the character {described} is not SQL. Retype it in a plain text editor.")


def _check_verb(statement: Statement, family: Family) -> None:
    verb, words = statement.verb, statement.words
    if verb == "COPY" and {"STDIN", "STDOUT"} & set(words):
        problem = f"this COPY exchanges its data with psql. {ONLY_THE_CLIENT}"
    elif verb == "LOAD" and "LOCAL" in words[:4]:
        problem = f"the client reads the file of a LOAD DATA LOCAL. {ONLY_THE_CLIENT}"
    elif family == "sqlite" and "REGEXP" in words:
        problem = f"REGEXP belongs to the sqlite3 program, and not to SQLite. {ONLY_THE_CLIENT}"
    elif created_program(words) == "EVENT":
        problem = "this would create an event at each run. Keep only what follows its DO."
    elif verb in VERBS or (verb == "USE" and family == "mysql"):
        return
    elif any(word in _CLIENTS for word in words[:20]):
        problem = "this is a shell command. Keep only the SQL, without the program and the quotes around it."
    elif verb in ("\\", *_CLIENT_COMMANDS):
        problem = f"this is a command of the client program, and not SQL. {ONLY_THE_CLIENT}"
    elif verb == "USE":
        problem = "RECRAWL_DATABASE_URL chooses the database. Remove this."
    elif verb in ("WHERE", "AND", "OR", "LIMIT", "ORDER"):
        problem = f"{verb} is cut off from its statement. Remove the semicolon or the header line before it."
    elif verb == "#":
        problem = "`#` does not start a comment in this database. Use `--`."
    else:
        found = verb[:20] if verb.isalpha() else "this"
        problem = f"no SQL statement starts with {found}. Correct it, or remove the semicolon before it."
    raise LineError(statement.line, problem)


def _is_writing_verb(tokens: list[Piece], index: int) -> bool:
    """The same words also appear in FOR UPDATE, ON DUPLICATE KEY UPDATE, and as functions."""
    following = tokens[index + 1].text if tokens[index + 1 :] else "("
    return (
        tokens[index].word in WRITING_VERBS
        and tokens[index - 1].word not in ("FOR", "KEY", ".")
        and following not in ("(", "=")
    )


def check_brackets(tokens: list[Piece]) -> None:
    opened = []
    for token in tokens:
        if token.text == "(":
            opened.append(token)
        elif token.text == ")" and not (opened and opened.pop()):
            raise LineError(token.line, "a bracket closes here that was never opened. Remove it, or add its partner.")
    if opened:
        raise LineError(opened[-1].line, "a bracket that opens here is never closed. Close it.")


def _check_for_a_missing_semicolon(tokens: list[Piece]) -> None:
    if tokens[0].word not in ("UPDATE", "DELETE"):
        return
    for index in outermost(tokens)[1:]:
        if tokens[index].word in ("UPDATE", "DELETE", "INSERT") and _is_writing_verb(tokens, index):
            raise LineError(
                tokens[index].line, "a second statement starts here. End the one before it with a semicolon."
            )


def _check_backslashes(tokens: list[Piece]) -> None:
    for token in tokens:
        if token.text == "\\":
            advice = "Remove what cron or the shell needed, and any command of the client, such as \\G."
            raise LineError(token.line, f"SQL has no backslash outside strings. {advice}")
    # Cron turns `\%` into `%`, while SQL reads it as a literal percent sign. One bare `%` shows that cron is not meant.
    with_percent = [token for token in tokens if "%" in token.text]
    if with_percent and not any(re.search(r"(?<!\\)%", token.text) for token in with_percent):
        raise LineError(
            with_percent[0].line,
            "`\\%` means `%` in a crontab, but not in SQL. If this comes from a crontab, write `%`. "
            "To match a percent sign itself, write LIKE '100!%' ESCAPE '!'.",
        )
