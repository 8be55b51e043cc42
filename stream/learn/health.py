"""Gathers one experiment's evidence for the health checks, in a bounded space and a small share of the time.

Counts are kept by period. Periods start at a minute, and are merged into longer ones whenever there are too many.
Arms and variants are checked on a sample of the impressions: all of them, for as long as that costs next to nothing.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stream.arrays import Array, Codes, Flags, Floats, Ints, Packed, Readings
from stream.decide.policy import Key
from stream.errors import InputError
from stream.events.arrays import Impressions
from stream.experiment.arm import Arm
from stream.experiment.features import Features
from stream.experiment.revisions import Definition
from stream.experiment.spans import MAX_TIME_MS
from stream.hashing import hash_rows
from stream.health.imbalance import MAX_PERIODS
from stream.health.live import check_evidence
from stream.health.period_counts import BUCKETS, COUNTS, PeriodCounts
from stream.health.traffic import TWINS
from stream.jit import kernel
from stream.learn.arrived import Arrived, Ids, Totals
from stream.learn.rejections import Kind
from stream.learn.replay import Replayer
from stream.learn.visitor_cap import VisitorCap
from stream.records.checkpoint import Outage
from stream.records.health import Finding, HealthState
from stream.records.snapshot import Snapshot
from stream.records.trials import PERIOD_MS, Trials

MAX_VARIANTS = 2_048  # later ones are not counted
_MOST_CELLS = 8_192  # periods times variants
_STEPS_MS = [minutes * 60_000 for minutes in (1, 5, 15, 60, 180, 360, 720, *(1440 << n for n in range(24)))]

# How much is sampled. A decision costs more on a large page, which gets less of the first three.
_FIRST_SAMPLES = 20_000
_IMPRESSIONS_FOR_A_SAMPLE = 2_000
_SAMPLES_A_SECOND = 500  # between snapshots that are dated, as on Kafka; about 0.3% of a core
_MS_FOR_A_SAMPLE = 10_000  # of event time
_SMALL_PAGE_WEIGHTS = 100
_REPLAYED_AT_ONCE = 128
_GROWTH = 1.02  # the checks are run again when any count has grown by this much, or a minute has passed


class _Sample(NamedTuple):
    visitors: list[Key | None]
    ids: list[str]
    codes: Codes
    readings: Readings
    time_ms: Ints

    def extended(self, more: "_Sample") -> "_Sample":
        codes, readings = np.vstack([self.codes, more.codes]), np.vstack([self.readings, more.readings])
        return _Sample(
            self.visitors + more.visitors, self.ids + more.ids, codes, readings, np.r_[self.time_ms, more.time_ms]
        )


class HealthLog:
    def __init__(self, state: HealthState, definition: Definition) -> None:
        self._state = state
        state.step_ms = state.step_ms or _STEPS_MS[0]
        self._evidence = PeriodCounts.zeros(np.zeros(0, np.int64), 0, 0)
        if stored := state.evidence:
            counts = {name: stored[name].unpack(np.float64) for name in COUNTS if name in stored}
            self._evidence = replace(PeriodCounts.zeros(stored["start_ms"].unpack(np.int64), 0, 0), **counts)
        # Frequent visitors add more noise than evidence. This cap is given no times, so it never starts a new day.
        self._cap = VisitorCap()
        self._checked: tuple[object, Floats, list[Finding]] | None = None
        self.redefine(definition)

    def redefine(self, definition: Definition) -> None:
        state, columns, holdout = self._state, definition.catalog.columns, definition.experiment.holdout
        self._definition, self._checked = definition, None
        self._replayer = Replayer()
        self._waiting: _Sample | None = None  # until it is large enough to be worth replaying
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
        weights = Features(definition.catalog, definition.experiment.model.interactions).size
        self._cost = max(1.0, weights / _SMALL_PAGE_WEIGHTS)
        self._regroup(np.zeros(0, np.int64))

    @property
    def variants(self) -> Sequence[tuple[int, int]]:
        """The catalog's column and code of those that are counted."""
        return self._state.variants

    @property
    def latest_ms(self) -> int:
        """The time of the latest impression."""
        return self._state.latest_ms

    def published(self, snapshot: Snapshot, experiments: int) -> None:
        """The group's `experiments` share the cost of sampling."""
        if before := self._replayer.latest:
            seconds = max(0, snapshot.origin.published_ms - before.origin.published_ms) / 1000
            self._allow(seconds * _SAMPLES_A_SECOND / self._cost / experiments)
        self._replayer.latest = snapshot

    def arrived(self, arrived: Arrived, totals: Totals, experiments: int, watermark_ms: int) -> None:
        state, batch, on_time = self._state, arrived.batch, totals.received - totals.late
        # In a backlog, starting a period each minute would take a large group longer than reading its events.
        if state.step_ms < (least_ms := min(experiments * _STEPS_MS[0], PERIOD_MS)):
            self._regroup(np.zeros(0, np.int64), least_ms)
        if on_time:
            passed_ms = max(0, totals.last_ms - (state.latest_ms or totals.first_ms))
            self._allow(on_time / _IMPRESSIONS_FOR_A_SAMPLE / self._cost + passed_ms / _MS_FOR_A_SAMPLE / experiments)
            state.first_ms = min(state.first_ms or totals.first_ms, totals.first_ms)
            state.latest_ms = max(state.latest_ms, totals.last_ms)
            self._count_impressions(arrived, totals)
        if totals.late:  # one may be dated years ago, which would only add periods
            self._add_now("late_impressions", totals.late, watermark_ms)
        burst = max(_FIRST_SAMPLES / self._cost / experiments, _REPLAYED_AT_ONCE)
        room = int(burst - state.sampled)
        has_use = arrived.ids is not None or (state.shares and state.shares[1] and np.any(batch.arm))
        if has_use and room >= min(totals.opened, _REPLAYED_AT_ONCE) > 0:
            self._sample(batch, arrived.rows(totals.number, arrived.arrivals.opened), room, arrived.ids)

    def settled(self, trials: Trials) -> None:
        period, evidence = self._periods(trials.time_ms), self._evidence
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
            period = self._periods(np.minimum(time_ms[since], self._state.latest_ms))
            np.add.at(self._evidence.foreign, period, counts[since])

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
        evidence, state = self._evidence, self._state
        totals = np.array([np.abs(getattr(evidence, name)).sum() for name in COUNTS])
        basis = list(outages), watermark_ms // _STEPS_MS[0]
        if self._checked is None or self._checked[0] != basis or (totals > _GROWTH * self._checked[1]).any():
            self._checked = (
                basis,
                totals,
                check_evidence(self._definition, evidence, state.step_ms, state.variants, outages),
            )
        return self._checked[2]

    def state(self) -> HealthState:
        """Counts that are all zero, as many are, are left out."""
        counts = {name: getattr(self._evidence, name) for name in COUNTS}
        stored = {name: Packed.of(own.astype(np.float32)) for name, own in counts.items() if own.any()}
        self._state.evidence = stored | {"start_ms": Packed.of(self._evidence.start_ms)}
        return self._state

    def _allow(self, samples: float) -> None:
        self._state.sampled = max(0.0, self._state.sampled - samples)

    def _count_impressions(self, arrived: Arrived, totals: Totals) -> None:
        batch, arrivals, step_ms = arrived.batch, arrived.arrivals, self._state.step_ms
        start_ms, on_time = self._evidence.start_ms, totals.received - totals.late
        if len(start_ms) and 0 <= totals.first_ms - start_ms[-1] <= totals.last_ms - start_ms[-1] < step_ms:
            self._evidence.impressions[-1] += on_time
            self._evidence.opened[-1] += totals.opened
        else:
            rows = slice(None) if on_time == len(batch.key) else arrived.rows(totals.number, ~arrivals.late)
            period = self._periods(batch.time_ms[rows])
            _count_opened(period, arrivals.opened[rows], self._evidence.impressions, self._evidence.opened)
        if totals.mixed:
            self._add("mixed", batch.time_ms[arrived.rows(totals.number, arrivals.mixed)])
        for column in self._keys.tolist() if totals.without_context else ():
            rows = arrived.rows(totals.number, (batch.codes[:, column] == 0) & ~arrivals.late)
            period = self._periods(batch.time_ms[rows])
            self._evidence.missing[:, column] += np.bincount(period, minlength=len(self._evidence.start_ms))

    def _sample(self, batch: Impressions, rows: Ints, room: int, ids: Ids | None) -> None:
        state, latest = self._state, self._replayer.latest
        if room < len(rows):
            rows = np.sort(np.random.default_rng(int(batch.key[rows[0]])).choice(rows, room, replace=False))
        state.sampled += len(rows)
        visitors = np.broadcast_to(batch.visitor, batch.key.shape)[rows].astype(np.uint32)
        admitted = self._cap.admitted(visitors, np.zeros(len(rows), np.int64))
        rows, visitors = rows[admitted], visitors[admitted]
        time_ms, arm = batch.time_ms[rows], np.broadcast_to(batch.arm, batch.key.shape)[rows]

        period, evidence = self._periods(time_ms), self._evidence
        bucket = hash_rows([np.where(visitors > 0, visitors, batch.key[rows])]) % np.uint64(BUCKETS)
        np.add.at(evidence.sampled, (period, bucket), 1)
        _count(period[visitors == 0], 1.0, evidence.anonymous)
        least, most = state.shares or (0.0, 0.0)
        if most and (named := arm != Arm.NONE).any():
            for column, counts in enumerate((named, arm == Arm.HOLDOUT, least * named, np.full(len(arm), most))):
                evidence.arms[:, column] += np.bincount(period, counts, len(evidence.arms))
        if ids is not None and latest is not None:
            readings = np.zeros((len(rows), len(latest.catalog.bins)), np.uint32)
            if batch.readings is not None:
                readings[:] = batch.readings[rows, : readings.shape[1]]
            sample = _Sample(*ids(rows), latest.catalog.padded(batch.codes[rows]), readings, time_ms)
            self._waiting = self._waiting.extended(sample) if self._waiting else sample
            if len(self._waiting.ids) >= _REPLAYED_AT_ONCE:
                sample, self._waiting = self._waiting, None
                self._replay(sample)

    def _replay(self, sample: _Sample) -> None:
        try:
            codes, held = self._replayer.replay(sample.visitors, sample.ids, sample.codes, sample.readings, self._slots)
        except InputError:  # the rules leave no layout, so no worker has decided from this snapshot either
            return
        period, evidence = self._periods(sample.time_ms), self._evidence
        places = self._places[self._slots, codes[:, :, self._slots]]
        columns = np.dstack([np.where(held, 0, -1), np.where(places < 0, -1, places + 1)]).astype(np.int64, order="C")
        _count_replays(period, columns, evidence.excess, evidence.variance)
        differ = (codes[:, :, self._slots] != sample.codes[:, self._slots]).sum(axis=2)
        for column, counts in enumerate((differ[0], differ[1:].mean(axis=0))):
            evidence.mismatches[:, column] += np.bincount(period, counts, len(evidence.start_ms))

    def _add(self, name: str, time_ms: Ints, weight: float = 1.0) -> None:
        if len(time_ms):
            period = self._periods(time_ms)
            _count(period, float(weight), getattr(self._evidence, name))

    def _add_lost(self, name: str, time_ms: Ints, weight: float = 1.0, latest_ms: int = 0) -> None:
        """Nothing says whose these events are, so each counts for the chance that its visitor was taking part."""
        shares = self._share_at(time_ms)
        for share in np.unique(shares[shares > 0]).tolist():
            self._add(name, np.minimum(time_ms[shares == share], latest_ms or self._state.latest_ms), weight * share)

    def _share_at(self, time_ms: Ints) -> Floats:
        starts_ms = [start_ms for start_ms, _ in self._definition.shares]
        shares = np.array([1.0, *(share for _, share in self._definition.shares)])
        return shares[np.searchsorted(starts_ms, time_ms, "right")]

    def _add_now(self, name: str, count: float, now_ms: int) -> None:
        """Dated as the latest impression, or as `now_ms` before the first."""
        self._add(name, np.array([self._state.latest_ms or now_ms]), count)

    def _periods(self, time_ms: Ints) -> Ints:
        """Each one's row. It may replace the evidence, so look that up afterwards."""
        period, time_ms = np.empty(len(time_ms), np.int64), np.require(time_ms, np.int64, ["C", "W"])
        while not _find_periods(time_ms, self._evidence.start_ms, self._state.step_ms, period):
            self._regroup(time_ms[period < 0])
        return period

    def _regroup(self, more_ms: Ints, least_ms: int = 0) -> None:
        state = self._state
        most = min(max(_MOST_CELLS // len(state.variants), 4), MAX_PERIODS)
        more_ms = more_ms // state.step_ms * state.step_ms
        times_ms = np.union1d(self._evidence.start_ms, more_ms[np.diff(more_ms, prepend=-1) != 0])
        longer = (step for step in _STEPS_MS if step >= max(state.step_ms, least_ms))
        state.step_ms = next(step for step in longer if len(np.unique(times_ms // step)) <= most)
        self._evidence = self._evidence.regrouped(state.step_ms, times_ms, len(state.variants), len(self._places))


def _quantile_ms(delays: Sequence[tuple[int, int]], share: float) -> int:
    """The start of the bin in which this share of the conversions have come."""
    arrived = np.cumsum([count for _, count in delays])
    place = int(arrived.searchsorted(share * arrived[-1]))
    return delays[place - 1][0] if place else 0


@kernel
def _find_periods(time_ms: Ints, start_ms: Ints, step_ms: int, period: Ints) -> bool:
    """Gives -1 to a time that no period has, and returns whether there was none. Most share the one before's."""
    at, start, complete = -1, -step_ms, True
    for row in range(len(time_ms)):
        if not start <= time_ms[row] < start + step_ms:
            start = time_ms[row] // step_ms * step_ms
            at = int(np.searchsorted(start_ms, start))
            if at == len(start_ms) or start_ms[at] != start:
                at, complete = -1, False
        period[row] = at
    return complete


@kernel
def _count(period: Ints, weight: float, counts: Floats) -> None:
    for at in period:
        counts[at] += weight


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


@kernel
def _count_replays(period: Ints, columns: Ints, excess: Floats, variance: Floats) -> None:
    """`columns[who, row]` lists the columns that the policy chose for the visitor (0) or a twin, and -1 for none.

    If nothing is lost, the visitor is as likely as any twin to be among those who got a variant. The variance is
    that of the excess, given how many of them did.
    """
    everyone = 1 + TWINS
    for row, at in enumerate(period):
        for slot in range(columns.shape[2]):
            for who in range(everyone):
                column = columns[who, row, slot]
                if column >= 0:
                    alike = 0
                    for other in range(everyone):
                        alike += columns[other, row, slot] == column
                    excess[at, column] += -1 / TWINS if who else 1
                    variance[at, column] += (everyone - alike) / TWINS**2
