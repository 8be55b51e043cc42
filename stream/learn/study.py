"""All that has been learned about one experiment."""

from collections.abc import Callable, Iterator

import msgspec
import numpy as np

from stream.arrays import Codes, Ints, Packed
from stream.experiment.arm import Arm
from stream.experiment.features import Features
from stream.experiment.revisions import Definition
from stream.join.trials import UNCONVERTED, Joined
from stream.learn.delays import Delays
from stream.learn.ledger import Ledger, LedgerState
from stream.learn.visitors import Visitors
from stream.model.presets import new_model
from stream.records.counts import Counts
from stream.records.posterior import Posterior
from stream.records.trials import Trials


class StudyState(msgspec.Struct):
    definition: Definition
    number: int
    since_ms: int
    received: int
    counts: Counts
    context_seen: dict[str, dict[str, int]]
    by_arm: list[list[int]]
    model: dict[str, Packed]
    delays: dict[str, Packed]
    visitors: dict[str, Packed]
    ledger: LedgerState


class Study:
    def __init__(self, definition: Definition, number: int, ledger: Ledger | None, since_ms: int) -> None:
        self.definition = definition
        self.number = number  # its name in the join; a reset takes a new one
        self.ledger = ledger
        self.since_ms = since_ms  # impressions appended before this were for an earlier experiment of its name
        self.received = 0  # usable impressions, whatever became of them
        self.counts = Counts()  # the join keeps those of open windows and conversions
        self.context_seen: dict[str, dict[str, int]] = {}
        self.by_arm = np.zeros((len(Arm), 2), np.int64)  # outcomes learned from: unconverted, then converted
        self.model = new_model(definition.experiment.model.preset, self._features())
        self.delays = Delays(definition.experiment.window_ms)
        self._visitors = Visitors()

    def redefine(self, definition: Definition) -> None:
        grown = definition.catalog != self.definition.catalog
        self.definition = definition
        if grown:
            self.model.grow(self._features())

    def settle(self, trials: Joined, unknown: int) -> None:
        converted = int(np.count_nonzero(trials.delay_ms != UNCONVERTED))
        self.counts.converted += converted
        self.counts.unconverted += len(trials.time_ms) - converted
        self.counts.unknown += unknown
        admitted = self._visitors.admit(self._fitted(trials))
        self.counts.capped += len(trials.time_ms) - len(admitted.time_ms)
        if not len(admitted.time_ms):
            return
        outcomes = admitted.delay_ms != UNCONVERTED
        self.by_arm += np.bincount(admitted.arm * 2 + outcomes, minlength=self.by_arm.size).reshape(-1, 2)
        self.model.learn(Trials.counted(admitted.time_ms, admitted.codes, np.ones(len(outcomes), np.int64), outcomes))
        self.delays.learn(admitted)
        self._see_context(admitted.codes, None)
        if self.ledger is not None:
            self.ledger.add_trials(admitted)

    def fold(self, tallies: Trials) -> None:
        codes = self.definition.catalog.padded(tallies.codes)
        self.model.fold(msgspec.structs.replace(tallies, codes=codes))
        self.counts.imported += int(tallies.impressions.sum())
        self._see_context(codes, tallies.impressions)
        if self.ledger is not None:
            self.ledger.add_table(tallies)

    def posterior(self, open_trials: Callable[[], Iterator[Joined]] | None, watermark_ms: int) -> Posterior:
        if open_trials is None or not self.model.learns_early:
            return self.model.posterior()

        def admitted() -> Iterator[Joined]:
            visitors = Visitors.restored(self._visitors.state())  # a copy: they count for good when they settle
            return (visitors.admit(self._fitted(trials)) for trials in open_trials())

        return self.model.posterior(self.delays.early(admitted, watermark_ms))

    def state(self, counts: Counts) -> StudyState:
        ledger = self.ledger.state() if self.ledger else LedgerState()
        learned = (self.model.state(), self.delays.state(), self._visitors.state())
        seen = (self.received, counts, self.context_seen, self.by_arm.tolist())
        return StudyState(self.definition, self.number, self.since_ms, *seen, *learned, ledger)

    @classmethod
    def restored(cls, state: StudyState) -> "Study":
        study = cls(state.definition, state.number, Ledger(state.ledger), state.since_ms)
        study.received, study.counts, study.context_seen = state.received, state.counts, state.context_seen
        study.by_arm = np.array(state.by_arm)
        study.model.restore(state.model)
        study.delays.restore(state.delays)
        study._visitors = Visitors.restored(state.visitors)
        return study

    def _features(self) -> Features:
        return Features(self.definition.catalog, self.definition.experiment.model.interactions)

    def _fitted(self, trials: Joined) -> Joined:
        return trials._replace(codes=self.definition.catalog.padded(trials.codes))

    def _see_context(self, codes: Codes, weights: Ints | None) -> None:
        for index, column in enumerate(self.definition.catalog.columns):
            if not column.is_slot:
                seen = self.context_seen.setdefault(column.name, {})
                found = np.bincount(codes[:, index], weights)
                for code in np.flatnonzero(found):
                    value = column.values[code - 1] if code else ""
                    seen[value] = seen.get(value, 0) + int(found[code])
