"""Chains reader, join and experiments, for all of a group's experiments. The leader and `Learner` both drive it.

    records -> Intake -> arrays -> Join -> trials -> LiveExperiment -> its record of trials -> Trainer -> snapshot

Each stage hands its result to the next. An impression waits in the join until `advance` settles it.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Generic, NamedTuple, get_args

import numpy as np

from stream.arrays import Ints
from stream.events.arrays import Conversions, Impressions
from stream.events.notes import PastOrder, Rejection, read_notes
from stream.events.reading import Reading
from stream.experiment.actions import Apply, Command, Import, Relearn, Restore, Ship
from stream.experiment.arm import Outside
from stream.experiment.revisions import Definition, carry_out
from stream.join.join import Join
from stream.join.journal import Journal
from stream.join.open_trials import OpenTrials
from stream.join.timing import Rules
from stream.learn.arrived import Arrived, Ids
from stream.learn.counting import with_group_counts
from stream.learn.host import Host
from stream.learn.intake import Intake
from stream.learn.lateness import count_lateness, usual_lateness_ms
from stream.learn.live import LiveExperiment
from stream.learn.rejections import Kind, rejection_times, whose_rejected
from stream.learn.snapshots import GroupNews, next_origin, snapshot_of
from stream.learn.trial_log import AnyTrialLog
from stream.records.checkpoint import ExperimentState, GroupState, TrainerState
from stream.records.counts import Counts
from stream.records.definitions import StoredDefinition
from stream.records.journal import Entry
from stream.records.snapshot import Origin, Snapshot, SourceProgress
from stream.records.visitors import VisitorEntry
from stream.records.withdrawals import is_restorable, shipping_notes


class Changes(NamedTuple):
    """By the experiment's name."""

    to_store: set[str]  # its state has changed, or it is gone
    to_publish: set[str]  # it has a new snapshot to give


class Pipeline(Generic[AnyTrialLog]):
    def __init__(
        self, state: GroupState, open_log: Callable[[ExperimentState], AnyTrialLog], host: Host, journal: Journal | None
    ) -> None:
        self._state, self._open_log, self._host = state, open_log, host
        self._intake, self._join = Intake(state), Join(state.join, journal)
        self._by_name: dict[str, LiveExperiment[AnyTrialLog]] = {}
        self._by_number: dict[int, LiveExperiment[AnyTrialLog]] = {}
        self._changes = Changes(set(), set())

    @property
    def experiments(self) -> Mapping[str, LiveExperiment[AnyTrialLog]]:
        return self._by_name

    def restore(
        self,
        experiments: Iterable[ExperimentState],
        trainers: Callable[[str], TrainerState | None],
        journal: Callable[[], Iterable[Entry]],
        visitors: Iterable[VisitorEntry] = (),
    ) -> None:
        """Fills a new pipeline from a checkpoint. `journal` gives its entries, and may be called twice."""
        open_trials = 0
        for state in experiments:
            self._add(state, trainers(state.definition.experiment.name))
            open_trials += state.counts.open
        self._join.restore(journal, visitors, open_trials)
        for live in self._by_name.values():
            live.counting.lost(self._join.open(live.number)[0])

    def run(self, command: Command, time_ms: int, add_table: Callable[[AnyTrialLog], None] | None = None) -> list[str]:
        """Returns what changed, in words. Raises InputError, having changed nothing, to refuse.

        For an import, `add_table` puts the rows in the experiment's record.
        """
        name, action, live = command.name, command.action, self._by_name.get(command.name)
        if live and isinstance(action, Restore):  # no trial that it has now may count as new evidence
            time_ms = max(time_ms, 1 + live.latest_ms(OpenTrials(self._join.open_index(), live.number)))
        definition, changes = carry_out(command, live.definition if live else None, time_ms)
        if not changes or (
            live and isinstance(action, Restore) and not is_restorable(action, live.withdrawn, live.reactions)
        ):
            return []
        if live and isinstance(action, Ship):
            changes += shipping_notes(action, live.withdrawn, live.reactions)
        if live and definition and live.definition.era == definition.era:
            if isinstance(action, Import) and add_table is not None:
                add_table(live.log)
                live.remember_spellings(action.catalog)
                live.counting.imported(action.totals[0])
            if isinstance(action, Relearn) and action.trusted:
                live.trust(action.trusted)
            self._revise(live, definition, time_ms, relearn=isinstance(action, Relearn))
        else:
            if definition:
                again = name in self._state.sequences or (isinstance(action, Apply) and action.last_sequence)
                self._start(definition, since_ms=time_ms if again else 0)
            if live:
                self._drop(live)
        if isinstance(action, Apply):
            self._state.sequences[name] = max(self._state.sequences.get(name, 0), action.last_sequence)
        self._changes.to_store.add(name)
        return changes

    def add_impressions(self, records: Sequence[bytes | None], append_ms: Ints | None = None) -> Reading:
        batch, reading = self._intake.impressions(records, append_ms)
        self.join_impressions(batch, reading.ids)
        self._count_rejected("impressions", records, reading)
        for (number, key, value), count in reading.dropped_context.items():
            self._by_number[number].counting.dropped(key, value, count)
        return self._noted(reading)

    def add_conversions(self, records: Sequence[bytes | None], append_ms: Ints | None = None) -> Reading:
        batch, reading = self._intake.conversions(records, append_ms)
        if reading.aliases is not None:
            self._join.add_aliases(reading.aliases)
            self._changes.to_publish.update(self._by_name)
        self.join_conversions(batch)
        self._count_rejected("conversions", records, reading)
        return self._noted(reading)

    def add_notes(self, records: Sequence[bytes | None]) -> None:
        """Takes what ingest says of the records that it did not relay."""
        notes = read_notes(records)
        if orders := [bytes(note.event) for note in notes if isinstance(note, PastOrder)]:
            self._join.remember_orders(self._intake.past_orders(orders))
        if rejections := [note for note in notes if isinstance(note, Rejection)]:
            own = [each for each in rejections if not each.experiment or each.experiment in self._by_name]
            self._intake.count_rejected_by_ingest(len(own), foreign=len(rejections) - len(own))
            for (name, live), kind in product(self._by_name.items(), get_args(Kind)):
                if time_ms := rejection_times(kind, rejections, live.definition.experiment):
                    live.health.rejected_by_ingest(kind, time_ms, max(live.definition.started_ms, live.since_ms))
                    self._changes.to_store.add(name)
        self._changes.to_publish.update(self._by_name)

    def join_impressions(self, batch: Impressions, ids: Ids | None = None) -> None:
        if (outside := np.broadcast_to(batch.arm, batch.key.shape) >= Outside.OFF).any():
            self._join_outsiders(batch.at(np.flatnonzero(outside)))
            inside, all_ids = np.flatnonzero(~outside), ids
            batch, ids = batch.at(inside), all_ids and (lambda rows: all_ids(inside[rows]))
        if not len(batch.key):
            return
        arrived = Arrived(batch, self._join.add_impressions(batch, self._intake.is_slot), ids)
        numbers = np.broadcast_to(batch.experiment, batch.key.shape)
        for totals in arrived.totals(self._intake.lack_context(batch.codes, numbers)):
            live = self._by_number[totals.number]
            live.counting.impressions(totals.received, totals.late, totals.without_context)
            live.health.arrived(arrived, totals, len(self._by_number), self._state.join.watermark_ms)
            self._changes.to_store.add(live.name)

    def join_conversions(self, batch: Conversions) -> None:
        if not len(batch.key):
            return
        count_lateness(self._state.lateness, batch.time_ms, self._state.join.watermark_ms)
        stragglers = self._join.add_conversions(batch)
        for number, live in self._by_number.items():
            if stragglers and any(map(len, late := stragglers.of(number))):
                live.conversions_came_late(*late, self._state.join.watermark_ms)
                self._changes.to_store.add(live.name)
            elif self._join.open(number)[0]:
                self._changes.to_publish.add(live.name)

    def lose_conversions(self, from_ms: int, to_ms: int) -> None:
        """Those that Kafka appended in this span will never be read. Every trial that one could convert is unknown."""
        for number, live in self._by_number.items():
            timing = self._state.join.timings[number]
            window_ms = max(window.window_ms for window in timing.windows)
            live.lose_trials(from_ms - timing.grace_ms - window_ms, to_ms + 2 * timing.skew_ms + 1)
        self._changes.to_store.update(self._by_name)

    def lose_open_windows(self) -> None:
        """The journal was lost. A copy of one of its impressions may yet come, and would not find its conversions."""
        self.lose_conversions(
            self._state.join.watermark_ms, max(self._state.join.latest_ms, self._state.join.watermark_ms)
        )

    def advance(self, watermark_ms: int) -> None:
        """Settles the windows that this watermark is beyond."""
        refused = self._state.join.aliases.refused
        for number, trials in self._join.advance(watermark_ms):
            live = self._by_number[number]
            live.settle(trials)
            self._changes.to_store.add(live.name)
        for number, time_ms, unnamed, weight in self._join.take_unmatched():
            live = self._by_number[number]
            live.count_unmatched(time_ms, unnamed, weight)
            self._changes.to_store.add(live.name)
        if foreign := self._intake.take_foreign():
            for live in self._by_number.values():  # one with no traffic of its own need not store these
                live.health.saw_foreign(*foreign)
        if self._state.join.aliases.refused > refused:
            self._changes.to_publish.update(self._by_name)

    def work(self, name: str) -> bool:
        """One bounded step for an experiment that `has_work`. Returns whether it reached the end of the record."""
        self._changes.to_store.add(name)
        return self._by_name[name].training.work()

    def look_ahead(self, name: str) -> None:
        """Fits an experiment's bins to its open trials too, if that is due. It may have work afterwards."""
        live = self._by_name[name]
        had_work = live.has_work
        live.look_ahead(OpenTrials(self._join.open_index(), live.number), self._join.open(live.number)[0])
        if live.has_work and not had_work:
            self._changes.to_store.add(name)

    def set_aside(self, name: str, why: str) -> None:
        self._by_name[name].training.set_aside(why)
        self._changes.to_store.add(name)

    def take_changes(self) -> Changes:
        """What has changed since the last call."""
        (to_store, to_publish), self._changes = self._changes, Changes(set(), set())
        return Changes(to_store, (to_store | to_publish) & self._by_name.keys())

    def unstored(self) -> set[str]:
        """The experiments whose state has changed since `take_changes`, as when a snapshot withdraws a variant."""
        return set(self._changes.to_store)

    def journal_needs(self) -> tuple[int, int]:
        return self._join.journal_needs()

    def remembered(self) -> dict[str, int]:
        return self._join.remembered

    def group_counts(self, counts: Counts) -> Counts:
        """These counts, with those that belong to no one experiment."""
        return with_group_counts(counts, self._state, self._join.waiting)

    def counts(self, name: str) -> Counts:
        live = self._by_name[name]
        return self.group_counts(live.counts(*self._join.open(live.number)))

    def state_of(self, name: str) -> ExperimentState:
        live = self._by_name[name]
        return live.state(self._join.open(live.number)[0])

    def snapshots(
        self,
        names: Iterable[str],
        now_ms: int = 0,
        notices: Sequence[str] = (),
        sources: Sequence[SourceProgress] = (),
        unfitted: Container[str] = (),
    ) -> Iterator[Snapshot]:
        """The next snapshot of each of these experiments. Add no events until you have taken those that you want.

        Those in `unfitted` keep their last posterior, if only their trials have changed.
        """
        watermark_ms, index = self._state.join.watermark_ms, self._join.open_index()
        lateness_ms = usual_lateness_ms(self._state.lateness)
        group = GroupNews(self._state, self._intake, now_ms, notices, sources)
        for name in names:
            live, counts = self._by_name[name], self.counts(name)
            open_trials, before = OpenTrials(index, live.number), live.decided
            live.check_guardrails(open_trials, counts, watermark_ms)
            kept = live.last_posterior() if name in unfitted else None
            posterior = kept or live.posterior(open_trials, counts, watermark_ms, lateness_ms)
            if live.decided != before:
                self._changes.to_store.add(name)
            snapshot = snapshot_of(live, posterior, counts, open_trials, group)
            self.look_ahead(name)
            live.health.published(snapshot, len(self._by_name))
            yield snapshot

    def watch(self, names: Iterable[str]) -> list[str]:
        """Takes the steps that their snapshots would, at less cost. Returns those whose health has changed."""
        watermark_ms, index = self._state.join.watermark_ms, self._join.open_index()
        lateness_ms, alarmed = usual_lateness_ms(self._state.lateness), []
        for name in names:
            live = self._by_name[name]
            before = live.decided
            if live.watch(OpenTrials(index, live.number), self.counts(name), watermark_ms, lateness_ms):
                alarmed.append(name)
            if live.decided != before:
                self._changes.to_store.add(name)
        return alarmed

    def next_origin(self, definition: Definition, now_ms: int) -> Origin:
        return next_origin(self._state, definition, now_ms)

    def _start(self, definition: Definition, since_ms: int) -> None:
        number = self._join.start(_rules(definition))
        try:
            self._add(
                ExperimentState(StoredDefinition.of(definition), number, since_ms, definition.catalog.sizes), None
            )
        except Exception:
            self._join.drop(number)
            raise

    def _add(self, state: ExperimentState, trainer: TrainerState | None) -> None:
        live = LiveExperiment(state, trainer, self._open_log(state), self._host)
        self._intake.define(live.number, live.definition, live.since_ms)
        self._by_name[live.name] = self._by_number[live.number] = live
        self._changes.to_publish.add(live.name)

    def _revise(
        self, live: LiveExperiment[AnyTrialLog], definition: Definition, time_ms: int, *, relearn: bool
    ) -> None:
        retimed = _rules(definition) != _rules(live.definition)
        self._intake.define(live.number, definition, live.since_ms)
        if retimed:
            self._join.retime(live.number, _rules(definition), from_ms=time_ms)
        live.redefine(definition, relearn=relearn)
        if retimed:
            self.advance(0)

    def _drop(self, live: LiveExperiment[AnyTrialLog]) -> None:
        self._intake.drop(live.number)
        self._join.drop(live.number)
        del self._by_number[live.number]
        if self._by_name[live.name] is live:  # after a reset, its successor has the name
            del self._by_name[live.name]

    def _join_outsiders(self, batch: Impressions) -> None:
        self._join.add_outsiders(batch)
        numbers, arms = (np.broadcast_to(column, batch.key.shape) for column in (batch.experiment, batch.arm))
        all_, forced = np.bincount(numbers), np.bincount(numbers, arms == Outside.FORCED).astype(np.int64)
        for number in np.flatnonzero(all_).tolist():
            live = self._by_number[number]
            live.counting.outsiders(int(all_[number] - forced[number]), int(forced[number]))
            self._changes.to_store.add(live.name)

    def _count_rejected(self, kind: Kind, records: Sequence[bytes | None], reading: Reading) -> None:
        if reading.rejected:
            experiments = {name: live.definition.experiment for name, live in self._by_name.items()}
            for name, count in whose_rejected(kind, [records[at] for at in reading.rejected], experiments).items():
                self._by_name[name].health.rejected(kind, count, self._state.join.watermark_ms)
                self._changes.to_store.add(name)

    def _noted(self, reading: Reading) -> Reading:
        self._changes.to_publish.update(self._by_name if reading.rejected or reading.unheeded else ())
        return reading


def _rules(definition: Definition) -> Rules:
    experiment = definition.experiment
    others = [metric if metric in experiment.other_metrics else None for metric in definition.catalog.metrics]
    times_ms = experiment.window_ms, experiment.grace_ms, experiment.clock_skew_ms
    return Rules(*times_ms, [experiment.goal.metric, *others], experiment.goal.value)
