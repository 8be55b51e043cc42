"""Gathers the evidence on falls in conversions from the latest trials, without waiting for their windows to close.

A young trial is judged again at each look, as its conversion gets time to come. Once it is neither young nor among the
latest, its evidence is stored and a cursor moves past it. So a look costs the same however long the window is.
"""

from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from stream.arrays import Packed, Singles
from stream.experiment.revisions import Definition
from stream.learn.daily_cycle import DailyCycle
from stream.learn.delays import usual_grace_ms
from stream.learn.fall_evidence import FallEvidence
from stream.learn.recent import Judged, OpenSample, TrialSample
from stream.learn.selection import Selection
from stream.learn.spellings import Spellings, spelled
from stream.learn.subjects import Subjects
from stream.learn.trainer import Trainer
from stream.model.pieces import most_rows
from stream.records.counts import Counts
from stream.records.pages import Page
from stream.records.posterior import Posterior
from stream.records.reactions import FallWatchState, Reactions
from stream.records.trials import Trials

_LEAST_CONVERSIONS = 100  # with fewer, the model's rates are guesses, and it moves quickly by itself
_LOOK_EVERY = 100  # impressions
_MOST_WAITING = 1_000  # settled trials, which have to be stored until the next look
_STILL_JUDGED = 12_000  # the latest open trials, which are judged again at each look
_LEAST_ROWS = 4_096  # that a look may take, however wide the page
_PRESENT = 2_000  # the latest trials, which show what is being served
# On a busy site a few visitors tell all that is needed. So a probe takes the share, within these bounds, that brings
# so many conversions before its first results can be seen.
_SHARES, _IN_FLIGHT = (0.05, 0.5), 80
_CAUTION_FADES = 150_000  # impressions
_CAUTION_MARGIN = 0.9  # each unit of caution lowers by this factor the rate that is taken to be ordinary


class FallLook(NamedTuple):
    """What one look at the latest trials has found."""

    until_ms: int  # conversions are complete up to this time
    trials: int  # in the whole experiment
    subjects: Subjects
    evidence: FallEvidence  # since the last restart
    present: Judged  # the latest trials
    most_share: float  # of the visitors, that a probe or a retest may take
    cycle: DailyCycle
    weights: Singles  # of the rate
    wants_probe: bool  # the model asks for a probe


class FallWatch:
    def __init__(self, state: FallWatchState, spellings: Spellings) -> None:
        self._state, self._spellings = state, spellings
        self._settled = TrialSample([Page.from_bytes(state.settled).trials] if state.settled else [], *state.sampling)

    @property
    def from_ms(self) -> int:
        """The next look needs the open trials from this time on."""
        return self._state.cursor_ms

    @property
    def caution(self) -> float:
        """How many alarms have lately come to nothing."""
        return self._state.caution

    def grow_cautious(self) -> None:
        self._state.caution += 1

    def is_due(self, counts: Counts) -> bool:
        if not self._state.looked_at:
            return counts.converted + counts.open_converted >= _LEAST_CONVERSIONS
        return counts.trials >= self._state.looked_at + _LOOK_EVERY or self._settled.given >= _MOST_WAITING

    def settled(self, trials: Trials) -> None:
        if self._state.looked_at:
            self._settled.add(trials, self.from_ms)

    def state(self) -> FallWatchState:
        state, sample = self._state, self._settled
        state.settled, state.sampling = b"", (sample.stride, sample.given)
        if sample.parts:
            sample.parts = [Trials.concatenated(sample.parts)]
            state.settled = Page(sample.parts[0], (0,) * sample.parts[0].codes.shape[1]).to_bytes()
        return state

    def hold_weights(self, look: FallLook | None) -> None:
        """Later looks use this one's weights, until it is called with None.

        The model learns from a probe's trials too, so its own weights would explain away part of what they show.
        """
        self._state.held_weights = look and Packed.of(look.weights)

    def restart(self, look: FallLook) -> None:
        """After a step the layouts or the ratios are new, so the tests start again from this look."""
        self._state.cursor_ms, self._state.evidence, self._state.hours = look.until_ms, {}, look.cycle.state()

    def forget_evidence(self) -> None:
        self._state.evidence = {}

    def look(
        self,
        still_open: OpenSample,
        watermark_ms: int,
        lateness_ms: int,
        trainer: Trainer,
        posterior: Posterior,
        definition: Definition,
        reactions: Reactions,
        counts: Counts,
    ) -> FallLook | None:
        """`still_open` samples the open trials since `from_ms`, and `posterior` is the trainer's latest."""
        state, experiment, features = self._state, definition.experiment, trainer.features
        news, state.looked_at = counts.trials - state.looked_at, counts.trials
        state.caution *= float(np.exp(-news / _CAUTION_FADES))
        until_ms = watermark_ms - max(min(experiment.grace_ms, usual_grace_ms(experiment.window_ms)), lateness_ms)
        settled, self._settled = self._settled.parts, TrialSample()
        state.cursor_ms = max([state.cursor_ms, *(int(part.time_ms.max()) + 1 for part in settled)])
        trials, unheard = _counted([*settled, *still_open.parts], until_ms, trainer, definition)
        if not len(trials):
            return None

        if state.features != (features_hash := xxh3_64_intdigest(features.hashes.tobytes())):
            state.features, state.evidence, state.held_weights = features_hash, {}, None
        subjects = Subjects(spelled(features.catalog, self._spellings, lambda key, reading: None, ()), reactions.falls)
        weights = state.held_weights.unpack(np.float32) if state.held_weights else posterior.rate_weights
        judged = Judged.of(trials, subjects, features, weights, trainer.delays, until_ms)
        if reactions.probe and reactions.probe.context:
            judged = judged.only(subjects.within(reactions.probe.context))
        # Counted in rows of a thin sample, the latest trials would reach back for ever, and the sample stay thin.
        latest = _STILL_JUDGED // max(1, round(still_open.total / (len(trials) + unheard)))
        if (old := min(len(trials) - latest, int(np.count_nonzero(judged.arrived > 0.5)) - 1)) > 0:
            state.cursor_ms = max(state.cursor_ms, int(trials.time_ms[old]))

        # A fall teaches nothing about the usual day, unless a probe has found it harmless.
        teaches = not state.held_weights and not any(fall.kind == "page" and fall.is_stop for fall in reactions.falls)
        cycle, evidence = DailyCycle(state.hours), FallEvidence(state.evidence, subjects.count)
        cursor = int(trials.time_ms.searchsorted(state.cursor_ms))
        for is_final, part in ((True, judged.rows(slice(cursor))), (False, judged.rows(slice(cursor, None)))):
            if len(part.time_ms):
                cycle.add(part.time_ms, part.converted * teaches, part.expected * teaches)
                usual, lowest = cycle.usual(part.time_ms)
                evidence.add(part, subjects, usual, lowest * _CAUTION_MARGIN**state.caution)
                if is_final:
                    state.hours, state.evidence = cycle.state(), evidence.state(subjects.ratios < 1)

        present = judged.rows(slice(-_PRESENT, None))
        in_flight = (news + unheard) * float(present.rates.mean())  # between a step and its first results
        return FallLook(
            until_ms=until_ms,
            trials=counts.trials,
            subjects=subjects,
            evidence=evidence,
            present=present,
            most_share=min(max(_IN_FLIGHT / max(in_flight, 1), _SHARES[0]), _SHARES[1]),
            cycle=cycle,
            weights=weights,
            wants_probe=trainer.model.wants_probe,
        )


def _counted(parts: list[Trials], until_ms: int, trainer: Trainer, definition: Definition) -> tuple[Trials, int]:
    """Those of these trials that are to be judged, in order of time; and how many are too new for that."""
    if not parts:
        return Trials.empty(0), 0
    trials = Trials.concatenated(parts) if len(parts) > 1 else parts[0]
    if (trials.time_ms[1:] < trials.time_ms[:-1]).any():
        trials = trials[np.argsort(trials.time_ms, kind="stable")]
    heard = int(trials.time_ms.searchsorted(until_ms))
    stride = 1 + heard // max(_LEAST_ROWS, most_rows(trainer.features) // 4)  # a wide page's predictions are slow
    page = Page(trials[np.arange(0, heard, stride)] if stride > 1 else trials[:heard], ())
    return Selection().select(page, definition.ignored, ()), len(trials) - heard
