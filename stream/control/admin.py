"""Starts, edits, steers and ends experiments, by appending commands."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from types import EllipsisType
from typing import NamedTuple, Unpack

from stream.control import sources
from stream.control.history import History
from stream.control.planning import Options, author, check_known, checked_reason, plan
from stream.control.read import published_snapshot, read_experiment, read_published
from stream.control.sending import CommandSender, Planned, Result
from stream.errors import InputError
from stream.experiment.actions import (
    Action,
    Apply,
    Delete,
    Ignore,
    Pause,
    Relearn,
    Reset,
    Restore,
    Resume,
    SetShare,
    Ship,
    Withdraw,
)
from stream.experiment.edits import changes_only_names
from stream.experiment.file import Experiment
from stream.experiment.revisions import Definition, State
from stream.experiment.spans import Time, parse_span
from stream.kafka import topics
from stream.kafka.cluster import reach
from stream.kafka.election import has_learner
from stream.kafka.settings import INPUT_PARTITIONS, Settings
from stream.records.command_log import ReplayedCommands
from stream.records.commands import HistoryLine
from stream.records.reactions import Reactions
from stream.records.snapshot import Snapshot
from stream.records.withdrawals import Withdrawal, all_withdrawn, is_restorable, shipping_notes
from stream.tables.header import ColumnTitles

__all__ = ["Admin", "Options", "Result", "Standing"]

MAX_EXPERIMENTS = 1_000  # in a group


class Standing(NamedTuple):
    definition: Definition  # once its learner has run every command
    version: int
    learner_running: bool  # one that died in the last few seconds may still count
    history: Sequence[HistoryLine] = ()  # as `Admin.history` gives it

    @property
    def state(self) -> State:
        return self.definition.state

    def is_ahead_of(self, snapshot: Snapshot) -> bool:
        """Whether some of its commands were still waiting for the learner when this was published."""
        return snapshot.commands_read is not None and self.version > snapshot.commands_read.offset


class Admin:
    """Every method raises InputError, having changed nothing, or Unavailable. Threads may share one."""

    def __init__(self, settings: Settings | None = None) -> None:
        self._settings = settings or Settings.resolve()
        self._cluster = reach(self._settings)
        self._history = History(self._cluster)
        self._sender = CommandSender(self._cluster, self._history)

    def definitions(self) -> dict[str, Definition]:
        """Every experiment as it will be once the learners have run all commands."""
        return {name: each.definition for name, each in self._history.experiments().items() if each.definition}

    def definition(self, name: str) -> Definition:
        known = self.definitions()
        check_known(name, known)
        return known[name]

    def standings(self) -> dict[str, Standing]:
        """Cheap enough to ask every second: it reads only new commands, and no snapshot."""
        known = [(each.definition, each) for each in self._history.experiments().values() if each.definition]
        running = {group: has_learner(self._cluster, group) for group in {own.group for own, _ in known}}
        return {
            own.experiment.name: Standing(own, each.version, running[own.group], tuple(each.history))
            for own, each in known
        }

    def standing(self, name: str) -> Standing:
        known = self.standings()
        check_known(name, known)
        return known[name]

    def as_served(self, snapshot: Snapshot) -> Snapshot | None:
        """What workers make of a snapshot, by the commands that earlier calls have read. None if it was deleted."""
        return self._history.as_served(snapshot)

    def version(self, name: str) -> int:
        """To pass as `if_version`. It rises with each command, and is 0 if there never was such an experiment."""
        return self._history.experiments().get(name, ReplayedCommands()).version

    def history(self, name: str) -> list[HistoryLine]:
        """Every command, and every step that the learner took by itself, oldest first."""
        known = self._history.experiments()
        check_known(name, known)
        return list(known[name].history)

    def apply(
        self, experiments: Sequence[Experiment], *, partitions: int = INPUT_PARTITIONS, **options: Unpack[Options]
    ) -> list[Result]:
        """Checks them all before it starts or changes any. Creates the topics that are missing."""
        for name, copies in Counter(experiment.name for experiment in experiments).most_common(1):
            if copies > 1:
                raise InputError(f"name: {name!r} is given twice; each experiment needs its own")
        if options.get("if_version") is not None and len(experiments) > 1:
            raise InputError("if_version: is one experiment's; apply them one at a time")
        names, known, group = {each.name for each in experiments}, self._history.experiments(), self._settings.group
        running = {name: each.definition for name, each in known.items() if each.definition}
        published = read_published(self._settings) if names - running.keys() else {}
        planned = []
        for experiment in experiments:
            name, old = experiment.name, running.get(experiment.name)
            last = published[name][0].sequence if name in published else 0
            action = Apply(experiment, last, old is None or changes_only_names(old.experiment, experiment))
            planned.append(plan(name, action, group, known.get(name, ReplayedCommands()), options))
        if len(names.union(name for name, each in running.items() if each.group == group)) > MAX_EXPERIMENTS:
            raise InputError(f"--group: one holds {MAX_EXPERIMENTS:,} experiments; delete some, or use another group")
        if options.get("dry_run"):
            topics.check(self._cluster)
            return [each.result("dry run") for each in planned]
        topics.prepare(self._cluster, partitions)
        return self._sender.send(planned)

    def pause(self, name: str, **options: Unpack[Options]) -> Result:
        """Shows everyone the control, whatever is shipped."""
        return self._run(name, Pause(), options)

    def resume(self, name: str, **options: Unpack[Options]) -> Result:
        return self._run(name, Resume(), options)

    def set_share(self, name: str, share: float, **options: Unpack[Options]) -> Result:
        """It overrides the file's `share`, until a file with another is applied."""
        return self._run(name, SetShare(share), options)

    def ship(
        self,
        name: str,
        layout: Mapping[str, str] | Sequence[object] | EllipsisType | None = ...,
        *,
        by_context: bool = False,
        **options: Unpack[Options],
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
        result = self._run(name, action, options)
        if action.layout:
            notes += shipping_notes(action, *self._withdrawn_and_demoted(name))
        return result._replace(changes=[*result.changes, *notes])

    def withdraw(self, name: str, slot: str, variant: str, **options: Unpack[Options]) -> Result:
        """Stops serving a variant until it is restored. What was learned about it is kept."""
        return self._run(name, Withdraw(slot, variant), options)

    def restore(self, name: str, slot: str, variant: str, **options: Unpack[Options]) -> Result:
        """Brings back a withdrawn or demoted variant. Only later trials can withdraw or demote it again."""
        action = Restore(slot, variant)
        planned = self._plan(name, action, options)
        if not is_restorable(action, *self._withdrawn_and_demoted(name)):
            return Result(name, [], "unchanged")
        return self._send(planned, options)

    def ignore(self, name: str, start: Time, end: Time, *, undo: bool = False, **options: Unpack[Options]) -> Result:
        """Leaves out the trials dated from `start` until just before `end`, or takes them back."""
        return self._run(name, Ignore(parse_span(start, end), undo), options)

    def relearn(self, name: str, trusting: tuple[Time, Time] | None = None, **options: Unpack[Options]) -> Result:
        """Learns the stored trials again, which also takes back an experiment that was set aside.

        Trials in the span `trusting` that were taken to be unknown count after all.
        """
        return self._run(name, Relearn(trusting and parse_span(*trusting)), options)

    def reset(self, name: str, **options: Unpack[Options]) -> Result:
        return self._run(name, Reset(), options)

    def delete(self, name: str, **options: Unpack[Options]) -> Result:
        return self._run(name, Delete(), options)

    def retire(self, source: str, *, keep_trials: bool = False, reason: str = "", by: str | None = None) -> None:
        """Stops waiting for a topic that `ingest` no longer reads.

        If it has unread records, the trials that those could have converted become unknown, unless `keep_trials`.
        """
        sources.retire(self._cluster, source, keep_trials=keep_trials, by=author(by), reason=checked_reason(reason))

    def warm_start(
        self,
        name: str,
        table: str | os.PathLike[str],
        *,
        dry_run: bool = False,
        reason: str = "",
        by: str | None = None,
        if_version: int | None = None,
        **titles: Unpack[ColumnTitles],
    ) -> Result:
        """Folds in a CSV table of a past test, unless it was folded in before. `titles` are as for `read_table`."""
        from stream.control.importing import PastTest

        options: Options = {"dry_run": dry_run, "reason": reason, "by": by, "if_version": if_version}
        past = PastTest.read(table, definition := self.definition(name), titles)
        planned = self._plan(name, past.action, options)
        if planned.changes:
            past.check_not_counted(self._settings, definition)
        if planned.changes and not dry_run:
            self._sender.check_learner_can_read([planned.queued])
            topics.prepare(self._cluster)
            planned = planned._replace(queued=planned.queued._replace(pages=past.store(self._settings)))
        return self._send(planned, options)

    def _withdrawn_and_demoted(self, name: str) -> tuple[tuple[Withdrawal, ...], Reactions]:
        snapshot = published_snapshot(self._settings, name)
        by_guardrails = [each for each in snapshot.withdrawn if not each.by_hand] if snapshot else []
        return all_withdrawn(self.definition(name), by_guardrails), snapshot.reactions if snapshot else Reactions()

    def _run(self, name: str, action: Action, options: Options) -> Result:
        return self._send(self._plan(name, action, options), options)

    def _plan(self, name: str, action: Action, options: Options) -> Planned:
        known = self._history.experiments()
        groups = {name: each.definition.group for name, each in known.items() if each.definition}
        check_known(name, groups)
        return plan(name, action, groups[name], known[name], options)

    def _send(self, planned: Planned, options: Options) -> Result:
        return planned.result("dry run") if options.get("dry_run") else self._sender.send([planned])[0]
