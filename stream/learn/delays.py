"""How long conversions take, and so how much an impression with an open window has already told us.

F(age) is the share of conversions that arrive by that age. It is estimated with no formula, backwards from the end
of the window: among the conversions that had arrived by the end of a bin and whose impression is at least that old,
what share arrived within it? That is unbiased though young impressions can only show short delays, so it works
before anything has settled. For a layout, log F's rise over each of three bands of age is multiplied by its
slowness there: a product over its variants and context values, and for a common layout a factor of its own.

F is known only at the ends of bins. So a trial is judged as it stood at the last such age that it has passed.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from stream.arrays import Array, Codes, Flags, Floats, Hashes, Ints, Packed
from stream.hashing import hash_rows
from stream.records.trials import Trials, padded

_BINS_PER_DOUBLING = 4
_DOUBLINGS = 20
_RECENT = 2048  # settled conversions that are kept, so that the curves follow a change
_MOST_CONVERSIONS = 10_000  # open ones that shape the curves
_MOST_CELLS = 100_000
_PIECE = 32_768
_MOST_PERIODS = 32
_PERIOD = 1024  # impressions that share a base rate, at the least
_GRACE_BINS = 1024
_CLEAR_SHORTFALL = 4  # conversions
_BANDS = (0.5, 0.8)  # values of F that part short, middling and long delays
# A layout whose F is under these shares of the common one, or of a quick layout's, is far slower than they are. The fit
# understates how much slower, so its trials of that age are not used.
_FAR_SLOWER = 0.6, 0.35
_OUTLIER, _OUTLIER_VARIANCE = 50, 10  # a factor this many squared standard errors from 1 is hardly drawn towards it
_COMMON_ROW = 10  # conversions
_ROW_DOUBT = 4  # standard errors by which whole rows must differ, since it is rare and costs time
_QUICK = 0.03  # the share of the conversions whose layouts are quicker than the quick one


class DelayModel:
    def __init__(self, window_ms: int) -> None:
        doublings = np.arange(-_DOUBLINGS * _BINS_PER_DOUBLING, 1) / _BINS_PER_DOUBLING
        self._ends_ms: Ints = np.unique(np.ceil(window_ms * 2.0**doublings).astype(np.int64))
        self._counts = np.zeros(len(self._ends_ms), np.int64)
        self._codes: Codes = np.zeros((0, 0), np.uint16)
        self._delay_ms: Ints = np.zeros(0, np.int64)
        self._latest: Curves | None = None  # as `early` last fitted them

    def told(self, trials: Trials, watermark_ms: int) -> tuple[Floats, Flags]:
        """As `Curves.told`, for trials in order of time. It uses the open trials that `early` last saw."""
        arrived, converted = np.ones(len(trials)), trials.conversions > 0
        young = int(trials.time_ms.searchsorted(watermark_ms - self._ends_ms[-1], "right"))
        if young < len(trials):
            curves = self._latest or Curves(self._ends_ms, self._codes, self._delay_ms, self._settled_ages_ms())
            arrived[young:], converted[young:] = curves.told(trials[young:], watermark_ms)
        return arrived, converted

    def forget_open(self) -> None:
        self._latest = None

    def learn(self, settled: Trials) -> None:
        """However they are split into calls, the state is the same."""
        rows, delay_ms = np.flatnonzero(settled.conversions), _delays(settled)
        if len(rows):
            self._counts += np.bincount(self._bin(delay_ms[rows]), minlength=len(self._counts))
            self._codes = _stacked([self._codes, settled.codes[rows[-_RECENT:]]])[-_RECENT:]
            self._delay_ms = np.concatenate([self._delay_ms, delay_ms[rows[-_RECENT:]]])[-_RECENT:]

    def early(self, open_trials: Callable[[], Iterable[Trials]], watermark_ms: int) -> Trials:
        """The open trials as they stood at the watermark, each unconverted one weighted by what its age tells.

        Reads the trials twice. Past 100,000 distinct cells the remaining trials are left to settle.
        """
        count, conversions, oldest_ms = 0, 0, watermark_ms
        codes, delay_ms, age_ms = [self._codes], [self._delay_ms], [self._settled_ages_ms()]
        for chunk in pieces_until(open_trials(), watermark_ms):
            rows = np.flatnonzero(converted_by(chunk, watermark_ms))
            count += len(chunk.time_ms)
            oldest_ms = int(chunk.time_ms.min(initial=oldest_ms))
            kept = rows[:: 1 + (conversions + len(rows)) // _MOST_CONVERSIONS]
            conversions += len(rows)
            codes.append(chunk.codes[kept])
            delay_ms.append(_delays(chunk)[kept])
            age_ms.append(watermark_ms - chunk.time_ms[kept])
        seen = _stacked(codes)
        cells = Trials.empty(seen.shape[1])
        if not conversions:  # then nothing tells layouts apart
            return cells

        curves = self._latest = Curves(self._ends_ms, seen, np.concatenate(delay_ms), np.concatenate(age_ms))
        # A power of two, so that periods keep their edges from one snapshot to the next.
        period_bits = ((watermark_ms - oldest_ms) // min(_MOST_PERIODS, 1 + count // _PERIOD)).bit_length()
        rate = min(conversions / count, 0.99)
        for chunk in pieces_until(open_trials(), watermark_ms):
            arrived, converted = curves.told(chunk, watermark_ms)
            # With this weight for a failure, conversions over trials is the rate that will be settled.
            trials = np.where(converted, 1.0, arrived * (1 - rate) / (1 - rate * arrived))
            rows_seen = Trials.counted(chunk.time_ms >> period_bits, chunk.codes, trials, converted)
            cells = Trials.concatenated([cells, rows_seen]).summed()
            if len(cells.codes) > _MOST_CELLS:
                break
        return cells[cells.impressions > 0]

    def histogram(self) -> list[tuple[int, int]]:
        """Settled conversions by delay: each bin's upper end in milliseconds, and its count."""
        return list(zip(self._ends_ms.tolist(), self._counts.tolist(), strict=True))

    def state(self) -> dict[str, Packed]:
        return {
            "counts": Packed.of(self._counts),
            "codes": Packed.of(self._codes),
            "delay_ms": Packed.of(self._delay_ms),
        }

    def restore(self, state: dict[str, Packed]) -> None:
        self._counts = state["counts"].unpack(np.int64)
        self._codes = state["codes"].unpack(np.uint16)
        self._delay_ms = state["delay_ms"].unpack(np.int64)

    def _settled_ages_ms(self) -> Ints:
        return np.full_like(self._delay_ms, self._ends_ms[-1])

    def _bin(self, delay_ms: Ints) -> Array:
        return np.searchsorted(self._ends_ms[:-1], delay_ms)


def usual_grace_ms(window_ms: int) -> int:
    """A longer grace than this says that conversions may come in batches."""
    return min(60_000, window_ms // 4)


def reported_until_ms(open_trials: Iterable[Trials], watermark_ms: int, grace_ms: int) -> int:
    """The time up to which conversions have been reported.

    Those of the last grace may still be on their way, as when orders are sent in one batch each night. Later trials
    would then look like failures. So this finds the point after which conversions run at under half of their usual
    rate, and gives the watermark if there is clearly none.
    """
    start_ms, step_ms = watermark_ms - grace_ms, grace_ms // _GRACE_BINS + 1
    counts = np.zeros((2, _GRACE_BINS + 1))  # trials and conversions by time; bin 0 has all before the last grace
    for piece in pieces_until(open_trials, watermark_ms):
        converted_ms = (piece.time_ms + _delays(piece))[converted_by(piece, watermark_ms)]
        for own, time_ms in zip(counts, (piece.time_ms, converted_ms), strict=True):
            own += np.bincount(np.maximum((time_ms - start_ms) // step_ms + 1, 0), minlength=len(own))
    trials, conversions = counts.cumsum(axis=1)
    surplus = conversions - trials * conversions[-1] / max(trials[-1], 1) / 2
    last = int(surplus.argmax())
    return start_ms + max(last - 1, 0) * step_ms if surplus[last] > surplus[-1] + _CLEAR_SHORTFALL else watermark_ms


class Curves:
    """F for every layout, from conversions that each had `age_ms` in which to arrive."""

    def __init__(self, ends_ms: Ints, codes: Codes, delay_ms: Ints, age_ms: Ints) -> None:
        self._ends_ms = ends_ms
        first = np.searchsorted(ends_ms[:-1], delay_ms)
        past = np.maximum(np.searchsorted(ends_ms, age_ms, "right"), first)  # bins before this were watched in full
        hazards = _hazards(first, past, np.ones(len(first)), len(ends_ms))
        common = np.exp(-np.r_[hazards[::-1].cumsum()[::-1], 0])  # F at each bin's start, and at the last one's end
        edges = np.unique([0, *np.searchsorted((common[:-1] + common[1:]) / 2, _BANDS), len(ends_ms)])
        hashes = hash_rows(list(codes.T)) if codes.size else np.zeros(0, np.uint64)
        rows, counts = np.unique(hashes, return_counts=True)
        self._width, self._common_rows = codes.shape[1], rows[counts >= _COMMON_ROW]
        codes = np.column_stack([codes, self._row_codes(hashes)])
        self._bands = []
        for low, high in itertools.pairwise(edges):
            watched = (first < high) & (past > np.maximum(first, low))
            self._bands.append(_Band(codes[watched], first[watched], past[watched], low, high, len(ends_ms)))
        quick = np.exp(-sum(band.of_quick_layout for band in self._bands))
        self._least = np.maximum(_FAR_SLOWER[0] * common, _FAR_SLOWER[1] * quick)
        self._least[0] = np.inf

    def told(self, trials: Trials, watermark_ms: int) -> tuple[Floats, Flags]:
        """For each trial: F at the age at which it is judged, and whether it had converted by then."""
        passed = np.searchsorted(self._ends_ms, watermark_ms - trials.time_ms, "right")
        columns = list(padded(trials.codes, max(self._width, trials.codes.shape[1])).T[: self._width])
        if any(band.has_row_factors for band in self._bands):
            columns.append(self._row_codes(hash_rows(columns)))
        arrived = np.exp(-sum(band.minus_log(columns, passed) for band in self._bands))
        is_used = arrived >= self._least[passed]
        return arrived * is_used, is_used & (trials.conversions > 0) & (_delays(trials) <= self._ends_ms[passed - 1])

    def _row_codes(self, hashes: Hashes) -> Ints:
        """Numbers the common layouts, each with its context, from 1. The others are 0."""
        places = self._common_rows.searchsorted(hashes)
        codes: Ints = np.where(np.append(self._common_rows, np.uint64(0))[places] == hashes, places + 1, 0)
        return codes


class _Band:
    """The part of −log F that comes from the bins `low` to `high`, where each variant has a slowness of its own.

    The last column of codes numbers whole rows.
    """

    def __init__(self, codes: Codes, first: Ints, past: Ints, low: int, high: int, size: int) -> None:
        self._factors = [np.ones(top + 2) for top in codes.max(axis=0, initial=0).tolist()]  # the last: unseen names
        slowness, arrived, columns = np.ones(len(codes)), first >= low, codes.T.astype(np.intp)
        for _ in range(2):
            hazard = _hazards(first, past, slowness, size)
            hazard[:low] = hazard[high:] = 0
            edges = np.r_[hazard[::-1].cumsum()[::-1], 0]
            # How much of the band's hazard each conversion went through before it arrived. Times the layout's
            # slowness, that is how many arrivals were to be expected of it.
            waited = (edges[:-1] - hazard * (0.5 + hazard / 12))[first] - edges[past]
            for column, factors in zip(columns, self._factors, strict=True):
                slowness /= factors[column]
                found, expected = (np.bincount(column, part, len(factors)) for part in (arrived, waited * slowness))
                # A factor is found / expected, drawn towards 1 unless the variants differ by more than chance.
                chance = np.count_nonzero(expected) + 1
                chance += _ROW_DOUBT * np.sqrt(2 * chance) * (factors is self._factors[-1])
                squares = (found - expected) ** 2 / (expected + 1)
                shared = min(1, max(0, squares.sum() - chance) / (expected.sum() + 1))
                variance = np.where(squares > _OUTLIER, _OUTLIER_VARIANCE, shared)
                factors[:] = (found * variance + 1) / (expected * variance + 1)
                slowness *= factors[column]
        self._after, self.has_row_factors = edges, np.ptp(self._factors[-1]) > 0
        self.of_quick_layout = edges * (np.sort(slowness)[int(_QUICK * len(slowness))] if len(slowness) else 1)

    def minus_log(self, columns: list[Array], passed: Ints) -> Floats:
        """At the age when this many bins have passed."""
        part: Floats = self._after[passed]
        for column, factors in zip(columns, self._factors, strict=False):
            if factors.min() < factors.max():
                part *= factors.take(column, mode="clip")
        return part


def _hazards(first: Ints, past: Ints, slowness: Floats, size: int) -> Floats:
    """For each bin, log F at its end less log F at its start, for a slowness of 1."""
    watched = (np.bincount(first, slowness, size + 1) - np.bincount(past, slowness, size + 1)).cumsum()[:size]
    arrivals = np.bincount(first, first < past, size)
    hazards: Floats = -np.log1p(-np.minimum(arrivals / (np.maximum(watched, 0) + 0.5), 0.9))
    return hazards


def pieces_until(chunks: Iterable[Trials], watermark_ms: int) -> Iterator[Trials]:
    """The trials up to the watermark, in pieces that stay in the cache."""
    for chunk in chunks:
        for start in range(0, len(chunk.time_ms), _PIECE):
            piece = chunk[start : start + _PIECE]
            yield piece[piece.time_ms <= watermark_ms] if piece.time_ms.max() > watermark_ms else piece


def converted_by(trials: Trials, watermark_ms: int) -> Flags:
    """Conversions beyond the watermark are left out: some partitions have not been read that far."""
    converted: Flags = (trials.conversions > 0) & (trials.time_ms + _delays(trials) <= watermark_ms)
    return converted


def _delays(trials: Trials) -> Ints:
    return np.zeros(len(trials), np.int64) if trials.delay_ms is None else trials.delay_ms


def _stacked(parts: list[Codes]) -> Codes:
    """Rows of earlier revisions are narrower."""
    width = max(part.shape[1] for part in parts)
    return np.concatenate([padded(part, width) for part in parts])
