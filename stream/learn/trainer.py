"""A model that reads an experiment's record of trials from the start, and knows how far it has come.

Learning as trials settle, taking in an import, catching up after a restart and relearning are all this one reading.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from stream.experiment.arm import Arm
from stream.experiment.catalog import Catalog
from stream.experiment.features import Features
from stream.experiment.file import ModelSettings
from stream.experiment.goal import Goal
from stream.experiment.revisions import Definition
from stream.join.join import OpenTrials
from stream.learn.delays import DelayModel, reported_until_ms
from stream.learn.early import OpenWindows
from stream.learn.guardrail_evidence import GuardrailEvidence
from stream.learn.selection import Selection
from stream.learn.visitor_cap import VisitorCap
from stream.model.pieces import most_rows
from stream.model.presets import new_model
from stream.records.checkpoint import Outage, TrainerState
from stream.records.definitions import StoredGoal, StoredModel
from stream.records.pages import Page
from stream.records.posterior import Posterior
from stream.records.trials import Trials

_USUAL_GRACE_MS = 60_000


class Trainer:
    def __init__(self, catalog: Catalog, settings: ModelSettings, goal: Goal, window_ms: int, edition: int) -> None:
        self.settings, self.goal, self.edition = settings, goal, edition
        self.position = 0  # rows of the record that it has read
        self.features = Features(catalog, settings.interactions)
        self.selection = Selection()
        self.guardrails = GuardrailEvidence()
        self.context_seen: dict[str, dict[str, int]] = {}
        self.by_arm = np.zeros((len(Arm), 2), np.int64)  # single trials learned from: unconverted, then converted
        self.model = new_model(settings.preset, self.features, goal)
        self._start_delays(window_ms)

    @property
    def most_rows(self) -> int:
        """How many rows it can learn from in a few seconds. Each signal takes as long again as the goal."""
        return most_rows(self.features) // (1 + len(self.goal.signals) // 3)

    def learn(self, page: Page, definition: Definition, outages: Sequence[Outage]) -> None:
        """Takes the next page of the record."""
        if sum(page.sizes) > sum(self.features.catalog.sizes):
            self.features = Features(definition.catalog.as_of(page.sizes), self.settings.interactions)
            self.model.grow(self.features)
        self.position += len(page.trials)
        self.guardrails.learn(page, definition)
        trials = self._widened(self.selection.select(page, definition.ignored, outages))
        if not len(trials):
            return
        self._count_context(trials)
        if page.table:
            self.model.fold(trials)
            return
        self.by_arm += np.bincount(trials.arm * 2 + trials.conversions, minlength=self.by_arm.size).reshape(-1, 2)
        self.model.learn(trials)
        self._follow_window(definition.experiment.window_ms)
        self.delays.learn(trials)
        for index, delays in self._signal_delays.items():
            delays.learn(trials.of_metric(index))

    def posterior(
        self, open_trials: OpenTrials | None, watermark_ms: int, definition: Definition, outages: Sequence[Outage]
    ) -> Posterior:
        """The posterior to serve, which has also seen what the open trials have told so far."""
        if open_trials is None or not self.model.learns_early:
            return self.model.posterior()
        experiment = definition.experiment
        self._follow_window(experiment.window_ms)
        if experiment.grace_ms > min(_USUAL_GRACE_MS, experiment.window_ms // 4):
            watermark_ms = reported_until_ms(open_trials(), watermark_ms, experiment.grace_ms)

        def counted() -> Iterator[Trials]:
            selection = self.selection.copy()  # they count for good only when they settle
            for trials in open_trials():
                yield self._widened(selection.select(Page(trials, ()), definition.ignored, outages))

        return self.model.posterior(OpenWindows(counted, watermark_ms, self.delays, self._signal_delays))

    def state(self, era: str) -> TrainerState:
        return TrainerState(
            era=era,
            edition=self.edition,
            position=self.position,
            sizes=self.features.catalog.sizes,
            settings=StoredModel.of(self.settings),
            window_ms=self._window_ms,
            model=self.model.state(),
            delays=self.delays.state(),
            visitors=self.selection.cap.state(),
            context_seen=self.context_seen,
            by_arm=self.by_arm.tolist(),
            left_out=self.selection.left_out,
            unconverged=self.model.unconverged,
            guardrails=self.guardrails.state(),
            goal=StoredGoal.of(self.goal),
            signal_delays={index: delays.state() for index, delays in self._signal_delays.items()},
        )

    @classmethod
    def restored(cls, state: TrainerState, catalog: Catalog) -> "Trainer":
        settings, goal = state.settings.opened(), state.goal.opened()
        trainer = cls(catalog.as_of(state.sizes), settings, goal, state.window_ms, state.edition)
        trainer.position, trainer.context_seen, trainer.by_arm = (
            state.position,
            state.context_seen,
            np.array(state.by_arm),
        )
        trainer.selection = Selection(VisitorCap.restored(state.visitors), state.left_out)
        trainer.model.restore(state.model)
        trainer.model.unconverged = state.unconverged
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

    def _widened(self, trials: Trials) -> Trials:
        return trials.with_codes(self.features.catalog.padded(trials.codes))

    def _count_context(self, trials: Trials) -> None:
        for column, codes in zip(self.features.catalog.columns, trials.codes.T, strict=True):
            if not column.is_slot:
                seen = self.context_seen.setdefault(column.name, {})
                found = np.bincount(codes, trials.impressions)
                for code in np.flatnonzero(found):
                    value = column.values[code - 1] if code else ""
                    seen[value] = seen.get(value, 0) + int(found[code])
