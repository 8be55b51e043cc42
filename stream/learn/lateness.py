"""How long after their dates a group's conversions usually arrive.

Where orders come in batches, the latest trials always lack theirs. That must not be taken for a fall.
"""

import math

import numpy as np

from stream.arrays import Ints
from stream.records.reactions import LatenessState

_ENDS_MS = (60_000 * 2 ** (np.arange(32) / 2)).astype(np.int64)  # of the bins; the first holds those that are on time
_MEMORY_MS = 86_400_000
_HABIT = 0.15  # when fewer than this share are late, what they leave missing is too little to look like a fall
_NEARLY_ALL = 0.98


def count_lateness(state: LatenessState, time_ms: Ints, watermark_ms: int) -> None:
    """Takes the dates of conversions that arrived at this watermark."""
    late_ms = watermark_ms - time_ms[time_ms < watermark_ms - _ENDS_MS[0]]
    counts = np.bincount(_ENDS_MS[:-1].searchsorted(late_ms), minlength=len(_ENDS_MS)).astype(np.float64)
    counts[0] = len(time_ms) - len(late_ms)
    if state.counts:
        counts += np.array(state.counts) * math.exp((state.watermark_ms - watermark_ms) / _MEMORY_MS)
    state.counts, state.watermark_ms = counts.tolist(), watermark_ms


def usual_lateness_ms(state: LatenessState) -> int:
    """How far behind the watermark conversions are complete."""
    arrived = np.cumsum(state.counts or [0.0])
    if arrived[0] >= (1 - _HABIT) * arrived[-1]:
        return 0
    return int(_ENDS_MS[arrived.searchsorted(_NEARLY_ALL * arrived[-1])])
