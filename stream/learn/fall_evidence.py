"""Sequential tests of whether a subject's conversions have fallen, or have come back.

Each test sums, block by block, the log-likelihood ratio of one multiple of the expected conversions against another.

- For the page the conversions are taken as Poisson. A fall is from the lowest rate that is ordinary at that time of
  day, and a return is to the usual one.
- For a variant or a context the test is conditional on the block's total, and asks only what share of that was
  its own. A night, a sale or broken tracking moves all layouts alike, and so adds nothing to it.

A test is kept both as a plain sum since the last step, and as Page's CUSUM, which finds a change whenever it began.
"""

import numpy as np

from stream.arrays import Flags, Floats, Ints, Packed
from stream.jit import kernel
from stream.learn.recent import Judged
from stream.learn.subjects import PAGE, Subjects

# The tests. The first three are of a fall, to the multiples in `_FALLS` of the subject's present ratio. The others are
# of a return to the full rate: RISEN against its present ratio, and MENDED against half of the rate.
STOPPED, HALVED, LOWER, RISEN, MENDED = range(5)
_FALLS = (0.03, 0.5, 0.75)
LEAST_RATIO = 0.02
_BLOCK = 200  # trials in a row that are taken to share a base rate
_KEPT_SHARE = 0.01  # the evidence on a subject with less of the traffic is not stored

# The rows of the table. Each of the first three has a row for each test.
_SUMS, _CUSUMS, _START_MS, _OBSERVED, _EXPECTED, _OWN, _OTHERS, _ROWS = 0, 5, 10, 15, 16, 17, 18, 19


class FallEvidence:
    """The last axis of each array is the subject."""

    def __init__(self, state: dict[str, Packed], count: int) -> None:
        self._table = table = np.zeros((_ROWS, count))
        if state:
            table[:, state["subjects"].unpack(np.int64)] = state["table"].unpack(np.float64)
        self.sums: Floats = table[_SUMS:_CUSUMS]
        self.cusums: Floats = table[_CUSUMS:_START_MS]
        self.start_ms: Floats = table[_START_MS:_OBSERVED]  # when each CUSUM last left zero
        self.observed: Floats = table[_OBSERVED]
        self.expected: Floats = table[_EXPECTED]  # as usual for the time of day, with no fall of the page
        # Mantel and Haenszel's sums, whose quotient is the subject's ratio. For the page, observed and expected.
        self.ratio_parts: Floats = table[_OWN:]

    def state(self, fallen: Flags) -> dict[str, Packed]:
        subjects = np.flatnonzero(fallen | (self.expected >= _KEPT_SHARE * self.expected[PAGE]))
        return {"subjects": Packed.of(subjects), "table": Packed.of(self._table[:, subjects])}

    def add(self, trials: Judged, subjects: Subjects, usual: Floats, lowest: Floats) -> None:
        """`usual` and `lowest` are the page's multiples at the time of each trial."""
        columns = trials.time_ms, trials.subjects, trials.expected, trials.converted
        _add(self._table, *columns, subjects.runs, subjects.ratios, usual, lowest)

    def cleared(self, variants: Ints, page_ratio: float) -> Flags:
        """Which of these, in a probe, cannot be why the page's conversions fell. Any of three things shows that."""
        observed, expected = self.observed[variants], self.expected[variants] * page_ratio
        page_observed, page_expected = self.observed[PAGE], self.expected[PAGE] * page_ratio
        keeps_up = self.sums[HALVED, variants] < -3.5
        is_as_usual = _poisson(observed, expected, 0.5, 1.0) < -4
        # If it were the cause, layouts without it would convert nearly as usual, and not as badly as the whole page.
        level = float(np.clip(page_observed / max(page_expected, 1e-9), LEAST_RATIO, 0.75))
        others_fell = _poisson(page_observed - observed, page_expected - expected, 0.75, level) < -5
        cleared: Flags = keeps_up | is_as_usual | others_fell
        return cleared


def _poisson(observed: Floats, expected: Floats, multiple: float, against: float) -> Floats:
    """The log-likelihood ratio of one multiple of the expected conversions against another."""
    gains: Floats = observed * np.log(multiple / against) - (multiple - against) * expected
    return gains


@kernel
def _add(
    table: Floats,
    time_ms: Ints,
    subjects: Ints,
    expected: Floats,
    converted: Floats,
    runs: Ints,
    ratios: Floats,
    usual: Floats,
    lowest: Floats,
) -> None:
    for start in range(0, len(time_ms), _BLOCK):
        observed, due, least = np.zeros(len(ratios)), np.zeros(len(ratios)), 0.0
        for row in range(start, min(start + _BLOCK, len(time_ms))):
            least += expected[row] * lowest[row]
            observed[PAGE] += converted[row]
            due[PAGE] += expected[row] * usual[row]
            for subject in subjects[row]:
                observed[subject] += converted[row]
                due[subject] += expected[row] * usual[row]
        for run in range(len(runs)):  # these are the last subjects
            for subject in range(runs[run, 0], runs[run, 1] + 1):
                observed[run - len(runs)] += observed[subject]
                due[run - len(runs)] += due[subject]
        for subject in range(len(ratios)):
            if due[subject] > 0:
                _add_block(table[:, subject], subject, observed, due, least, ratios[subject], time_ms[start])


@kernel
def _add_block(
    own: Floats, subject: int, observed: Floats, due: Floats, least: float, ratio: float, at_ms: int
) -> None:
    """`own` is the subject's column of the table, and `least` is the fewest conversions that are ordinary."""
    full, others = due[subject] / ratio, max(due[PAGE] - due[subject], 0.0)
    for test in range(MENDED + 1):
        null = 0.5 if test == MENDED else ratio
        changed = _FALLS[test] * ratio if test < RISEN else 1.0
        gain = observed[subject] * np.log(changed / null)
        if subject == PAGE:
            gain -= (changed - null) * (least if test < RISEN else due[PAGE])
        else:
            gain -= observed[PAGE] * np.log((others + changed * full) / (others + null * full))
        own[_SUMS + test] += gain
        own[_CUSUMS + test] = max(own[_CUSUMS + test] + gain, 0.0)
        # This is a block before the sum leaves zero, to be sure of having all of a fall.
        if own[_CUSUMS + test] == 0 or own[_START_MS + test] == 0:
            own[_START_MS + test] = at_ms
    own[_OBSERVED] += observed[subject]
    own[_EXPECTED] += due[subject]
    if subject == PAGE:
        own[_OWN], own[_OTHERS] = own[_OBSERVED], own[_EXPECTED]
    else:
        own[_OWN] += observed[subject] * others / (others + full)
        own[_OTHERS] += (observed[PAGE] - observed[subject]) * full / (others + full)
