"""One experiment while it runs. Its trials go to each of its parts: health, outages, training, guardrails and falls."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Generic
from weakref import ref

import numpy as np
from msgspec.structs import replace

from stream.arrays import Flags, Ints
from stream.experiment.catalog import Catalog
from stream.experiment.revisions import Definition
from stream.experiment.spans import MAX_TIME_MS, Span, format_time
from stream.health.falls import check_variants
from stream.health.live import check_caps
from stream.join.open_trials import OpenTrials, ReadTrials
from stream.learn.counting import Counting
from stream.learn.fall_watch import FallWatch
from stream.learn.guardrails import Guardrails
from stream.learn.health import HealthLog
from stream.learn.host import Host
from stream.learn.open_counts import count_open
from stream.learn.outages import Outages, describe_outage, too_old_to_check
from stream.learn.reactor import Reactor
from stream.learn.recent import OpenSample
from stream.learn.reuse import Moment, Reused
from stream.learn.selection import without_broken
from stream.learn.spellings import Lookup, remember, spelled
from stream.learn.trainer import Trainer
from stream.learn.training import ModelVersion, Training
from stream.learn.trial_log import AnyTrialLog
from stream.model.serving import lowered
from stream.records.checkpoint import ExperimentState, TrainerState
from stream.records.counts import CappedValues, Counts
from stream.records.definitions import StoredDefinition
from stream.records.health import Finding, OpenCounts
from stream.records.pages import Page
from stream.records.posterior import Posterior
from stream.records.reactions import BrokenSpan, Reactions
from stream.records.snapshot import TrialRecord
from stream.records.trials import Trials
from stream.records.withdrawals import ControlTraffic, Withdrawal, all_withdrawn


class LiveExperiment(Generic[AnyTrialLog]):
    def __init__(self, state: ExperimentState, trainer: TrainerState | None, log: AnyTrialLog, host: Host) -> None:
        self._state, self.log = state, log
        self.training = Training(state, trainer, log, host, self._learn)
        self.name, self.number, self.since_ms = self.definition.experiment.name, state.number, state.since_ms
        self.capped_values: CappedValues | None = None  # as of the last posterior, if the goal has a value
        self.findings: list[Finding] = []  # as of the last check
        self._tell = partial(host.took_step, self.name)
        self.counting = Counting(state)
        self.guardrails = Guardrails(state.guardrails, self._tell)
        self.health = HealthLog(state.health, self.definition)
        self._outages = Outages(state.outages)
        self._watch = FallWatch(state.fall_watch, state.spellings)
        self._reactor = Reactor(state.reactor, self._watch, self._tell)
        self._posterior, self._open_counts = Reused[Posterior](), Reused[OpenCounts]()
        self._served: tuple[Posterior, object] | None = None

    @property
    def definition(self) -> Definition:
        return self.training.definition

    @property
    def fault(self) -> str | None:
        return self._state.fault

    @property
    def has_work(self) -> bool:
        return self.training.has_work

    @property
    def withdrawn(self) -> tuple[Withdrawal, ...]:
        return all_withdrawn(self.definition, self.guardrails.withdrawn)

    @property
    def by_metric(self) -> dict[str, int]:
        """For each signal and guardrail, the settled trials in which it happened."""
        return {name: self._state.by_metric.get(name, 0) for name in self.definition.experiment.other_metrics}

    @property
    def reactions(self) -> Reactions:
        return self._state.reactor.reactions

    @property
    def decided(self) -> object:
        """Changes when making a snapshot has changed the state that is to be stored."""
        return self.fault, self.guardrails.withdrawn, self._state.fall_watch.looked_at

    @property
    def control_traffic(self) -> ControlTraffic:
        """What the guardrails want, as far as that sends nobody to a demoted variant of the control."""
        wanted, control = self.guardrails.control_traffic, self.definition.experiment.control_layout or {}
        broken = {fall.slot for fall in self.reactions.demoted if control.get(fall.slot) == fall.variant}
        by_slot = {slot: share for slot, share in wanted.by_slot.items() if slot not in broken}
        return ControlTraffic(0.0 if broken else wanted.whole, by_slot)

    def redefine(self, definition: Definition, *, relearn: bool) -> None:
        old, self._state.definition = self.definition, StoredDefinition.of(definition)
        if self.training.redefine(definition):
            self._state.dropped_context = []
        self.guardrails.redefine(old, definition)
        self.health.redefine(definition)
        with self._reacting():
            self._reactor.redefine(old, definition, self.withdrawn, self.health.latest_ms + 1)
        if relearn or _basis(definition) != _basis(old):
            self.training.relearn()
            self._state.fault = None

    def count_unmatched(self, time_ms: Ints, unnamed: Flags, weight: float) -> None:
        self.health.unmatched(time_ms, unnamed, weight, self.training.trainer.delays.histogram())

    def settle(self, trials: Trials) -> None:
        experiment, catalog = self.definition.experiment, self.definition.catalog
        trials, ongoing = self._observed(trials), self._outages.ongoing
        self.counting.settled(trials, catalog.metrics)
        # A broken variant's trials would look like a stop of all conversions.
        if len(working := without_broken(trials, self.reactions.left_out)):
            self._now_unknown(self._outages.settled(working, experiment.window_ms, experiment.grace_ms))
        if ongoing and ongoing != self._outages.ongoing:
            end_ms = next(end for start, end, _ in self._outages.found if start <= ongoing[0] < end)
            self._reactor.tell_of_stop(f"conversions are back, for the trials from {format_time(end_ms)}")
        self._state.latest_ms = max(self._state.latest_ms, int(trials.time_ms.max()))
        trials = trials.with_codes(catalog.padded(trials.codes))
        self.health.settled(trials)
        if self.training.trainer.model.learns_early:
            self._watch.settled(trials)
        self.training.append(trials)

    def conversions_came_late(self, time_ms: Ints, missed_ms: Ints, watermark_ms: int) -> None:
        """Takes the sorted times of conversions that missed their grace, and of the trials that settled without one."""
        timing = self.definition.experiment.window_ms, self.definition.experiment.grace_ms
        self._now_unknown(self._outages.came_late(time_ms, missed_ms, watermark_ms, *timing))
        self.health.came_late(np.r_[missed_ms, too_old_to_check(time_ms, watermark_ms, *timing)])

    def lose_trials(self, start_ms: int, end_ms: int) -> None:
        """Those dated in this span may lack a conversion that will never be read."""
        self._now_unknown(self._outages.lost(start_ms, end_ms))

    def trust(self, span: Span) -> None:
        """A person says that the outcomes in this span are right as they are."""
        self._outages.dismiss(span)
        self._reactor.falls.trust(span)

    def look_ahead(self, open_trials: OpenTrials, count: int) -> None:
        """Lets the open trials, of which there are so many, have their say in the bins. That may make work."""
        trainer, definition = self.training.trainer, self.definition
        if definition.catalog.binned_places and not self.has_work and trainer.binning.wants_open(count):
            with self.training.guarded("fitting its bins", spoils=False):
                counted = trainer.counted(open_trials.sample, definition, self._outages.found)
                trainer.binning.look_ahead(counted, count, definition)

    def remember_spellings(self, catalog: Catalog) -> None:
        remember(self._state.spellings, catalog)

    def spelled_catalog(self, recent: Lookup) -> Catalog:
        """Of the last posterior, with names for its common texts."""
        spellable = self.training.trainer.binning.spellable
        self.remember_spellings(catalog := spelled(self.training.catalog, self._state.spellings, recent, spellable))
        return catalog

    def counts(self, open_trials: int, open_converted: int) -> Counts:
        return self.counting.counts(self.training.trainer.selection.left_out, open_trials, open_converted)

    def counters(self) -> dict[str, int]:
        return self.counting.counters(self.training.trainer, behind=self.training.behind)

    def latest_ms(self, open_trials: OpenTrials) -> int:
        """The time of its latest impression. After an upgrade, the health log has not seen those that were open."""
        known_ms = max(self._state.latest_ms, self.health.latest_ms)
        return max([known_ms, *(int(trials.time_ms.max()) for trials in open_trials.since(known_ms)[1])])

    def check_guardrails(self, open_trials: OpenTrials, counts: Counts, watermark_ms: int) -> None:
        """May withdraw variants. It waits while the trials are being learned again, since the evidence is then void."""
        definition, training, guardrails = self.definition, self.training, self.guardrails
        if not definition.experiment.guardrails or self.fault or not training.is_of_this_edition:
            return
        if guardrails.is_due(counts, definition.experiment, behind=training.behind):
            with training.guarded("checking its guardrails", spoils=False):
                look = training.trainer.guardrails.look(
                    lambda count: map(self._observed, open_trials.both_ends(count)),
                    watermark_ms,
                    definition,
                    guardrails.open_at_each_end,
                    guardrails.slow_metrics,
                )
                guardrails.act(look, definition, self._state.latest_ms, behind=training.behind)

    def posterior(self, open_trials: OpenTrials, counts: Counts, watermark_ms: int, lateness_ms: int) -> Posterior:
        """The one to serve. Working it out may start or end a probe or a demotion."""
        definition, behind = self.definition, self.training.behind
        early = (lambda: map(self._observed, open_trials.sample())) if counts.open and not behind else None

        def work_out(trainer: Trainer) -> Posterior:
            learn = partial(self._learned, trainer, early, watermark_ms)
            if early and trainer.model.learns_early:
                basis = ref(trainer), *self._outages.found, *self._reactor.falls.stops, self.reactions.left_out
                served = definition, self.guardrails.withdrawn, dict(self.reactions.steps)
                now = Moment(counts, watermark_ms, definition.experiment.window_ms)
                posterior = self._posterior.get(learn, now, basis, served)
            else:
                posterior = learn()
            if trainer.model.learns_early and not behind and self._watch.is_due(counts):
                young = OpenSample.of(open_trials, self._watch.from_ms) if counts.open else OpenSample([], 0)
                look = self._watch.look(
                    young, watermark_ms, lateness_ms, trainer, posterior, definition, self.reactions, counts
                )
                with self._reacting():
                    self._reactor.act(look, definition, self.withdrawn, self._state.latest_ms)
            return lowered(posterior, trainer.features, self.reactions.demoted)

        posterior = self.training.posterior(work_out)
        self._served = posterior, self._serving_basis()
        return posterior

    def last_posterior(self) -> Posterior | None:
        """None if more than the trials has changed since it was worked out."""
        return self._served[0] if self._served and self._served[1] == self._serving_basis() else None

    def open_counts(self, open_trials: OpenTrials, counts: Counts, watermark_ms: int) -> OpenCounts | None:
        definition = self.definition
        now = Moment(counts, watermark_ms, definition.experiment.window_ms)
        count = partial(count_open, open_trials, definition, self.health.variants)
        return self._open_counts.get(count, now, definition) if counts.open else None

    def watch(self, open_trials: OpenTrials, counts: Counts, watermark_ms: int, lateness_ms: int) -> bool:
        """May withdraw, probe or demote, as a snapshot may. Returns whether a health check has changed its level."""
        self.check_guardrails(open_trials, counts, watermark_ms)
        if self.training.trainer.model.learns_early and self._watch.is_due(counts):
            self.posterior(open_trials, counts, watermark_ms, lateness_ms)
        before = [finding.level for finding in self.findings]
        return before != [finding.level for finding in self.check_health(counts, watermark_ms)]

    def check_health(self, counts: Counts, watermark_ms: int) -> list[Finding]:
        self.findings = [
            *self.health.findings(self._outages.found, watermark_ms),
            check_caps(counts, self.capped_values),
            check_variants(self.reactions, self.definition),
        ]
        return self.findings

    def record(self) -> TrialRecord:
        return TrialRecord(self.log.index(), self.definition.ignored, tuple(self._outages.found))

    def state(self, open_trials: int) -> ExperimentState:
        self.counters()
        self._state.counts.open, self._state.outages = open_trials, self._outages.state()
        self._state.health, self._state.fall_watch = self.health.state(), self._watch.state()
        return self._state

    def trainer_version(self) -> ModelVersion | None:
        return self.training.version

    def trainer_state(self) -> TrainerState:
        return self.training.trainer.state(self.definition.era)

    def _serving_basis(self) -> object:
        return ref(self.training.trainer), self.definition, self.decided, self.reactions.demoted

    def _observed(self, trials: Trials) -> Trials:
        """A trial knows nothing of a metric that has been retired, or that was added after its window opened."""
        if trials.metrics is None:
            return trials
        definition, observed = self.definition, np.zeros(len(trials), np.uint32)
        for name in definition.experiment.other_metrics:
            observed[trials.time_ms >= definition.added_ms.get(name, 0)] |= 1 << definition.catalog.metrics.index(name)
        return replace(trials, metrics=trials.metrics & observed, observed=observed)

    def _learn(self, trainer: Trainer, page: Page) -> None:
        kept = trainer.learn(page, self.definition, self._outages.found, self.reactions.left_out)
        with self._reacting():
            self._reactor.falls.trained(trainer.position, kept, page.trials)

    def _learned(self, trainer: Trainer, early: ReadTrials | None, watermark_ms: int) -> Posterior:
        """The model's own posterior."""
        outages = self._outages.found
        if early and self._outages.ongoing:
            outages = self._outages.for_open_trials(_first_converted_ms(early))
        outages = [*outages, *((*span, "stopped") for span in self._reactor.falls.stops)]
        posterior = trainer.posterior(early, watermark_ms, self.definition, outages, self.reactions.left_out)
        if not all(np.isfinite(part).all() for part in (posterior.mean, posterior.sd, posterior.triangle)):
            raise FloatingPointError("the posterior is not finite")
        self.capped_values = posterior.value.capped if posterior.value else None
        return posterior

    @contextmanager
    def _reacting(self) -> Iterator[None]:
        """Follows up what the reactor does meanwhile."""
        before, latest_ms = self.reactions, self._state.latest_ms
        yield
        if before.left_out == self.reactions.left_out:
            return
        if _until(before.left_out, latest_ms) != _until(self.reactions.left_out, latest_ms):
            self.training.relearn()
        for fall in self.reactions.demoted:
            if fall.is_stop and not before.is_demoted(fall.slot, fall.variant):
                self._now_known(fall.start_ms)

    def _now_known(self, start_ms: int) -> None:
        """What seemed to be a stop of all conversions from about this time was a broken variant."""
        if self._outages.blame_variant(start_ms):
            self.training.relearn()

    def _now_unknown(self, spans: list[Span]) -> None:
        if any(start_ms <= self._state.latest_ms for start_ms, _ in spans):
            self.training.relearn_next()
        for outage in self._outages.take_news():
            (self._reactor.tell_of_stop if outage[2] == "stopped" else self._tell)(describe_outage(outage))


def _basis(definition: Definition) -> object:
    """What was learned has to be learned again if this changes."""
    experiment = definition.experiment
    guardrails = experiment.guardrails and (experiment.guardrails, experiment.control_layout)
    return definition.ignored, experiment.model, sorted(experiment.goal.signals), guardrails


def _until(spans: tuple[BrokenSpan, ...], last_ms: int) -> list[BrokenSpan]:
    return [replace(span, end_ms=min(span.end_ms, last_ms + 1)) for span in spans if span.start_ms <= last_ms]


def _first_converted_ms(open_trials: ReadTrials) -> int:
    return min(int(trials.time_ms[trials.has_goal_event].min(initial=MAX_TIME_MS)) for trials in open_trials())
