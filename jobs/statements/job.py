"""An SQL job: a script of the user's, as cron ran it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from config.jobfiles.sql_script import Script, Statement
from config.wording import counted
from jobs.db.database import Database
from jobs.db.footprint import ANY_TABLE, Footprint
from jobs.errors import DeletesHeld
from jobs.result import START, Finding, Run, TryResult
from jobs.run.context import RunContext
from jobs.run.job import Job
from jobs.statements.batchable import Batched, assumed
from jobs.statements.execution import Execution, refuse_if_in_doubt
from jobs.statements.plan import PlannedBlock, Planner
from jobs.statements.text import DROP_THE_LIMIT, Unbatched
from jobs.sweep.change import Change
from jobs.sweep.loop import sweep
from jobs.sweep.throttle import Throttles


class SqlJob(Job):
    def __init__(
        self,
        script: Script,
        path: Path | None,
        database: Database,
        throttles: Throttles,
        find_held: Callable[[Footprint], Change | None],
        masker: Callable[[], Callable[[str], str]],
    ) -> None:
        """`find_held` gives the skipped URLs, if a job may reach them and a rule or a cooldown can hold some."""
        self._find_held, self._masker = find_held, masker
        self.name, self.schedule, self.fingerprint = script.name, script.schedule, script.digest
        self.options = script.options
        self._script, self._path, self._database, self._throttles = script, path, database, throttles

    def footprint(self) -> Footprint:
        return self._planner().footprint

    def preflight(self) -> None:
        planner = self._planner()
        planner.vet()
        planner.plan()

    def findings(self, now: datetime) -> Iterator[Finding]:
        planner = self._planner()
        unplanned = planner.vet()
        yield from self._findings_on_modes(planner.plan())
        if danger := self._danger_to_held_urls(planner):
            yield Finding("warning", self.name, f"A run would be left out now. {danger}")
        elif self._urls_to_spare(planner):
            yield Finding("ok", self.name, "It only deletes, so a run is left out if it could delete a skipped URL.")
        if (held := self._find_held(planner.footprint)) and planner.writes_like(held):
            advice = "To give some hosts or errors other waits, write a rule in RECRAWL_RETRY_RULES instead."
            yield Finding(
                "warning", self.name, f"It sets URLs' statuses, and obeys no rule, pause or cooldown. {advice}"
            )
        if unplanned:
            yield Finding("warning", self.name, self._could_not_plan(unplanned))
        if names := ", ".join(f"`{name}`" for name in planner.unknown_tables):
            yield Finding(
                "warning", self.name, f"Its `tables` option is ignored, because this account sees no {names}."
            )
        elif ANY_TABLE in planner.footprint.tables:
            advice = "To let jobs on other tables run beside it, name its tables: `-- tables: a, b`."
            yield Finding(
                "warning", self.name, f"recrawl cannot see which tables it uses, so it counts as using all. {advice}"
            )

    def run(self, ctx: RunContext) -> TryResult:
        refuse_if_in_doubt(ctx.checkpoint.steps)
        planner, position = self._planner(), ctx.checkpoint.position
        if position == START:
            planner.vet()
        if danger := self._danger_to_held_urls(planner):
            raise DeletesHeld(f"It was left out. {danger}")
        blocks = planner.plan(position)
        report = Execution(ctx, self._script, self._database, self._throttles, self._masker()).run(blocks)
        has_a_limit = any(isinstance(block.mode, Unbatched) and block.mode.remedy == DROP_THE_LIMIT for block in blocks)
        return replace(report, remarks=(f"It has a LIMIT. {DROP_THE_LIMIT}",)) if has_a_limit else report

    def dry_run(self, ctx: RunContext) -> TryResult:
        """It counts rows only where reading them can set nothing off, and no earlier step would have changed them."""
        planner = self._planner()
        unplanned, (first, *others) = planner.vet(), planner.plan()
        if isinstance(first.mode, Batched) and first.mode.is_safe_to_count and not others:
            return sweep(ctx, self._throttles, first.mode.change)
        planned = self._could_not_plan(unplanned) if unplanned else "The server has planned it."
        why = f", because {first.mode.reason}" if isinstance(first.mode, Unbatched) and not others else ""
        how = f"It would run whole{why}, so its" if why else "Its"
        return TryResult(remarks=(planned, f"{how} rows cannot be counted."))

    def summary(self, run: Run) -> list[str]:
        if run.dry_run and run.last_try.remarks:
            return list(run.last_try.remarks)
        # MySQL's client counts only the rows whose values differ afterwards. We count all that an UPDATE matched.
        has_update = any(statement.verb == "UPDATE" for statement in self._script.statements)
        verb = "matched" if has_update and self._database.url.family == "mysql" else "changed"
        rows = f"{counted(run.counts.rows_affected, 'row')} {'would be ' if run.dry_run else ''}{verb}."
        return [rows, *run.last_try.remarks]

    def _urls_to_spare(self, planner: Planner) -> Change | None:
        footprint = planner.footprint
        return self._find_held(footprint) if footprint.is_cleanup and not self.options.deletes_held else None

    def _danger_to_held_urls(self, planner: Planner) -> str | None:
        held = self._urls_to_spare(planner)
        if not (why := held and planner.why_it_may_delete(held)):
            return None
        return (
            f"It could delete skipped URLs that a rule, a cooldown or a pause has held for a later try, because {why}. "
            "If it is meant to, give it `-- deletes-held: on`."
        )

    def _planner(self) -> Planner:
        return Planner(self._script, self._database, f"RECRAWL_SQL_JOBS: {self._path}")

    def _findings_on_modes(self, blocks: Sequence[PlannedBlock]) -> Iterator[Finding]:
        if len(self._script.statements) > 1:
            steps = counted(len(self._script.statements), "step")
            why_not = self._script.why_not_one_transaction
            how = f", not as one transaction, because {why_not}" if why_not else ", as one transaction"
            how = how if self._database.url.family == "postgresql" else ""
            yield Finding("ok", self.name, f"Its {steps} run in order{how}.")
        for block in blocks:
            statement, mode = block.statements[0], block.mode
            subject = (
                "It" if len(self._script.statements) == 1 else f"Step {statement.number + 1} (line {statement.line})"
            )
            if isinstance(mode, Batched):
                how = f"{subject} runs in batches, in the order of ({', '.join(mode.change.key.names)})"
                why = (
                    f", as `batches: on` asks. {assumed(mode.hazards)}"
                    if mode.hazards
                    else ": no row depends on another."
                )
                yield Finding("ok", self.name, how + why)
            elif subject == "It" or statement.verb in ("UPDATE", "DELETE"):
                locks = "It holds its locks until it ends, as it did under cron."
                yield Finding(
                    "warning", self.name, f"{subject} runs whole, because {mode.reason}. {locks} {mode.remedy}".rstrip()
                )

    def _could_not_plan(self, statements: Sequence[Statement]) -> str:
        steps = ", ".join(f"{statement.number + 1} (line {statement.line})" for statement in statements)
        which = "it" if len(self._script.statements) == 1 else f"step{'s' * (len(statements) > 1)} {steps}"
        return f"The server could not plan {which} without running something, so a mistake there shows only in a run."
