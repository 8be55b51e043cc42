"""Gathers one experiment's evidence for the health checks, and runs them when it has grown."""

from collections.abc import Sequence

import numpy as np

from stream.arrays import Array, Codes, Flags, Floats, Ints
from stream.experiment.revisions import Definition
from stream.experiment.spans import MAX_TIME_MS
from stream.health.live import check_evidence
from stream.health.period_counts import COUNTS
from stream.jit import kernel
from stream.learn.arrived import Arrived, Totals
from stream.learn.health_periods import STEPS_MS, HealthPeriods
from stream.learn.health_sample import HealthSampler
from stream.learn.rejections import Kind
from stream.learn.visitor_cap import VisitorCap
from stream.records.checkpoint import Outage
from stream.records.health import Finding, HealthState
from stream.records.snapshot import Snapshot
from stream.records.trials import PERIOD_MS, Trials

MAX_VARIANTS = 2_048  # later ones are not counted
_GROWTH = 1.02  # the checks are run again when any count has grown by this much, or a minute has passed


class HealthLog:
    def __init__(self, state: HealthState, definition: Definition) -> None:
        self._state, self._periods = state, HealthPeriods(state)
        # Frequent visitors add more noise than evidence. This cap is given no times, so it never starts a new day.
        self._cap = VisitorCap()
        self._checked: tuple[object, Floats, list[Finding]] | None = None
        self.redefine(definition)

    def redefine(self, definition: Definition) -> None:
        state, columns, holdout = self._state, definition.catalog.columns, definition.experiment.holdout
        self._definition, self._checked = definition, None
        share = holdout.share if holdout and not definition.shipped else 0.0
        # Callers may keep a visitor's arm for any length of time, so every share that has been in force stays possible.
        earlier = state.shares if state.shares and state.first_ms else ()
        state.shares = min([share, *earlier]), max([share, *earlier])

        every = [(at, code) for at, column in enumerate(columns) if column.is_slot for code in column.codes.values()]
        state.variants = list(dict.fromkeys([*state.variants, *every]))[:MAX_VARIANTS]
        self._places = np.full((len(columns), 1 + max(definition.catalog.sizes)), -1, np.int32)  # by column and code
        self._places[tuple(np.transpose(state.variants))] = np.arange(len(state.variants))
        self._slots = np.flatnonzero([column.name in definition.experiment.slots for column in columns])
        self._keys = np.flatnonzero([column.name in definition.experiment.context for column in columns])
        self._periods.widen(len(columns))
        self._sampler = HealthSampler(state, definition, self._periods, self._cap, self._places)

    @property
    def variants(self) -> Sequence[tuple[int, int]]:
        """The catalog's column and code of those that are counted."""
        return self._state.variants

    @property
    def latest_ms(self) -> int:
        """The time of the latest impression."""
        return self._state.latest_ms

    def published(self, snapshot: Snapshot, experiments: int) -> None:
        self._sampler.published(snapshot, experiments)

    def arrived(self, arrived: Arrived, totals: Totals, experiments: int, watermark_ms: int) -> None:
        state, passed_ms = self._state, 0
        # In a backlog, starting a period each minute would take a large group longer than reading its events.
        if state.step_ms < (least_ms := min(experiments * STEPS_MS[0], PERIOD_MS)):
            self._periods.regroup(np.zeros(0, np.int64), least_ms)
        if totals.received > totals.late:
            passed_ms = max(0, totals.last_ms - (state.latest_ms or totals.first_ms))
            state.first_ms = min(state.first_ms or totals.first_ms, totals.first_ms)
            state.latest_ms = max(state.latest_ms, totals.last_ms)
            self._count_impressions(arrived, totals)
        if totals.late:  # one may be dated years ago, which would only add periods
            self._add_now("late_impressions", totals.late, watermark_ms)
        self._sampler.arrived(arrived, totals, experiments, passed_ms)

    def settled(self, trials: Trials) -> None:
        period, evidence = self._periods.of(trials.time_ms), self._periods.evidence
        earned = trials.conversions.astype(np.float64) if trials.value is None else trials.value
        totals = evidence.trials, evidence.converted, evidence.earned
        by_variant = evidence.variant_trials, evidence.variant_earned
        _count_trials(period, trials.codes, trials.conversions, earned, self._slots, self._places, *totals, *by_variant)

    def unmatched(self, time_ms: Ints, unnamed: Flags, weight: float, delays: Sequence[tuple[int, int]]) -> None:
        """Takes a sample of the goal's conversions that matched nothing, and the histogram of the others' delays.

        Each is dated back to when its impression would have been. The earliest are left out, since many of them come
        from visits before the experiment began, and they would seem to belong to whichever variant had traffic then.
        """
        if first_ms := self._state.first_ms:
            kept, shown_ms = time_ms >= first_ms + _quantile_ms(delays, 0.9), time_ms - _quantile_ms(delays, 0.5)
            self._add_lost("unmatched", shown_ms[kept], weight)
            self._add_lost("unnamed", shown_ms[kept & unnamed], weight)

    def saw_foreign(self, time_ms: Ints, counts: Ints) -> None:
        """Takes how many impressions there were at these times, of experiments that the group does not have."""
        if first_ms := self._state.first_ms:
            since = time_ms >= first_ms
            period = self._periods.of(np.minimum(time_ms[since], self._state.latest_ms))
            np.add.at(self._periods.evidence.foreign, period, counts[since])

    def came_late(self, time_ms: Ints) -> None:
        if first_ms := self._state.first_ms:
            self._add_lost("late_conversions", time_ms[time_ms >= first_ms])

    def rejected(self, kind: Kind, count: float, now_ms: int) -> None:
        """Their own times may be what is wrong with them."""
        self._add_now(f"rejected_{kind}", count * self._share_at(np.array([MAX_TIME_MS]))[0], now_ms)

    def rejected_by_ingest(self, kind: Kind, time_ms: Sequence[int], began_ms: int) -> None:
        """Ingest may be far behind, so each has its own time. Those from before the experiment began are left out."""
        first_ms, latest_ms = min(self._state.first_ms or began_ms, began_ms), self._state.latest_ms or began_ms
        self._add_lost(
            f"rejected_{kind}", np.array([each for each in time_ms if each >= first_ms], np.int64), 1, latest_ms
        )

    def findings(self, outages: Sequence[Outage], watermark_ms: int) -> list[Finding]:
        evidence, state = self._periods.evidence, self._state
        totals = np.array([np.abs(getattr(evidence, name)).sum() for name in COUNTS])
        basis = list(outages), watermark_ms // STEPS_MS[0]
        if self._checked is None or self._checked[0] != basis or (totals > _GROWTH * self._checked[1]).any():
            self._checked = (
                basis,
                totals,
                check_evidence(self._definition, evidence, state.step_ms, state.variants, outages),
            )
        return self._checked[2]

    def state(self) -> HealthState:
        return self._periods.state()

    def _count_impressions(self, arrived: Arrived, totals: Totals) -> None:
        batch, arrivals, step_ms = arrived.batch, arrived.arrivals, self._state.step_ms
        start_ms, on_time = self._periods.evidence.start_ms, totals.received - totals.late
        if len(start_ms) and 0 <= totals.first_ms - start_ms[-1] <= totals.last_ms - start_ms[-1] < step_ms:
            self._periods.evidence.impressions[-1] += on_time
            self._periods.evidence.opened[-1] += totals.opened
        else:
            rows = slice(None) if on_time == len(batch.key) else arrived.rows(totals.number, ~arrivals.late)
            period = self._periods.of(batch.time_ms[rows])
            _count_opened(
                period, arrivals.opened[rows], self._periods.evidence.impressions, self._periods.evidence.opened
            )
        if totals.mixed:
            self._periods.add("mixed", batch.time_ms[arrived.rows(totals.number, arrivals.mixed)])
        for column in self._keys.tolist() if totals.without_context else ():
            rows = arrived.rows(totals.number, (batch.codes[:, column] == 0) & ~arrivals.late)
            period = self._periods.of(batch.time_ms[rows])
            self._periods.evidence.missing[:, column] += np.bincount(
                period, minlength=len(self._periods.evidence.start_ms)
            )

    def _add_lost(self, name: str, time_ms: Ints, weight: float = 1.0, latest_ms: int = 0) -> None:
        """Nothing says whose these events are, so each counts for the chance that its visitor was taking part."""
        shares = self._share_at(time_ms)
        for share in np.unique(shares[shares > 0]).tolist():
            self._periods.add(
                name, np.minimum(time_ms[shares == share], latest_ms or self._state.latest_ms), weight * share
            )

    def _share_at(self, time_ms: Ints) -> Floats:
        starts_ms = [start_ms for start_ms, _ in self._definition.shares]
        shares = np.array([1.0, *(share for _, share in self._definition.shares)])
        return shares[np.searchsorted(starts_ms, time_ms, "right")]

    def _add_now(self, name: str, count: float, now_ms: int) -> None:
        """Dated as the latest impression, or as `now_ms` before the first."""
        self._periods.add(name, np.array([self._state.latest_ms or now_ms]), count)


def _quantile_ms(delays: Sequence[tuple[int, int]], share: float) -> int:
    """The start of the bin in which this share of the conversions have come."""
    arrived = np.cumsum([count for _, count in delays])
    place = int(arrived.searchsorted(share * arrived[-1]))
    return delays[place - 1][0] if place else 0


@kernel
def _count_opened(period: Ints, is_trial: Flags, impressions: Floats, opened: Floats) -> None:
    for row, at in enumerate(period):
        impressions[at] += 1
        opened[at] += is_trial[row]


@kernel
def _count_trials(
    period: Ints,
    codes: Codes,
    conversions: Ints,
    earned: Floats,
    slots: Ints,
    places: Array,
    trials: Floats,
    converted: Floats,
    all_earned: Floats,
    variant_trials: Floats,
    variant_earned: Floats,
) -> None:
    for row in range(np.uint64(len(period))):  # unsigned indexes spare numba a test for negative ones
        at = np.uint64(period[row])
        trials[at] += 1
        has_outcome = conversions[row] != 0 or earned[row] != 0
        if has_outcome:
            converted[at] += conversions[row]
            all_earned[at] += earned[row]
        for slot in slots:
            place = places[np.uint64(slot), codes[row, np.uint64(slot)]]
            if place >= 0:
                variant_trials[at, np.uint64(place)] += 1
                if has_outcome:
                    variant_earned[at, place] += earned[row]
