"""What is usual at each time of day, as a multiple of the conversions that the model expects at its long-run rate."""

import numpy as np

from stream.arrays import Floats, Ints, Packed

_HOUR_MS = 3_600_000
_HOURS = 8 * 24
# How much the hour at each lag says about this one. The last 20 say nothing, or a fall would soon be its own excuse.
_LAGS = np.arange(20, _HOURS - 20)
_WEIGHTS = np.exp(-(((_LAGS + 12) % 24 - 12) ** 2) / (2 * 1.2**2)) * 0.8 ** ((_LAGS - 12) // 24)
_ONE_DAY = _WEIGHTS[_LAGS < 36].sum()
_PRIOR = 30.0  # conversions, at the long-run rate
# The lowest share of the usual rate that is ordinary: before the first night has been seen, and after many.
_FIRST_MARGIN, _MARGIN = 0.62, 0.93


class DailyCycle:
    def __init__(self, state: dict[str, Packed]) -> None:
        self._last_hour = int(state["last_hour"].unpack(np.int64)[0]) if state else 0
        # Observed, then expected, for each hour up to that one.
        self._counts = state["counts"].unpack(np.float64) if state else np.zeros((2, _HOURS))

    def state(self) -> dict[str, Packed]:
        counts = self._counts.astype(np.float32)
        return {"last_hour": Packed.of(np.array([self._last_hour])), "counts": Packed.of(counts)}

    def add(self, time_ms: Ints, observed: Floats, expected: Floats) -> None:
        """Takes trials in order of time."""
        last_hour = max(int(time_ms[-1]) // _HOUR_MS, self._last_hour)
        counts, kept = np.zeros((2, _HOURS)), self._counts[:, min(last_hour - self._last_hour, _HOURS) :]
        counts[:, : kept.shape[1]] = kept
        edges = time_ms.searchsorted((last_hour + np.arange(1 - _HOURS, 2)) * _HOUR_MS)
        hours = np.flatnonzero(edges[1:] > edges[:-1])
        for own, more in zip(counts, (observed, expected), strict=True):
            own[hours] += np.add.reduceat(more, edges[hours])
        self._last_hour, self._counts = last_hour, counts

    def usual(self, time_ms: Ints) -> tuple[Floats, Floats]:
        """For each of the trials last added: the usual multiple, and the lowest that is ordinary."""
        hours = np.arange(max(time_ms[0] // _HOUR_MS, self._last_hour - _HOURS), time_ms[-1] // _HOUR_MS + 1)
        hours = hours if len(hours) else time_ms[-1:] // _HOUR_MS
        place = (hours - self._last_hour + _HOURS - 1)[:, None] - _LAGS
        observed, expected = self._counts[:, np.maximum(place, 0)] * (place >= 0)
        usual = ((observed * _WEIGHTS).sum(axis=1) + _PRIOR) / ((expected * _WEIGHTS).sum(axis=1) + _PRIOR)
        days = ((expected > 0) * _WEIGHTS).sum(axis=1) / _ONE_DAY
        margin = _MARGIN - (_MARGIN - _FIRST_MARGIN) * np.exp(-1.7 * days)
        trials = np.diff(np.r_[0, time_ms.searchsorted(hours[1:] * _HOUR_MS), len(time_ms)])
        return usual.repeat(trials), (usual * margin).repeat(trials)
