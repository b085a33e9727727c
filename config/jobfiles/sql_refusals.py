"""What cannot be an SQL job, and the slips that come with text pasted from a crontab or a word processor."""

import re
import unicodedata

from config.jobfiles.sql_script import Family, LineError
from config.jobfiles.sql_tokens import Piece
from config.textfile import is_utf8
from jobs.statements.text import outermost

WRITING_VERBS = ("UPDATE", "DELETE", "INSERT", "REPLACE", "MERGE")
_USE_CRONTAB = "SQL that needs it can run as a crontab job: see RECRAWL_CRONTAB."
_OTHER_SQL = "Other SQL can run as a crontab job: see RECRAWL_CRONTAB."
_CLIENTS = ("MYSQL", "MARIADB", "PSQL", "SQLITE3")
_TRANSACTION_WORDS = ("BEGIN", "START", "COMMIT", "END", "ROLLBACK", "SAVEPOINT", "RELEASE", "LOCK", "UNLOCK")
# Invisible characters, and the dashes and curly quotes that word processors put in place of plain ones.
_LOOK_ALIKES = ("Cf", "Cc", "Pd", "Pi", "Pf")


def check_statement(pieces: list[Piece], family: Family) -> None:
    """Raises LineError unless the pieces are one statement that changes rows."""
    tokens = [piece for piece in pieces if not piece.is_comment]
    for piece in pieces:
        _check_characters(piece, family)
    if pieces[0].is_comment:
        raise LineError(pieces[0].line, "the server would run the text of this /*! comment. Remove the comment.")
    _check_verb(tokens)
    _check_brackets(tokens)
    _check_for_a_second_verb(tokens)
    _check_backslashes(tokens)


def doubts(pieces: list[Piece]) -> list[LineError]:
    """What is valid SQL, but probably not what was meant."""
    for piece in pieces:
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


def _check_verb(tokens: list[Piece]) -> None:
    verb = tokens[0].word.split()[0]
    if verb in WRITING_VERBS or (verb == "WITH" and any(_is_writing_verb(tokens, n) for n in range(1, len(tokens)))):
        return
    if any(token.word in _CLIENTS for token in tokens[:20]):
        problem = "this is a shell command. Keep only the SQL statement, without the program and the quotes around it."
    elif verb in ("USE", "\\"):
        problem = "RECRAWL_DATABASE_URL chooses the database, and a client's own commands do not work. Remove this."
    elif verb in _TRANSACTION_WORDS:
        problem = f"recrawl handles transactions and locks itself, so remove {verb}. {_USE_CRONTAB}"
    elif verb == "SET":
        problem = f"a job is one statement, so it cannot start with SET. Remove that. {_USE_CRONTAB}"
    elif verb in ("WHERE", "AND", "OR", "LIMIT", "ORDER"):
        problem = f"{verb} is cut off from its statement. Remove the semicolon or the header line before it."
    elif verb == "#":
        problem = "`#` does not start a comment in this database. Use `--`."
    else:
        found = f"not with {verb[:20]}" if verb.isalpha() else "and this does not"
        problem = f"an SQL job starts with UPDATE, DELETE, INSERT, REPLACE or MERGE, {found}. {_OTHER_SQL}"
    raise LineError(tokens[0].line, problem)


def _is_writing_verb(tokens: list[Piece], index: int) -> bool:
    """The same words also appear in FOR UPDATE, ON DUPLICATE KEY UPDATE, and as functions."""
    following = tokens[index + 1].text if tokens[index + 1 :] else "("
    return (
        tokens[index].word in WRITING_VERBS
        and tokens[index - 1].word not in ("FOR", "KEY", ".")
        and following not in ("(", "=")
    )


def _check_brackets(tokens: list[Piece]) -> None:
    opened = []
    for token in tokens:
        if token.text == "(":
            opened.append(token)
        elif token.text == ")" and not (opened and opened.pop()):
            raise LineError(token.line, "a bracket closes here that was never opened. Remove it, or add its partner.")
    if opened:
        raise LineError(opened[-1].line, "a bracket that opens here is never closed. Close it.")


def _check_for_a_second_verb(tokens: list[Piece]) -> None:
    if tokens[0].word not in ("UPDATE", "DELETE"):
        return
    for index in outermost(tokens)[1:]:
        if tokens[index].word in ("UPDATE", "DELETE", "INSERT") and _is_writing_verb(tokens, index):
            raise second_statement(tokens[index])


def second_statement(first_piece: Piece) -> LineError:
    advice = "Give it its own `-- name:` and `-- schedule:` lines."
    return LineError(first_piece.line, f"a second statement starts here, but a job is one statement. {advice}")


def _check_backslashes(tokens: list[Piece]) -> None:
    for token in tokens:
        if token.text == "\\":
            raise LineError(token.line, "SQL has no backslash outside strings. Remove what cron or the shell needed.")
    # Cron turns `\%` into `%`, while SQL reads it as a literal percent sign. One bare `%` shows that cron is not meant.
    with_percent = [token for token in tokens if "%" in token.text]
    if with_percent and not any(re.search(r"(?<!\\)%", token.text) for token in with_percent):
        raise LineError(
            with_percent[0].line,
            "`\\%` means `%` in a crontab, but not in SQL. If this comes from a crontab, write `%`. "
            "To match a percent sign itself, write LIKE '100!%' ESCAPE '!'.",
        )
