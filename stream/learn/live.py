"""One experiment while it runs: its trials go into its record, and a trainer reads them from there.

Usually the trainer is at the end of the record, and is handed each page as it is written. After an import or a large
batch it is behind, and `work` lets it catch up a little at a time. When the past changes (a span is ignored or found
unknown, or the model is swapped), the edition is raised. A second trainer then reads the record from the start, and
takes over once it reaches the end. The same is done, with no new edition, when the bins of a key are outgrown.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Generic

import numpy as np
from msgspec.structs import replace

from stream.arrays import Ints
from stream.errors import Unavailable
from stream.experiment.arm import Arm
from stream.experiment.catalog import Catalog
from stream.experiment.columns import Column
from stream.experiment.features import Features
from stream.experiment.revisions import Definition
from stream.experiment.spans import MAX_TIME_MS, Span, format_time
from stream.health.live import check_caps
from stream.join.join import OpenTrials
from stream.learn.binning import Binning
from stream.learn.guardrails import Guardrails
from stream.learn.health import HealthLog
from stream.learn.outages import Outages, describe_outage, too_old_to_check
from stream.learn.selection import running_sum
from stream.learn.spellings import Lookup, remember, spelled
from stream.learn.trainer import Trainer
from stream.learn.trial_log import AnyTrialLog
from stream.model.serving import moved, with_probe
from stream.records.checkpoint import ExperimentState, TrainerState
from stream.records.counts import CappedValues, Counts
from stream.records.definitions import StoredDefinition
from stream.records.health import Finding
from stream.records.pages import Page
from stream.records.posterior import Posterior
from stream.records.snapshot import Snapshot, Summary, TrialRecord
from stream.records.trials import Trials
from stream.records.withdrawals import Withdrawal, all_withdrawn

_DROPPED_KEPT = 20
_CONTEXT_SEEN_BYTES = 760_000  # less the weights, so that with its names and counts a snapshot fits in one record
_FAILED = -1  # the edition of a trainer that only stands in for one that failed


class Host:
    """What an experiment needs from the program that runs it. As it stands, it suits a caller in the same process."""

    def took_step(self, name: str, text: str) -> None:
        """The learner has done something by itself."""

    def failed(self, name: str, error: Exception) -> None:
        """If this returns, the experiment is set aside."""
        raise error

    def last_snapshot(self, name: str) -> Snapshot | None:
        return None


class LiveExperiment(Generic[AnyTrialLog]):
    def __init__(self, state: ExperimentState, trainer: TrainerState | None, log: AnyTrialLog, host: Host) -> None:
        self.definition = state.definition.opened()
        self.name, self.number, self.since_ms = self.definition.experiment.name, state.number, state.since_ms
        self.log = log
        self.capped_values: CappedValues | None = None  # as of the last posterior, if the goal has a value
        self.findings: list[Finding] = []  # as of the last summary
        self._state, self._host = state, host
        self.guardrails = Guardrails(state.guardrails, partial(host.took_step, self.name))
        self.health = HealthLog(state.health, self.definition)
        self._outages = Outages(state.outages)
        self.catalog = self.definition.catalog  # with the bins of the last posterior
        self._trainer = self._new_trainer(_FAILED if state.fault else state.edition)
        self._successor: Trainer | None = None  # while it relearns
        self._last_good: tuple[Posterior, Features] | None = None
        if trainer is not None and trainer.era == self.definition.era:
            with self._guarded("restoring its model"):
                self._trainer = Trainer.restored(trainer, self.definition.catalog)

    @property
    def fault(self) -> str | None:
        return self._state.fault

    @property
    def withdrawn(self) -> tuple[Withdrawal, ...]:
        return all_withdrawn(self.definition, self.guardrails.withdrawn)

    @property
    def by_metric(self) -> dict[str, int]:
        """For each signal and guardrail, the settled trials in which it happened."""
        return {name: self._state.by_metric.get(name, 0) for name in self.definition.experiment.other_metrics}

    @property
    def behind(self) -> bool:
        """Whether the trainer has yet to read some of the record."""
        return not self._at_end(self._trainer)

    @property
    def has_work(self) -> bool:
        return self.fault is None and (self.behind or self._outdated)

    @property
    def _outdated(self) -> bool:
        """Whether the trainer needs a successor."""
        trainer = self._trainer
        if trainer.edition != self._state.edition or not self._fit(trainer.features.catalog.bins):
            return True
        return trainer.wants_other_bins and not self.behind

    @property
    def work_label(self) -> str:
        """Names what `work` would do next. After a restart it is the same only if no progress had been stored."""
        position = -1 if self._outdated else self._trainer.position
        return f"{self.name} {self.definition.era} {self._state.edition} {position}"

    def redefine(self, definition: Definition, *, relearn: bool) -> None:
        old, behind = self.definition, self.behind
        self.definition, self._state.definition = definition, StoredDefinition.of(definition)
        if not self._fit(self._trainer.features.catalog.bins):
            behind = True  # with more variants there is room for fewer bins, so this trainer must not grow
        if (definition.catalog.columns, definition.catalog.metrics) != (old.catalog.columns, old.catalog.metrics):
            self._record_and_learn(Trials.empty(len(definition.catalog.columns)), behind)
            self._state.dropped_context = []
        self.guardrails.redefine(old, definition)
        self.health.redefine(definition)
        if relearn or _basis(definition) != _basis(old):
            self._state.edition += 1
            self._successor = self._state.fault = None

    def count_impressions(self, received: int, late: int, without_context: int) -> None:
        self._state.received += received
        self._state.counts.late += late
        self._state.counts.without_context += without_context

    def count_outsiders(self, off: int, forced: int) -> None:
        self._state.counts.off += off
        self._state.counts.forced += forced

    def count_dropped(self, key: str, value: str | None, count: int) -> None:
        """Keeps the commonest. A newcomer takes the place of the rarest, so a new mistake is always seen."""
        dropped = Counter({(key, value): count for key, value, count in self._state.dropped_context})
        kept = Counter(dict(dropped.most_common(_DROPPED_KEPT - ((key, value) not in dropped))))
        kept[key, value] += count
        self._state.dropped_context = [(key, value, count) for (key, value), count in kept.most_common()]

    def count_unmatched(self, time_ms: Ints, weight: float) -> None:
        self.health.unmatched(time_ms, weight, self._trainer.delays.histogram())

    def count_imported(self, impressions: int) -> None:
        self._state.counts.imported += impressions

    def count_lost(self, still_open: int) -> None:
        """After a restore. Fewer trials are open than the checkpoint says only if the journal was lost."""
        self._state.counts.unknown += self._state.counts.open - still_open
        self._state.counts.open = still_open

    def settle(self, trials: Trials) -> None:
        state, experiment, trials = self._state, self.definition.experiment, self._observed(trials)
        converted, ongoing = int(trials.conversions.sum()), self._outages.ongoing
        state.counts.converted += converted
        state.counts.unconverted += len(trials) - converted
        state.counts.value = running_sum(state.counts.value, trials.value)
        if (bits := trials.metrics) is not None:
            for index, name in enumerate(self.definition.catalog.metrics):
                state.by_metric[name] = state.by_metric.get(name, 0) + int(np.count_nonzero(bits & 1 << index))
        self._now_unknown(self._outages.settled(trials, experiment.window_ms, experiment.grace_ms))
        if ongoing and ongoing != self._outages.ongoing:
            end_ms = next(end for start, end, _ in self._outages.found if start <= ongoing[0] < end)
            self._host.took_step(self.name, f"conversions are back, for the trials from {format_time(end_ms)}")
        state.latest_ms = max(state.latest_ms, int(trials.time_ms.max()))
        trials = trials.with_codes(self.definition.catalog.padded(trials.codes))
        self.health.settled(trials)
        self._record_and_learn(trials, self.behind)

    def conversions_came_late(self, time_ms: Ints, missed_ms: Ints, watermark_ms: int) -> None:
        """Takes the sorted times of conversions that missed their grace, and of the trials that settled without one."""
        timing = self.definition.experiment.window_ms, self.definition.experiment.grace_ms
        self._now_unknown(self._outages.came_late(time_ms, missed_ms, watermark_ms, *timing))
        self.health.came_late(np.r_[missed_ms, too_old_to_check(time_ms, watermark_ms, *timing)])

    def lose_trials(self, start_ms: int, end_ms: int) -> None:
        """Those dated in this span may lack a conversion that will never be read."""
        self._now_unknown(self._outages.lost(start_ms, end_ms))

    def dismiss_outages(self, span: Span) -> None:
        self._outages.dismiss(span)

    def work(self) -> bool:
        """Reads a bounded part of the record, and returns whether that was the last. May raise Unavailable."""
        if self._outdated and self._successor is None:
            binning = self._trainer.binning
            fit = self._fit(binning.wanted)
            self._successor = self._new_trainer(self._state.edition, binning.wanted if fit else ())
            self._successor.binning = binning.afresh() if fit else Binning()
        trainer = self._successor or self._trainer
        with self._guarded("relearning" if self._successor else "learning", spoils=self._successor is None):
            most = trainer.most_rows
            stop = trainer.position + most
            for page in self.log.pages(trainer.position):
                # With signals one page may take too long. Cutting it ends this call, and the next reads the rest.
                trainer.learn(page.first(most) if trainer.goal.signals else page, self.definition, self._outages.found)
                if trainer.position >= stop:
                    break
            if trainer is self._successor and self._at_end(trainer):
                self._trainer, self._successor, self._last_good = trainer, None, None
        return self.fault is not None or self._at_end(trainer)

    def look_ahead(self, open_trials: Callable[[], OpenTrials], count: int) -> None:
        """Lets the open trials, of which there are so many, have their say in the bins. That may make work."""
        trainer, definition = self._trainer, self.definition
        if definition.catalog.binned_places and not self.has_work and trainer.binning.wants_open(count):
            with self._guarded("fitting its bins", spoils=False):
                counted = trainer.counted(open_trials(), definition, self._outages.found)
                trainer.binning.look_ahead(counted, count, definition)

    def remember_spellings(self, catalog: Catalog) -> None:
        remember(self._state.spellings, catalog)

    def spelled_catalog(self, recent: Lookup) -> Catalog:
        """Of the last posterior, with names for its common texts."""
        self.remember_spellings(catalog := spelled(self.catalog, self._state.spellings, recent))
        return catalog

    def set_aside(self, why: str) -> None:
        """Its trials are still joined and stored, so `relearn` loses nothing."""
        self._state.fault, self._successor = why[:300], None
        self._host.took_step(self.name, f"set aside: {self._state.fault}")

    def counts(self, open_trials: int, open_converted: int) -> Counts:
        settled, left_out = self._state.counts, self._trainer.selection.left_out
        trials = open_trials + settled.converted + settled.unconverted + settled.unknown
        return replace(
            settled,
            open=open_trials,
            open_converted=open_converted,
            converted=settled.converted - left_out.unknown_converted,
            unconverted=settled.unconverted - left_out.unknown_unconverted,
            unknown=settled.unknown + left_out.unknown_converted + left_out.unknown_unconverted,
            duplicate=self._state.received - trials - settled.late,
            capped=settled.capped + left_out.capped,
            ignored=left_out.ignored,
            value=settled.value - left_out.value,
        )

    def counters(self) -> dict[str, int]:
        """Counts for metrics. Relearning can lower a count, which Prometheus would take for a restart from zero."""
        counts, counters = self.counts(0, 0), self._state.counters
        now = {name: getattr(counts, name) for name in ("converted", "unconverted", "unknown", "capped")}
        now["unconverged"] = self._trainer.model.unconverged
        for arm, (unconverted, converted) in zip(Arm, self._trainer.by_arm.tolist(), strict=True):
            now |= {f"{arm.name.lower()} unconverted": unconverted, f"{arm.name.lower()} converted": converted}
        for name, count in now.items():
            before, fallen = counters.get(name, (0, 0))
            counters[name] = count, fallen + max(0, before - count)
        return {name: sum(pair) for name, pair in counters.items()}

    def latest_ms(self, open_trials: OpenTrials) -> int:
        """The time of its latest trial, settled or open."""
        return max([self._state.latest_ms, *(int(trials.time_ms.max(initial=0)) for trials in open_trials())])

    def check_guardrails(self, open_trials: OpenTrials | None, counts: Counts, watermark_ms: int) -> None:
        """May withdraw variants. It waits while the trials are being learned again, since the evidence is then void."""
        definition, trainer, guardrails = self.definition, self._trainer, self.guardrails
        if not definition.experiment.guardrails or self.fault or trainer.edition != self._state.edition:
            return
        if guardrails.is_due(counts, definition.experiment, behind=self.behind):
            with self._guarded("checking its guardrails", spoils=False):
                young = self.observed(open_trials)() if open_trials and counts.open else ()
                look = trainer.guardrails.look(young, watermark_ms, definition, guardrails.open_at_each_end)
                guardrails.act(look, definition, self._state.latest_ms)

    def posterior(self, open_trials: OpenTrials | None, counts: Counts, watermark_ms: int) -> Posterior:
        """Over today's weights, whatever the trainer's are. If the trainer fails, the last good one."""
        definition, trainer = self.definition, self._trainer
        if trainer.edition != _FAILED:
            with self._guarded("working out its posterior"):
                early = self.observed(open_trials) if open_trials and counts.open and not self.behind else None
                outages = self._outages.found
                if early and self._outages.ongoing:
                    outages = self._outages.for_open_trials(_first_converted_ms(early))
                posterior = trainer.posterior(early, watermark_ms, definition, outages)
                if not all(np.isfinite(part).all() for part in (posterior.mean, posterior.sd, posterior.factor)):
                    raise FloatingPointError("the posterior is not finite")
                self.capped_values = posterior.value.capped if posterior.value else None
                if trainer.model.learns_early and self._outages.tracker.may_be_broken_variant(
                    counts.open, counts.open_converted
                ):
                    posterior = with_probe(posterior)
                return self._for_today(posterior, trainer.features)
        if self._last_good is None:
            last = self._host.last_snapshot(self.name)
            usable = last is not None and last.origin.era == definition.era
            self._last_good = (last.posterior, last.features) if last and usable else self._prior()
        return self._for_today(*self._last_good)

    def summary(self, counts: Counts, watermark_ms: int, catalog: Catalog) -> Summary:
        trainer = self._trainer
        self.findings = [
            *self.health.findings(self._outages.found, watermark_ms),
            check_caps(counts, self.capped_values),
        ]
        weight_bytes = (20 if trainer.goal.value else 8) * trainer.features.size
        return Summary(
            counts=counts,
            watermark_ms=watermark_ms or None,
            context_seen=_commonest(
                _renamed(trainer.context_seen, self.catalog, catalog), _CONTEXT_SEEN_BYTES - weight_bytes
            ),
            delays=trainer.delays.histogram(),
            dropped_context=self._state.dropped_context,
            shipped_spans=self.definition.shipped_spans,
            shares=self.definition.shares,
            unconverged=trainer.model.unconverged,
            relearned=self._progress(),
            set_aside=self.fault,
            capped_values=self.capped_values,
            by_metric=self.by_metric,
            health=self.findings,
        )

    def record(self) -> TrialRecord:
        return TrialRecord(self.log.index(), self.definition.ignored, tuple(self._outages.found))

    def state(self, open_trials: int) -> ExperimentState:
        self.counters()
        self._state.counts.open, self._state.outages = open_trials, self._outages.state()
        self._state.health = self.health.state()
        return self._state

    def trainer_version(self) -> tuple[str, int, int, int, int] | None:
        """Changes whenever `trainer_state` does. None if the trainer has failed, and is not to be stored."""
        trainer = self._trainer
        if trainer.edition == _FAILED:
            return None
        return (
            self.definition.era,
            trainer.edition,
            trainer.position,
            trainer.features.size,
            hash(trainer.features.catalog.bins),
        )

    def trainer_state(self) -> TrainerState:
        return self._trainer.state(self.definition.era)

    def observed(self, open_trials: OpenTrials) -> OpenTrials:
        """The join's open trials, marked as settled ones are with the metrics that they have observed."""
        return lambda: map(self._observed, open_trials())

    def _observed(self, trials: Trials) -> Trials:
        """A trial knows nothing of a metric that has been retired, or that was added after its window opened."""
        if trials.metrics is None:
            return trials
        definition, observed = self.definition, np.zeros(len(trials), np.uint32)
        for name in definition.experiment.other_metrics:
            observed[trials.time_ms >= definition.added_ms.get(name, 0)] |= 1 << definition.catalog.metrics.index(name)
        return replace(trials, metrics=trials.metrics & observed, observed=observed)

    def _record_and_learn(self, trials: Trials, behind: bool) -> None:
        page, trainer = Page(trials, self.definition.catalog.sizes), self._trainer
        self.log.append(page)
        if not behind and trainer.edition != _FAILED and len(trials) <= trainer.most_rows:
            with self._guarded("learning"):
                trainer.learn(page, self.definition, self._outages.found)

    def _now_unknown(self, spans: list[Span]) -> None:
        if any(start_ms <= self._state.latest_ms for start_ms, _ in spans):
            self._state.edition += 1
        for outage in self._outages.take_news():
            self._host.took_step(self.name, describe_outage(outage))

    def _at_end(self, trainer: Trainer) -> bool:
        return trainer.position >= self.log.rows and trainer.sizes == self.definition.catalog.sizes

    def _new_trainer(self, edition: int, bins: tuple[Column, ...] = ()) -> Trainer:
        experiment = self.definition.experiment
        catalog = self.definition.catalog.as_of(self._state.first_sizes)
        return Trainer(catalog, bins, experiment.model, experiment.goal, experiment.window_ms, edition)

    def _fit(self, bins: tuple[Column, ...]) -> bool:
        """Whether today's model has room for these."""
        definition = self.definition
        return not bins or max(len(each.values) for each in bins) <= definition.catalog.room_for_bins(
            definition.experiment
        )

    def _prior(self) -> tuple[Posterior, Features]:
        features = self._trainer.features
        return Posterior(np.zeros(features.size, np.float32), np.ones(features.size, np.float32)), features

    def _for_today(self, posterior: Posterior, features: Features) -> Posterior:
        bins, interactions = features.catalog.bins, self.definition.experiment.model.interactions
        self.catalog = catalog = self.definition.catalog.with_bins(bins if self._fit(bins) else ())
        if (features.catalog.sizes, features.interactions) == (catalog.sizes, interactions):
            return posterior
        return moved(posterior, features, Features(catalog, interactions))

    def _progress(self) -> float | None:
        if not self.has_work:
            return None
        reader = self._successor if self._outdated else self._trainer
        return reader.position / max(self.log.rows, 1) if reader else 0.0

    @contextmanager
    def _guarded(self, doing: str, *, spoils: bool = True) -> Iterator[None]:
        """Whatever goes wrong with one model, the other experiments go on. `spoils`: it leaves the trainer unusable."""
        try:
            yield
        except Unavailable:
            raise
        except Exception as error:
            self._host.failed(self.name, error)
            self.set_aside(f"{doing} failed ({type(error).__name__}: {error})")
            if spoils:
                self._trainer = self._new_trainer(_FAILED)


def _basis(definition: Definition) -> object:
    """What was learned has to be learned again if this changes."""
    experiment = definition.experiment
    guardrails = experiment.guardrails and (experiment.guardrails, experiment.control_layout)
    return definition.ignored, experiment.model, sorted(experiment.goal.signals), guardrails


def _first_converted_ms(open_trials: Callable[[], Iterator[Trials]]) -> int:
    return min(int(trials.time_ms[trials.heard_from].min(initial=MAX_TIME_MS)) for trials in open_trials())


def _renamed(seen: dict[str, dict[str, int]], old: Catalog, new: Catalog) -> dict[str, dict[str, int]]:
    """From the names of one catalog's bins to those of another that has the same bins."""
    names = {
        one.name: dict(zip(one.values, other.values, strict=True))
        for one, other in zip(old.bins, new.bins, strict=True)
    }
    return seen | {key: {own.get(name, ""): n for name, n in seen.get(key, {}).items()} for key, own in names.items()}


def _commonest(seen: dict[str, dict[str, int]], room: int) -> dict[str, dict[str, int]]:
    """The commonest context values, as many as take about this many bytes (and at least 10,000 bytes' worth)."""
    kept: dict[str, dict[str, int]] = {key: {} for key in seen}
    room = max(room, 10_000)
    for count, key, value in sorted(((n, k, v) for k, own in seen.items() for v, n in own.items()), reverse=True):
        if (room := room - len(value.encode()) - 12) < 0:
            break
        kept[key][value] = count
    return kept
