"""Checks the arms and variants of a sample of the impressions: all of them, while that costs next to nothing."""

from typing import NamedTuple

import numpy as np

from stream.arrays import Array, Codes, Floats, Ints, Readings
from stream.decide.keys import Key
from stream.errors import InputError
from stream.events.arrays import Impressions
from stream.experiment.arm import Arm
from stream.experiment.features import Features
from stream.experiment.revisions import Definition
from stream.hashing import hash_rows
from stream.health.period_counts import BUCKETS
from stream.health.traffic import TWINS
from stream.jit import kernel
from stream.learn.arrived import Arrived, Ids, Totals
from stream.learn.health_periods import HealthPeriods
from stream.learn.replay import Replayer
from stream.learn.visitor_cap import VisitorCap
from stream.records.health import HealthState
from stream.records.snapshot import Snapshot

# How much is sampled. A decision costs more on a large page, which gets less of the first three.
_FIRST_SAMPLES = 20_000
_IMPRESSIONS_FOR_A_SAMPLE = 2_000
_SAMPLES_A_SECOND = 500  # between snapshots that are dated, as on Kafka; about 0.3% of a core
_MS_FOR_A_SAMPLE = 10_000  # of event time
_SMALL_PAGE_WEIGHTS = 100
_REPLAYED_AT_ONCE = 128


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


class HealthSampler:
    """For one definition. `places` has each variant's place in the evidence, by the catalog's column and code."""

    def __init__(
        self, state: HealthState, definition: Definition, periods: HealthPeriods, cap: VisitorCap, places: Array
    ) -> None:
        self._state, self._periods, self._cap, self._places = state, periods, cap, places
        self._slots = np.flatnonzero([each.name in definition.experiment.slots for each in definition.catalog.columns])
        weights = Features(definition.catalog, definition.experiment.model.interactions).size
        self._cost = max(1.0, weights / _SMALL_PAGE_WEIGHTS)
        self._replayer = Replayer()
        self._waiting: _Sample | None = None  # until it is large enough to be worth replaying

    def published(self, snapshot: Snapshot, experiments: int) -> None:
        """The group's `experiments` share the cost of sampling."""
        if before := self._replayer.latest:
            seconds = max(0, snapshot.origin.published_ms - before.origin.published_ms) / 1000
            self._allow(seconds * _SAMPLES_A_SECOND / self._cost / experiments)
        self._replayer.latest = snapshot

    def arrived(self, arrived: Arrived, totals: Totals, experiments: int, passed_ms: int) -> None:
        """`passed_ms` is the event time since the impressions before these."""
        state, batch, on_time = self._state, arrived.batch, totals.received - totals.late
        self._allow(on_time / _IMPRESSIONS_FOR_A_SAMPLE / self._cost + passed_ms / _MS_FOR_A_SAMPLE / experiments)
        burst = max(_FIRST_SAMPLES / self._cost / experiments, _REPLAYED_AT_ONCE)
        room = int(burst - state.sampled)
        has_use = arrived.ids is not None or (state.shares and state.shares[1] and np.any(batch.arm))
        if has_use and room >= min(totals.opened, _REPLAYED_AT_ONCE) > 0:
            self._sample(batch, arrived.rows(totals.number, arrived.arrivals.opened), room, arrived.ids)

    def _allow(self, samples: float) -> None:
        self._state.sampled = max(0.0, self._state.sampled - samples)

    def _sample(self, batch: Impressions, rows: Ints, room: int, ids: Ids | None) -> None:
        state, latest = self._state, self._replayer.latest
        if room < len(rows):
            rows = np.sort(np.random.default_rng(int(batch.key[rows[0]])).choice(rows, room, replace=False))
        state.sampled += len(rows)
        visitors = np.broadcast_to(batch.visitor, batch.key.shape)[rows].astype(np.uint32)
        admitted = self._cap.admitted(visitors, np.zeros(len(rows), np.int64))
        rows, visitors = rows[admitted], visitors[admitted]
        time_ms, arm = batch.time_ms[rows], np.broadcast_to(batch.arm, batch.key.shape)[rows]

        period, evidence = self._periods.of(time_ms), self._periods.evidence
        bucket = hash_rows([np.where(visitors > 0, visitors, batch.key[rows])]) % np.uint64(BUCKETS)
        np.add.at(evidence.sampled, (period, bucket), 1)
        np.add.at(evidence.anonymous, period[visitors == 0], 1)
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
        period, evidence = self._periods.of(sample.time_ms), self._periods.evidence
        places = self._places[self._slots, codes[:, :, self._slots]]
        columns = np.dstack([np.where(held, 0, -1), np.where(places < 0, -1, places + 1)]).astype(np.int64, order="C")
        _count_replays(period, columns, evidence.excess, evidence.variance)
        differ = (codes[:, :, self._slots] != sample.codes[:, self._slots]).sum(axis=2)
        for column, counts in enumerate((differ[0], differ[1:].mean(axis=0))):
            evidence.mismatches[:, column] += np.bincount(period, counts, len(evidence.start_ms))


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
