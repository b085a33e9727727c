"""Reads the file that RECRAWL_SQL_JOBS names. No problem quotes a statement: it may hold a secret."""

from collections.abc import Collection
from datetime import tzinfo
from pathlib import Path
from typing import get_args

from config.errors import MOST_PROBLEMS, SettingsError
from config.jobfiles.sql_script import Family, LineError, SqlJobFile
from config.textfile import read_text


def read_sql_jobs(path: Path, zone: tzinfo, family: Family | None, taken_names: Collection[str]) -> SqlJobFile:
    """Read the jobs. Without a family, it takes the dialect that finds the fewest problems."""
    try:
        text = read_text(path)
    except ValueError as error:
        raise SettingsError(f"RECRAWL_SQL_JOBS: {error}") from None

    # This import brings in sqlglot, whose 17 MB a daemon without SQL jobs does not need.
    from config.jobfiles.sql_sections import read_sections

    def described(notes: list[LineError]) -> list[str]:
        in_order = sorted(notes, key=lambda note: note.line)[:MOST_PROBLEMS]
        return [f"RECRAWL_SQL_JOBS: {path}, line {note.line}: {note}" for note in in_order]

    readings = [read_sections(text, zone, each, taken_names) for each in ([family] if family else get_args(Family))]
    reading = min(readings, key=lambda reading: len(reading.problems))
    if reading.problems:
        raise SettingsError("\n".join(described(reading.problems)))
    warnings = described(reading.warnings)
    if not reading.scripts:
        warnings.append(f"RECRAWL_SQL_JOBS: {path} holds no job.")
    return SqlJobFile(tuple(reading.scripts), tuple(warnings))
