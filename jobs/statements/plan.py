"""How each part of a script is to run. It is worked out anew for each run, as the tables may have changed."""

from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, partial, reduce
from operator import or_

from config.jobfiles.sql_blocks import PROGRAM
from config.jobfiles.sql_script import Block, Script, Statement
from jobs.db.catalogue import read_catalogue
from jobs.db.database import Database, retry_on_lock
from jobs.db.footprint import Footprint, Tracer
from jobs.errors import (
    Contention,
    DatabaseError,
    Denied,
    LoginRefused,
    MappingError,
    NotResumed,
    ReadOnly,
    TooSlow,
    Unreachable,
)
from jobs.result import START, Position
from jobs.statements import effects, vetting
from jobs.statements.batchable import Batched, choose_mode
from jobs.statements.text import Parts, Unbatched, judge
from jobs.sweep.change import Change, Update

_IN_A_SCRIPT = Unbatched(
    "the job has several statements",
    "With `-- batches: on`, each UPDATE or DELETE of one table runs in batches. That assumes that no row is lost if "
    "it changes between two steps.",
)


class Recovery(Enum):
    """What becomes of a run that is cut off in a block."""

    RETRY = auto()  # The block commits along with its checkpoint, and the run goes on there.
    FAIL = auto()  # It commits along with its checkpoint, but the earlier steps are too old to go on from.
    IN_DOUBT = auto()  # It is noted before it is sent, and is never sent again.


@dataclass(frozen=True)
class PlannedBlock:
    statements: Block
    mode: Batched | Unbatched
    recovery: Recovery
    only_reads: bool


class Planner:
    def __init__(self, script: Script, database: Database, place: str) -> None:
        """`place` names the file, for messages."""
        self._script, self._database, self._place = script, database, place
        self._forms = [judge(statement, database.url.family) for statement in script.statements]
        words = {token.text.strip("`").casefold() for statement in script.statements for token in statement.tokens}
        self._catalogue = read_catalogue(database, words)
        named = script.options.tables
        self.unknown_tables = [name for name in named or () if name not in self._catalogue.tables]
        self._declared = None if self.unknown_tables else named  # a slip must not take the job out of the order
        self._footprints = [
            effects.footprint_of(statement, form, self._catalogue, self._declared)
            for statement, form in zip(script.statements, self._forms, strict=True)
        ]

    @property
    def footprint(self) -> Footprint:
        return reduce(or_, self._footprints, Tracer(self._catalogue).of_tables(self._declared or ()))

    def why_it_may_delete(self, held: Change) -> str | None:
        """Complete "This clean-up could delete skipped URLs, because ...". `held` finds those."""
        name = held.table.name.casefold()
        for statement, form, footprint in zip(self._script.statements, self._forms, self._footprints, strict=True):
            if not (footprint.deletes and footprint.overlaps(Footprint(frozenset([name])))):
                continue
            where = f"the statement on line {statement.line}"
            if isinstance(form, Parts) and form.table.casefold() != name:
                reached = Tracer(self._catalogue, self._declared).of_tables([form.table.casefold()], {"delete"})
                if not reached.overlaps(Footprint(frozenset([name]))):
                    continue  # It only reads the URL table.
            elif isinstance(form, Parts) and not (self._calls_hidden_code(statement) or self._shares_state):
                if retry_on_lock(partial(vetting.matches_a_row, held, form)):
                    return f"{where} matches some"
                continue
            return f"{where} has no condition that recrawl can try on `{held.table.name}`"
        return None

    def writes_like(self, release: Change) -> bool:
        """Whether a statement assigns the column that a release does."""
        assert isinstance(release.write, Update)
        ours = {(release.table.name.casefold(), column.casefold()) for column in release.write.values}
        updates = (form for form in self._forms if isinstance(form, Parts))
        return any(
            (each.table.casefold(), name.casefold()) in ours for each in updates for name in each.assigned_columns
        )

    def vet(self) -> list[Statement]:
        """Raise what the server objects to. Returns the statements that it could not plan. Nothing is executed."""
        unplanned, names_are_known, has_charset = [], True, False
        for statement in self._script.statements:
            footprint = self._footprints[statement.number]
            has_charset |= statement.verb in ("SET", "") and any(
                word in statement.text.upper() for word in ("NAMES", "CHAR")
            )
            try:
                self._refuse_program_on_mysql(statement)
                if not has_charset:
                    vetting.refuse_ambiguous_text(self._database, statement, footprint.tables)
                if not self._explain_succeeds(statement, is_binding=names_are_known):
                    unplanned.append(statement)
            except (Unreachable, TooSlow, Contention, LoginRefused):
                raise
            except Denied as error:
                raise Denied(f"{self._place_of(statement)}: {error.cause}", error.remedy) from None
            except MappingError as error:
                raise MappingError(f"{self._place_of(statement)}: {error}") from None
            except DatabaseError as error:
                remedy = vetting.remedy_for(error) or "Correct the statement."
                raise MappingError(f"{self._place_of(statement)}: {error.cause} {remedy}") from None
            creates_a_table = statement.verb == "SELECT" and "INTO" in statement.words
            names_are_known &= statement.verb in effects.KEEP_EVERY_NAME and not creates_a_table
            names_are_known &= not (self._calls_hidden_code(statement) or "SET_CONFIG" in statement.words)
        return unplanned

    def plan(self, position: Position = START) -> list[PlannedBlock]:
        """The blocks that are still to run. Raises NotResumed if a run must not go on at this position."""
        script = self._script
        blocks = [block for block in script.blocks if block[-1].number >= position.step]
        if blocks and position.step and not self._is_resumable():
            raise NotResumed(
                f"It was cut off after step {position.step}. The rest is not run, because the rows or the session "
                "may have changed since. The job waits for its next time."
            )
        # A statement that has begun in batches must end in them, whatever has changed since.
        modes = [
            self._mode(block, has_begun=bool(position.cursor) and block[0].number == position.step) for block in blocks
        ]
        if script.options.batches and position == START:
            self._refuse_if_none_is_batched(modes)
        return list(map(PlannedBlock, blocks, modes, map(self._recovery, blocks), map(self._only_reads, blocks)))

    def _only_reads(self, block: Block) -> bool:
        footprint = self._footprints[block[0].number]
        return [each.verb for each in block] == ["SELECT"] and not (footprint.changes_rows or footprint.deletes)

    def _recovery(self, block: Block) -> Recovery:
        if self._script.needs_our_transaction:  # A SET could keep us from writing the checkpoint.
            is_atomic = not any(each.verb in ("SET", "RESET") or "SET_CONFIG" in each.words for each in block)
        else:
            footprint = reduce(or_, (self._footprints[statement.number] for statement in block))
            is_atomic = effects.is_atomic(block, footprint, self._catalogue) and not self._has_a_session()
        if not is_atomic:
            return Recovery.IN_DOUBT
        return Recovery.RETRY if block[0].number == 0 or self._is_resumable() else Recovery.FAIL

    def _explain_succeeds(self, statement: Statement, *, is_binding: bool) -> bool:
        """The server's objection is not binding if an earlier statement may create a table or change a setting."""
        if statement.verb not in effects.ROW_VERBS:
            return statement.verb in ("BEGIN", "START", "COMMIT", "END")  # there is nothing to plan
        if self._calls_hidden_code(statement):
            return False
        try:
            with suppress(ReadOnly):  # MySQL plans no write on a replica, where a dry run can still count
                retry_on_lock(partial(vetting.ask_for_a_plan, self._database, statement.text), self._database.timeout)
        except DatabaseError as error:
            if is_binding or isinstance(error, Unreachable | TooSlow | Contention):
                raise
            return False
        return True

    def _calls_hidden_code(self, statement: Statement) -> bool:
        """Itself, or through a view. A trigger does not count: planning fires none."""
        through_views = Tracer(self._catalogue).of_tables(self._footprints[statement.number].tables).runs_hidden_code
        return through_views or bool(effects.users_functions(statement, self._catalogue))

    def _refuse_program_on_mysql(self, statement: Statement) -> None:
        if statement.verb == PROGRAM and not getattr(self._database.engine.dialect, "is_mariadb", False):
            raise MappingError(
                "MySQL runs variables, conditions and loops only inside a stored program. "
                "Put this body in a procedure, and CALL that here."
            )

    def _mode(self, block: Block, *, has_begun: bool) -> Batched | Unbatched:
        statement, option = block[0], self._script.options.batches
        form = self._forms[statement.number]
        if len(block) > 1:
            return _IN_A_SCRIPT if self._script.needs_our_transaction else Unbatched("it is inside a transaction")
        if isinstance(form, Unbatched):
            return form
        if not (has_begun or option):
            if option is False:
                return Unbatched("it has `batches: off`")
            if len(self._script.blocks) > 1:
                return _IN_A_SCRIPT
        if not has_begun and self._has_a_session():
            return Unbatched("the script depends on the state of its session, which batches do not share")
        return self._mode_on_its_table(statement, form, is_asked_for=has_begun or bool(option))

    def _mode_on_its_table(self, statement: Statement, parts: Parts, *, is_asked_for: bool) -> Batched | Unbatched:
        functions = effects.users_functions(statement, self._catalogue)
        choose = partial(choose_mode, self._database, self._catalogue, parts, functions, is_asked_for=is_asked_for)
        try:
            return retry_on_lock(choose, self._database.timeout)
        except Denied as error:
            raise Denied(f"{self._place_of(statement)}: {error.cause}", error.remedy) from None

    def _refuse_if_none_is_batched(self, modes: list[Batched | Unbatched]) -> None:
        pairs = zip(self._script.blocks, modes, strict=True)
        whole = [(block[0], mode) for block, mode in pairs if isinstance(mode, Unbatched)]
        if len(whole) == len(modes):
            statement, mode = next((pair for pair in whole if pair[0].verb in ("UPDATE", "DELETE")), whole[0])
            advice = f"Remove that option. {mode.remedy}".rstrip()
            raise MappingError(f"{self._place_of(statement)}: it has `batches: on`, but {mode.reason}. {advice}")

    def _has_a_session(self) -> bool:
        return len(self._script.blocks) > 1 and self._shares_state

    @cached_property
    def _shares_state(self) -> bool:
        """Whether its steps may share state. A procedure or a function may, unless the user has asked for batches."""
        statements = self._script.statements
        if self._script.options.batches:
            return any(effects.uses_session_state(each) for each in statements if each.verb not in ("CALL", "DO"))
        return any(effects.uses_session_state(each) or self._calls_hidden_code(each) for each in statements)

    def _is_resumable(self) -> bool:
        return bool(self._script.options.batches) and not self._has_a_session()

    def _place_of(self, statement: Statement) -> str:
        return f"{self._place}, line {statement.line} ({self._script.name})"
