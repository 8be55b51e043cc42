"""Keeps a trainer reading an experiment's record of trials, and replaces it when it is outdated or has failed.

Usually the trainer is at the end of the record, and is handed each page as it is written. After an import or a large
batch it is behind, and `work` lets it catch up a little at a time. When the past changes (a span is ignored or found
unknown, or the model is swapped), the edition is raised. A second trainer then reads the record from the start, and
takes over once it reaches the end. The same is done, with no new edition, when the bins of a key are outgrown.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from stream.errors import Unavailable
from stream.experiment.columns import Column
from stream.experiment.features import Features
from stream.experiment.revisions import Definition
from stream.learn.binning import Binning
from stream.learn.host import Host
from stream.learn.trainer import Trainer
from stream.learn.trial_log import TrialLog
from stream.model.serving import moved
from stream.records.checkpoint import ExperimentState, TrainerState
from stream.records.pages import Page
from stream.records.posterior import Posterior
from stream.records.trials import Trials

_FAILED = -1  # the edition of a trainer that only stands in for one that failed


class ModelVersion(NamedTuple):
    era: str
    edition: int
    position: int  # in the record of trials
    weights: int
    bins: int  # their hash


class Training:
    """`learn` hands a page to a trainer, along with what is to be left out of it."""

    def __init__(
        self,
        state: ExperimentState,
        stored: TrainerState | None,
        log: TrialLog,
        host: Host,
        learn: Callable[[Trainer, Page], None],
    ) -> None:
        self.definition = state.definition.opened()
        self.catalog = self.definition.catalog  # with the bins of the last posterior
        self._state, self._log, self._host, self._learn = state, log, host, learn
        self._name = self.definition.experiment.name
        self.trainer = self._new_trainer(_FAILED if state.fault else state.edition)
        self._successor: Trainer | None = None  # while it relearns
        self._last_good: tuple[Posterior, Features] | None = None
        if stored is not None and stored.era == self.definition.era:
            with self.guarded("restoring its model"):
                self.trainer = Trainer.restored(stored, self.definition.catalog)

    @property
    def behind(self) -> bool:
        """Whether the trainer has yet to read some of the record."""
        return not self._at_end(self.trainer)

    @property
    def is_of_this_edition(self) -> bool:
        return self.trainer.edition == self._state.edition

    @property
    def has_work(self) -> bool:
        return self._state.fault is None and (self.behind or self._outdated)

    @property
    def work_label(self) -> str:
        """Names what `work` would do next. After a restart it is the same only if no progress had been stored."""
        position = -1 if self._outdated else self.trainer.position
        return f"{self._name} {self.definition.era} {self._state.edition} {position}"

    @property
    def progress(self) -> float | None:
        """The share of the record that has been read, or None if there is no work."""
        if not self.has_work:
            return None
        reader = self._successor if self._outdated else self.trainer
        return reader.position / max(self._log.rows, 1) if reader else 0.0

    @property
    def version(self) -> ModelVersion | None:
        """Changes whenever the trainer's state does. None if the trainer has failed, and is not to be stored."""
        trainer, features = self.trainer, self.trainer.features
        if trainer.edition == _FAILED:
            return None
        return ModelVersion(
            self.definition.era, trainer.edition, trainer.position, features.size, hash(features.catalog.bins)
        )

    @property
    def _outdated(self) -> bool:
        """Whether the trainer needs a successor."""
        if not self.is_of_this_edition or not self._fit(self.trainer.features.catalog.bins):
            return True
        return self.trainer.wants_other_bins and not self.behind

    def redefine(self, definition: Definition) -> bool:
        """Returns whether the edit added names to the catalog."""
        old, behind, self.definition = self.definition.catalog, self.behind, definition
        if (definition.catalog.columns, definition.catalog.metrics) == (old.columns, old.metrics):
            return False
        # With more variants there is room for fewer bins, and a trainer with too many must not grow.
        behind = behind or not self._fit(self.trainer.features.catalog.bins)
        self._record_and_learn(Trials.empty(len(definition.catalog.columns)), behind)
        return True

    def append(self, trials: Trials) -> None:
        self._record_and_learn(trials, self.behind)

    def relearn(self) -> None:
        """The past has changed."""
        self.relearn_next()
        self._successor = None

    def relearn_next(self) -> None:
        """As `relearn`, but a successor that is under way finishes first, so that many changes cannot starve it."""
        self._state.edition += 1

    def work(self) -> bool:
        """Reads a bounded part of the record, and returns whether that was the last. May raise Unavailable."""
        if self._outdated and self._successor is None:
            binning = self.trainer.binning
            fit = self._fit(binning.wanted)
            self._successor = self._new_trainer(self._state.edition, binning.wanted if fit else ())
            self._successor.binning = binning.afresh() if fit else Binning()
        trainer = self._successor or self.trainer
        with self.guarded("relearning" if self._successor else "learning", spoils=self._successor is None):
            most = trainer.most_rows
            stop = trainer.position + most
            for page in self._log.pages(trainer.position):
                # With signals one page may take too long. Cutting it ends this call, and the next reads the rest.
                self._learn(trainer, page.first(most) if trainer.goal.signals else page)
                if trainer.position >= stop:
                    break
            if trainer is self._successor and self._at_end(trainer):
                self.trainer, self._successor, self._last_good = trainer, None, None
        return self._state.fault is not None or self._at_end(trainer)

    def posterior(self, work_out: Callable[[Trainer], Posterior]) -> Posterior:
        """Over today's weights, whatever the trainer's are. If the trainer fails, the last good one."""
        if self.trainer.edition != _FAILED:
            with self.guarded("working out its posterior"):
                return self._for_today(work_out(self.trainer), self.trainer.features)
        if self._last_good is None:
            last = self._host.last_snapshot(self._name)
            usable = last is not None and last.origin.era == self.definition.era
            self._last_good = (last.posterior, last.features) if last and usable else self._prior()
        return self._for_today(*self._last_good)

    def set_aside(self, why: str) -> None:
        """Its trials are still joined and stored, so `relearn` loses nothing."""
        self._state.fault, self._successor = why[:300], None
        self._host.took_step(self._name, f"set aside: {self._state.fault}")

    @contextmanager
    def guarded(self, doing: str, *, spoils: bool = True) -> Iterator[None]:
        """Whatever goes wrong with one model, the other experiments go on. `spoils`: it leaves the trainer unusable."""
        try:
            yield
        except Unavailable:
            raise
        except Exception as error:
            self._host.failed(self._name, error)
            self.set_aside(f"{doing} failed ({type(error).__name__}: {error})")
            if spoils:
                self.trainer = self._new_trainer(_FAILED)

    def _record_and_learn(self, trials: Trials, behind: bool) -> None:
        page, trainer = Page(trials, self.definition.catalog.sizes), self.trainer
        self._log.append(page)
        if not behind and trainer.edition != _FAILED and len(trials) <= trainer.most_rows:
            with self.guarded("learning"):
                self._learn(trainer, page)

    def _at_end(self, trainer: Trainer) -> bool:
        return trainer.position >= self._log.rows and trainer.sizes == self.definition.catalog.sizes

    def _new_trainer(self, edition: int, bins: tuple[Column, ...] = ()) -> Trainer:
        experiment = self.definition.experiment
        catalog = self.definition.catalog.as_of(self._state.first_sizes)
        return Trainer(catalog, bins, experiment.model, experiment.goal, experiment.window_ms, edition)

    def _fit(self, bins: tuple[Column, ...]) -> bool:
        """Whether today's model has room for these."""
        catalog, experiment = self.definition.catalog, self.definition.experiment
        return not bins or max(len(each.values) for each in bins) <= catalog.room_for_bins(experiment)

    def _prior(self) -> tuple[Posterior, Features]:
        features = self.trainer.features
        return Posterior(np.zeros(features.size, np.float32), np.ones(features.size, np.float32)), features

    def _for_today(self, posterior: Posterior, features: Features) -> Posterior:
        bins, interactions = features.catalog.bins, self.definition.experiment.model.interactions
        self.catalog = catalog = self.definition.catalog.with_bins(bins if self._fit(bins) else ())
        if (features.catalog.sizes, features.interactions) == (catalog.sizes, interactions):
            return posterior
        return moved(posterior, features, Features(catalog, interactions))
