"""Starts, edits and ends experiments, by appending commands for the learner."""

import getpass
import os
import time
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import EllipsisType
from typing import NamedTuple, Unpack

from msgspec.structs import replace

from stream.control import sources
from stream.control.history import replay
from stream.control.read import read_experiment, read_published, read_summed
from stream.errors import InputError, UnknownExperiment, suggest
from stream.experiment.catalog import Catalog
from stream.experiment.file import Experiment
from stream.experiment.revisions import (
    Action,
    Apply,
    Command,
    Definition,
    Delete,
    Ignore,
    Import,
    Relearn,
    Reset,
    Restore,
    Ship,
    carry_out,
    changes_only_names,
)
from stream.experiment.spans import Time, parse_span
from stream.kafka import topics
from stream.kafka.addressed import append
from stream.kafka.cluster import reach
from stream.kafka.election import has_learner
from stream.kafka.log import OFFSET_END, Log, key_of
from stream.kafka.settings import INPUT_PARTITIONS, Settings
from stream.records.commands import ANSWERS_KEY, Answer, Event, Queued, read_answers
from stream.records.pages import table_pages
from stream.records.trial_index import Address, key_of_record
from stream.records.trials import PERIOD_MS, Trials
from stream.records.withdrawals import Withdrawal, shipping_notes
from stream.tables.header import ColumnTitles

CONFIRM_SECONDS = 30.0  # without any answer
WORK_SECONDS = 120.0  # for relearning to end
MAX_EXPERIMENTS = 1_000  # in a group
MAX_TABLE_CELLS = 400_000_000  # distinct rows times columns
MAX_TABLE_ROWS = 20_000_000
MAX_REASON = 500


class Result(NamedTuple):
    name: str
    changes: list[str]
    state: str  # "unchanged", "dry run", "queued", "relearning" or "done"


class Admin:
    """Every method raises InputError, having changed nothing, or Unavailable. A `reason` is kept in the history."""

    def __init__(self, settings: Settings | None = None) -> None:
        self._settings = settings or Settings.resolve()
        self._cluster = reach(self._settings)

    def definitions(self) -> dict[str, Definition]:
        """Every experiment as it will be once the learners have run all commands."""
        return replay(self._settings).definitions

    def definition(self, name: str) -> Definition:
        known = self.definitions()
        _check_known(name, known)
        return known[name]

    def history(self, name: str) -> list[Event]:
        """Every command, and every step that the learner took by itself, oldest first."""
        history = replay(self._settings).history
        _check_known(name, history)
        return history[name]

    def apply(
        self,
        experiments: Sequence[Experiment],
        *,
        dry_run: bool = False,
        partitions: int = INPUT_PARTITIONS,
        reason: str = "",
    ) -> list[Result]:
        """Checks them all before it starts or changes any. Creates the topics that are missing."""
        _check_experiments(experiments)
        names, known, group = {each.name for each in experiments}, self.definitions(), self._settings.group
        published = read_published(self._settings) if names - known.keys() else {}
        planned = []
        for experiment in experiments:
            old = known.get(experiment.name)
            last = published[experiment.name][0].sequence if experiment.name in published else 0
            action = Apply(experiment, last, old is None or changes_only_names(old.experiment, experiment))
            command = _command(experiment.name, action, group, reason)
            planned.append((Queued(command), carry_out(command, old)[1]))
        if len(names.union(name for name, each in known.items() if each.group == group)) > MAX_EXPERIMENTS:
            raise InputError(f"--group: one holds {MAX_EXPERIMENTS:,} experiments; delete some, or use another group")
        if dry_run:
            topics.check(self._cluster)
            return [_unsent(queued.command, changes) for queued, changes in planned]
        topics.prepare(self._cluster, partitions)
        return self._send(planned)

    def ship(
        self,
        name: str,
        layout: Mapping[str, str] | Sequence[object] | EllipsisType | None = ...,
        *,
        by_context: bool = False,
        reason: str = "",
    ) -> Result:
        """Pins every worker to the layout, or to a list of rules that each have a context and a layout.

        With no layout it ships what the report advises, or with `by_context` the report's plan, and refuses if
        there is none. None goes back to learning. The changes say if a withdrawn variant is then served.
        """
        if layout is ...:
            from stream.control.advice import advised, live_report

            report = live_report(self._settings, read_experiment(self._settings, name))
            action, notes = advised(report, by_context=by_context)
        elif by_context:
            raise InputError("--by-context ships the report's own layouts, so it takes no layout and no --undo")
        else:
            action, notes = Ship.of(layout), []
        if action.layout and self.definition(name).experiment.guardrails:
            notes += shipping_notes(action, self._withdrawn(name))
        result = self._run(name, action, reason)
        return result._replace(changes=[*result.changes, *notes])

    def restore(self, name: str, slot: str, variant: str, *, reason: str = "") -> Result:
        """Brings back a variant that a guardrail withdrew. Only later trials can withdraw it again."""
        self.definition(name).experiment.check_choices({slot: variant}, "restore")
        if not any((each.slot, each.variant) == (slot, variant) for each in self._withdrawn(name)):
            return Result(name, [], "unchanged")
        return self._run(name, Restore(slot, variant), reason)

    def ignore(
        self, name: str, start: Time, end: Time, *, undo: bool = False, dry_run: bool = False, reason: str = ""
    ) -> Result:
        """Leaves out the trials dated from `start` until just before `end`, or takes them back."""
        return self._run(name, Ignore(parse_span(start, end), undo), reason, dry_run=dry_run)

    def relearn(self, name: str, trusting: tuple[Time, Time] | None = None, *, reason: str = "") -> Result:
        """Learns the stored trials again, which also takes back an experiment that was set aside.

        Trials in the span `trusting` that were taken to be unknown count after all.
        """
        return self._run(name, Relearn(trusting and parse_span(*trusting)), reason)

    def reset(self, name: str, *, reason: str = "") -> Result:
        return self._run(name, Reset(), reason)

    def delete(self, name: str, *, reason: str = "") -> Result:
        return self._run(name, Delete(), reason)

    def retire(self, source: str, *, keep_trials: bool = False, reason: str = "") -> None:
        """Stops waiting for a topic that `ingest` no longer reads.

        If it has unread records, the trials that those could have converted become unknown, unless `keep_trials`.
        """
        sources.retire(self._cluster, source, keep_trials=keep_trials, by=_account(), reason=_checked(reason))

    def warm_start(
        self,
        name: str,
        table: str | os.PathLike[str],
        *,
        dry_run: bool = False,
        reason: str = "",
        **titles: Unpack[ColumnTitles],
    ) -> Result:
        """Folds in a CSV table of a past test, unless it was folded in before. `titles` are as for `read_table`."""
        from stream.tables.table import read_table

        definition = self.definition(name)
        catalog, rows = definition.catalog, read_table(table, definition.catalog, **titles).without_arms()
        if len(rows) > (most := min(MAX_TABLE_ROWS, MAX_TABLE_CELLS // len(catalog.columns))):
            raise InputError(f"{table}: has {len(rows):,} distinct rows, and this page takes {most:,}; split it")
        action = rows.as_import(catalog)
        command = _command(name, action, definition.group, reason)
        # 0.1.0 dropped some tables' dates, so it knows those by their sums.
        undated = Trials.merged([replace(rows, time_ms=0 * rows.time_ms)]).as_import(catalog).digest
        if changes := [] if undated in definition.imported else carry_out(command, definition)[1]:
            self._check_not_counted(name, rows, table)
        if dry_run or not changes:
            return _unsent(command, changes)
        self._check_learner_can_read([Queued(command)])
        topics.prepare(self._cluster)
        return self._send([(Queued(command, self._store_table(name, action, rows)), changes)])[0]

    def _withdrawn(self, name: str) -> tuple[Withdrawal, ...]:
        _, snapshot = read_published(self._settings).get(name, (None, None))
        return snapshot.withdrawn if snapshot else ()

    def _check_not_counted(self, name: str, rows: Trials, table: object) -> None:
        _, snapshot = read_published(self._settings).get(name, (None, None))
        if snapshot is not None:
            recent = rows[rows.time_ms > snapshot.origin.started_ms - PERIOD_MS]
            if len(recent) and recent.shares_cells_with(read_summed(self._settings, snapshot)):
                raise InputError(f"{table}: has hours that {name!r} has already counted; is it its own export?")

    def _store_table(self, name: str, action: Import, rows: Trials) -> tuple[Address, ...]:
        """The pages mean nothing until a command names them, so an import that is cut short changes nothing."""
        pages = {Address.new(len(page.trials)): page for page in table_pages(rows, action.catalog.sizes, action.digest)}
        records = ((key_of_record(name, address.id), page.to_bytes()) for address, page in pages.items())
        offsets = append(self._settings, self._settings.trials, records)
        return tuple(replace(address, offset=offset) for address, offset in zip(pages, offsets, strict=True))

    def _run(self, name: str, action: Action, reason: str, *, dry_run: bool = False) -> Result:
        definition = self.definition(name)
        command = _command(name, action, definition.group, reason)
        changes = carry_out(command, definition)[1]
        return _unsent(command, changes) if dry_run else self._send([(Queued(command), changes)])[0]

    def _send(self, planned: list[tuple[Queued, list[str]]]) -> list[Result]:
        commands = [queued for queued, changes in planned if changes]
        answers = self._ask(commands) if commands else {}
        results = []
        for (command, *_), changes in planned:
            answer = answers.get(command.id)
            if answer is not None and answer.refusal:
                raise InputError(answer.refusal)
            state = "queued" if answer is None else "relearning" if answer.working else "done"
            results.append(Result(command.name, changes, state if changes else "unchanged"))
        return results

    def _check_learner_can_read(self, commands: list[Queued]) -> None:
        """A learner of 0.1.0 would skip a newer command for good. It is known by its snapshots."""
        group = commands[0].command.group
        if any(queued.version > 1 for queued in commands) and has_learner(self._cluster, group):
            snapshots = [snapshot for _, snapshot in read_published(self._settings).values() if snapshot]
            own = [snapshot for snapshot in snapshots if snapshot.origin.group == group]
            if own and max(own, key=lambda snapshot: snapshot.origin.published_ms).trials is None:
                raise InputError(f"the learner of group {group!r} is 0.1.0, which cannot do this; upgrade it first")

    def _ask(self, commands: list[Queued]) -> dict[str, Answer]:
        """Appends them, and waits for the answers if their group has a learner."""
        self._check_learner_can_read(commands)
        settings = self._settings.in_group(commands[0].command.group)
        records = {queued.command.id: queued.to_bytes() for queued in commands}
        if not has_learner(self._cluster, settings.group):
            append(settings, settings.commands, records.items())
            return {}
        answers: dict[str, Answer] = {}
        with Log(settings, settings.checkpoints, OFFSET_END) as log:
            list(log.to_end())  # pins down where the end is, so that no answer is missed
            append(settings, settings.commands, records.items())
            deadline = time.monotonic() + CONFIRM_SECONDS
            while time.monotonic() < deadline and not _all_done(answers, len(records)):
                for message in log.more(0.05):
                    if key_of(message) == ANSWERS_KEY:
                        own = {id: answer for id, answer in read_answers(message.value()).items() if id in records}
                        answers |= own
                        deadline = time.monotonic() + WORK_SECONDS if own else deadline
                if not _all_done(answers, len(records)) and not has_learner(self._cluster, settings.group):
                    break  # it had died, and was still listed
        return answers


def _all_done(answers: dict[str, Answer], expected: int) -> bool:
    return sum(not answer.working for answer in answers.values()) == expected


def _command(name: str, action: Action, group: str, reason: str) -> Command:
    return Command(name, action, uuid.uuid4().hex, group, _account(), _checked(reason))


def _checked(reason: str) -> str:
    if len(reason) > MAX_REASON:
        raise InputError(f"--reason: has {len(reason):,} characters; keep to {MAX_REASON}")
    return reason


def _account() -> str:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return getpass.getuser()[:100]
    return "unknown"


def _unsent(command: Command, changes: list[str]) -> Result:
    return Result(command.name, changes, "dry run" if changes else "unchanged")


def _check_known(name: str, known: Mapping[str, object]) -> None:
    if name not in known:
        hint = suggest(name, known) if known else "start it with `mvt-stream apply`"
        raise UnknownExperiment(f"no experiment is called {name!r}; {hint}")


def _check_experiments(experiments: Sequence[Experiment]) -> None:
    from stream.decide.search import Search
    from stream.experiment.features import Features

    for name, copies in Counter(experiment.name for experiment in experiments).most_common(1):
        if copies > 1:
            raise InputError(f"name: {name!r} is given twice; each experiment needs its own")
    for experiment in experiments:
        if experiment.forbid:
            Search.of(experiment, Features(Catalog.of(experiment), False))  # raises if no layout is left
