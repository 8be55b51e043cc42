"""A model that reads an experiment's record of trials from the start, and knows how far it has come.

Learning as trials settle, taking in an import, catching up after a restart and relearning are all this one reading.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from stream.experiment.arm import Arm
from stream.experiment.catalog import Catalog
from stream.experiment.columns import Column
from stream.experiment.features import Features
from stream.experiment.file import ModelSettings
from stream.experiment.goal import Goal
from stream.experiment.revisions import Definition
from stream.join.open_trials import ReadTrials
from stream.learn.binning import Binning
from stream.learn.delays import DelayModel, reported_until_ms, usual_grace_ms
from stream.learn.early import OpenWindows
from stream.learn.guardrail_evidence import GuardrailEvidence
from stream.learn.selection import Selection, without_broken
from stream.learn.visitor_cap import VisitorCap
from stream.model.pieces import most_rows
from stream.model.presets import new_model
from stream.records.checkpoint import Outage, TrainerState
from stream.records.definitions import StoredCatalog, StoredGoal, StoredModel
from stream.records.pages import Page
from stream.records.posterior import Posterior
from stream.records.reactions import BrokenSpan
from stream.records.trials import Trials


class Trainer:
    def __init__(
        self,
        catalog: Catalog,
        bins: tuple[Column, ...],
        settings: ModelSettings,
        goal: Goal,
        window_ms: int,
        edition: int,
    ) -> None:
        """The model keeps these bins for good. When `binning` wants others, another trainer must take over."""
        self.settings, self.goal, self.edition = settings, goal, edition
        self.binning = Binning()
        self.position = 0  # rows of the record that it has read
        self._bins = bins  # some may be of keys that the record has yet to reach
        self.features = Features(catalog.with_bins(bins), settings.interactions)
        self.selection = Selection()
        self.guardrails = GuardrailEvidence()
        self.context_seen: dict[str, dict[str, int]] = {}
        self.by_arm = np.zeros((len(Arm), 2), np.int64)  # single trials learned from: unconverted, then converted
        self.model = new_model(settings.preset, self.features, goal)
        self._unconverged_before = 0  # before it was restored
        self._start_delays(window_ms)

    @property
    def unconverged(self) -> int:
        """How many fits have stopped at their limit of steps."""
        return self._unconverged_before + self.model.unconverged

    @property
    def most_rows(self) -> int:
        """How many rows it can learn from in a few seconds. Each signal takes as long again as the goal."""
        return most_rows(self.features) // (1 + len(self.goal.signals) // 3)

    @property
    def sizes(self) -> tuple[int, ...]:
        """Of the definition's catalog, at the revision that it has come to."""
        return tuple(1 if column.is_binned else len(column.values) for column in self.features.catalog.columns)

    @property
    def wants_other_bins(self) -> bool:
        catalog = self.features.catalog
        return bool(catalog.binned_places) and catalog.with_bins(self.binning.wanted).bins != catalog.bins

    def learn(
        self, page: Page, definition: Definition, outages: Sequence[Outage], broken: Sequence[BrokenSpan]
    ) -> float:
        """Takes the next page of the record. Returns the share of its earlier evidence that the model kept."""
        if sum(page.sizes) > sum(self.sizes):
            catalog = definition.catalog.as_of(page.sizes).with_bins(self._bins)
            if len(catalog.bins) > len(self.features.catalog.bins):
                self.binning.add_keys(len(catalog.bins))
            self.features = Features(catalog, self.settings.interactions)
            self.model.grow(self.features)
        self.position += len(page.trials)
        self.guardrails.learn(page, definition)
        trials = self.selection.select(page, definition.ignored, outages)
        self.binning.learn(trials, definition, of_table=bool(page.table))
        trials = (trials if page.table else without_broken(trials, broken)).binned(self.features.catalog)
        if not len(trials):
            return 1.0
        self._count_context(trials)
        if page.table:
            self.model.fold(trials)
            return 1.0
        self.by_arm += np.bincount(trials.arm * 2 + trials.conversions, minlength=self.by_arm.size).reshape(-1, 2)
        self.model.learn(trials)
        self._follow_window(definition.experiment.window_ms)
        self.delays.learn(trials)
        for index, delays in self._signal_delays.items():
            delays.learn(trials.of_metric(index))
        return self.model.kept

    def posterior(
        self,
        open_trials: ReadTrials | None,
        watermark_ms: int,
        definition: Definition,
        outages: Sequence[Outage],
        broken: Sequence[BrokenSpan],
    ) -> Posterior:
        """The posterior to serve, which has also seen what the open trials have told so far."""
        experiment = definition.experiment
        self.delays.forget_open()
        if open_trials is None or not self.model.learns_early:
            return self.model.posterior()
        self._follow_window(experiment.window_ms)
        if experiment.grace_ms > usual_grace_ms(experiment.window_ms):
            watermark_ms = reported_until_ms(open_trials(), watermark_ms, experiment.grace_ms)

        def counted() -> Iterator[Trials]:
            for trials in self.counted(open_trials, definition, outages):
                yield without_broken(trials, broken).binned(self.features.catalog)

        return self.model.posterior(OpenWindows(counted, watermark_ms, self.delays, self._signal_delays))

    def counted(self, open_trials: ReadTrials, definition: Definition, outages: Sequence[Outage]) -> Iterator[Trials]:
        """The open trials that count so far. They count for good only when they settle."""
        selection = self.selection.copy()
        return (selection.select(Page(trials, ()), definition.ignored, outages) for trials in open_trials())

    def state(self, era: str) -> TrainerState:
        return TrainerState(
            era=era,
            edition=self.edition,
            position=self.position,
            sizes=self.sizes,
            bins=StoredCatalog.of(Catalog(self._bins)),
            binning=self.binning.state(),
            settings=StoredModel.of(self.settings),
            window_ms=self._window_ms,
            model=self.model.state(),
            delays=self.delays.state(),
            visitors=self.selection.cap.state(),
            context_seen=self.context_seen,
            by_arm=self.by_arm.tolist(),
            left_out=self.selection.left_out,
            unconverged=self.unconverged,
            guardrails=self.guardrails.state(),
            goal=StoredGoal.of(self.goal),
            signal_delays={index: delays.state() for index, delays in self._signal_delays.items()},
        )

    @classmethod
    def restored(cls, state: TrainerState, catalog: Catalog) -> "Trainer":
        settings, goal = state.settings.opened(), state.goal.opened()
        bins = state.bins.opened().columns
        trainer = cls(catalog.as_of(state.sizes), bins, settings, goal, state.window_ms, state.edition)
        trainer.binning.restore(state.binning)
        trainer.position, trainer.context_seen, trainer.by_arm = (
            state.position,
            state.context_seen,
            np.array(state.by_arm),
        )
        trainer.selection = Selection(VisitorCap.restored(state.visitors), state.left_out)
        trainer.model.restore(state.model)
        trainer._unconverged_before = state.unconverged
        trainer.guardrails.restore(state.guardrails)
        trainer.delays.restore(state.delays)
        for index, delays in trainer._signal_delays.items():
            delays.restore(state.signal_delays[index])
        return trainer

    def _follow_window(self, window_ms: int) -> None:
        """Delays that were cut off at one window say little about another."""
        if window_ms != self._window_ms:
            self._start_delays(window_ms)

    def _start_delays(self, window_ms: int) -> None:
        self._window_ms, self.delays = window_ms, DelayModel(window_ms)
        metrics = self.features.catalog.metrics
        self._signal_delays = {metrics.index(name): DelayModel(window_ms) for name in self.goal.signals}

    def _count_context(self, trials: Trials) -> None:
        for column, codes in zip(self.features.catalog.columns, trials.codes.T, strict=True):
            if not column.is_slot:
                seen = self.context_seen.setdefault(column.name, {})
                found = np.bincount(codes, trials.impressions)
                for code in np.flatnonzero(found):
                    value = column.values[code - 1] if code else ""
                    seen[value] = seen.get(value, 0) + int(found[code])
