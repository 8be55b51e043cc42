"""How old each trial's decision was, so that the fit can compare like with like.

With tokens, visitors who return keep layouts from earlier days, while new ones get today's leader. Those who return
often buy more readily, so the leader would look worse than it is. The age of a decision therefore gets a base rate of
its own. A trial does not say when it was decided, but it names the snapshot, and other trials show when that was
replaced.
"""

import numpy as np

from stream.arrays import Array
from stream.experiment.columns import Column
from stream.records.trials import PERIOD_MS, Trials

# Below the first of these a decision counts as new. Times are cut to the hour, so 1 would catch some that are.
_LEAST_HOURS = (2, 24, 96)

# No key can have a control character in its name.
DECISION_AGE = Column("\tage of the decision", False, tuple(f"from {hours}h" for hours in _LEAST_HOURS), False)


class DecisionAges:
    """Takes trials in order of time, a page at a time."""

    def __init__(self) -> None:
        self._hours = np.zeros(0, np.int64)
        self._newest = np.zeros(0, np.int64)  # the highest snapshot that any trial had named by the end of each hour

    def of(self, trials: Trials) -> Array | None:
        """Codes of `DECISION_AGE`, which are 0 for a new decision or an unknown snapshot. None if all are."""
        if trials.snapshot is None or not trials.snapshot.any():
            return None
        hours, snapshots = trials.time_ms // PERIOD_MS, trials.snapshot.astype(np.int64)
        self._note(hours, snapshots)
        replaced = np.append(self._hours, hours.max())[np.searchsorted(self._newest, snapshots, "right")]
        codes = np.searchsorted(_LEAST_HOURS, hours - replaced, "right") * (snapshots > 0)
        return codes.astype(np.uint8) if codes.any() else None

    def _note(self, hours: Array, snapshots: Array) -> None:
        self._hours, place = np.unique(np.r_[self._hours, hours], return_inverse=True)
        newest = np.zeros(len(self._hours), np.int64)
        np.maximum.at(newest, place, np.r_[self._newest, snapshots])
        self._newest = np.maximum.accumulate(newest)
