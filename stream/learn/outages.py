"""Finds the spans of trials whose outcome is unknown, because their conversions did not reach the join in time.

A whole span is left out, with the trials in it that did convert. Leaving out only the trials that are known to have
missed a conversion would drop successes and keep failures.

A "run" is a stretch of settled trials of which none converted, lasting at least a window or ten minutes. A span is
unknown in any of these cases:

1. Stopped. A run is far too long for the recent conversion rate. It stays open until a trial converts again.
2. Late. Many conversions dated in a run arrived too late, and at least one of them was for one of its trials, or no
   trial had ever converted. Without that proof they could be another system's, or copies of old ones.
3. Late. Many trials in a stretch of time missed a conversion, and they are a fifth or more of those that had one. The
   join remembers trials only for a while, so the stretch also takes in the time just before it for as long as a fifth
   of the conversions dated then were late.
4. Lost. Kafka no longer had conversions that were still to be read.
"""

import numpy as np

from stream.arrays import Array, Floats, Ints
from stream.experiment.spans import MAX_TIME_MS, Span, format_span, without
from stream.jit import kernel
from stream.records.checkpoint import Bucket, Cause, Outage, OutagesState, Run
from stream.records.trials import Trials

MAX_OUTAGES = 1_000  # beyond this, the two that are closest are joined
_MANY = 10  # late conversions
_MISSED_SHARE = 0.2
_CHANCE = 1e-10  # that a run at a steady rate is taken for a stop
_MEMORY = 64  # the rate is that of about this many conversions
_LEAST_RUN_MS = 600_000
_RUNS_KEPT, _BUCKETS_KEPT = 64, 256
_DOUBTED_TRIALS = 16_384  # after a stop, for which its cause may still be a broken variant
_NO_END = MAX_TIME_MS

# The tracker's numbers.
_LAST_MS = 0  # the latest trial's time
_START_MS = 1  # when the present run began, or 0 if the latest trial converted
_QUIET = 2  # the trials in it
_STATUS = 3  # one of the causes below if it has been found unknown, or else 0
_GAPS, _GAP_TRIALS = 4, 5  # decaying sums: the gaps between conversions, and the trials in them
_CONVERTED_MS = 6  # the time of the latest trial that converted, or 0
_DOUBT = 7  # trials left until a stop is no longer recent
_STOPPED, _LATE = 1, 2
_CAUSES: dict[int, Cause] = {_STOPPED: "stopped", _LATE: "late"}

_EXPLANATIONS = {
    "stopped": "conversions stopped",
    "late": "conversions came after their windows had closed; if that is usual, raise `grace`",
    "lost": "conversions were lost from Kafka before they were read",
}


def describe_outage(outage: Outage) -> str:
    return f"the trials {format_span(*outage[:2])} are unknown: {_EXPLANATIONS[outage[2]]}"


class Outages:
    """Each method returns the spans that have just become unknown. For on-time events, batches leave no trace."""

    def __init__(self, state: OutagesState) -> None:
        self.found = state.found  # in order, and never overlapping
        self._news: list[Outage] = []
        self._tracker = np.array(state.tracker or [0.0] * 8)
        self._visitors = np.frombuffer(state.visitors or bytes(256), np.uint32).copy()
        self._runs = state.runs
        self._buckets = state.buckets

    def settled(self, trials: Trials, window_ms: int, grace_ms: int) -> list[Span]:
        tracker, spans = self._tracker, []
        visitors = np.zeros(len(trials), np.uint32) if trials.visitor is None else trials.visitor
        converted_ms = trials.time_ms[trials.conversions > 0]
        ended = np.empty((len(converted_ms), 4), np.int64)
        least_ms = min(window_ms, _LEAST_RUN_MS)
        count = _track(trials.time_ms, trials.conversions, visitors, tracker, self._visitors, least_ms, ended)
        for start, end, status, first in ended[:count].tolist():
            if self._runs and self._runs[-1].start_ms == start:
                self._runs[-1].end_ms = end
            else:
                self._runs.append(Run(start, end, bool(first)))
            if status:
                self.found[:] = [(a, end if b == _NO_END else b, cause) for a, b, cause in self.found]
                spans += self._add(start, end, _CAUSES[status])
        if tracker[_START_MS] and tracker[_LAST_MS] - tracker[_START_MS] >= least_ms:
            start = int(tracker[_START_MS])
            if not self._runs or self._runs[-1].start_ms != start:
                self._runs.append(Run(start, _NO_END, not tracker[_CONVERTED_MS]))
            if tracker[_STATUS]:
                spans += self._add(start, _NO_END, _CAUSES[int(tracker[_STATUS])])
        del self._runs[:-_RUNS_KEPT]
        for bucket, time_ms in self._by_bucket(converted_ms, _bucket_ms(window_ms, grace_ms)):
            bucket.converted += len(time_ms)
        return spans

    def came_late(self, time_ms: Ints, missed_ms: Ints, window_ms: int, grace_ms: int) -> list[Span]:
        spans, earliest_ms, step_ms = [], time_ms[0] - window_ms, _bucket_ms(window_ms, grace_ms)
        for run in self._runs:
            start, end = run.start_ms, run.end_ms
            if end <= earliest_ms:
                continue
            run.late += int(time_ms.searchsorted(end) - time_ms.searchsorted(start))
            run.proven |= bool(missed_ms.searchsorted(end) > missed_ms.searchsorted(start))
            if run.late >= _MANY and run.proven:
                if end == _NO_END and not self._tracker[_STATUS]:
                    self._tracker[_STATUS] = _LATE
                spans += self._add(start, end, "late")
        for bucket, own_ms in self._by_bucket(time_ms, step_ms):
            bucket.late += len(own_ms)
        for bucket, own_ms in self._by_bucket(missed_ms, step_ms):
            bucket.missed += len(own_ms)
            bucket.first_ms, bucket.last_ms = min(bucket.first_ms, int(own_ms[0])), max(bucket.last_ms, int(own_ms[-1]))
        missed = end_ms = 0
        for start_ms, bucket in sorted(self._buckets.items(), reverse=True):
            suspected = max(bucket.missed, bucket.late if missed else 0)
            if not suspected or suspected < _MISSED_SHARE * (suspected + bucket.converted):
                missed = 0
                continue
            end_ms, missed = end_ms if missed else bucket.last_ms + 1, missed + bucket.missed
            if missed >= _MANY:
                spans += self._add(start_ms if bucket.late > 2 * bucket.missed else bucket.first_ms, end_ms, "late")
        return spans

    def lost(self, start_ms: int, end_ms: int) -> list[Span]:
        return self._add(start_ms, end_ms, "lost")

    def may_be_broken_variant(self, open_trials: int, open_converted: int) -> bool:
        """Whether conversions stopped lately and are still scarce. If the leading layout broke, it looks the same."""
        gaps, trials = self._tracker[_GAPS], self._tracker[_GAP_TRIALS]
        return bool(self._tracker[_DOUBT] > 0 and 4 * open_converted * trials <= open_trials * gaps)

    def for_open_trials(self, first_converted_ms: int) -> list[Outage]:
        """As `found`, but an outage with no end yet is over by the first open trial that has converted."""
        return [(a, max(a, first_converted_ms) if b == _NO_END else b, cause) for a, b, cause in self.found]

    @property
    def ongoing(self) -> bool:
        return bool(self._tracker[_STATUS])

    def take_news(self) -> list[Outage]:
        """The outages found since the last call, but for those that only lengthened another."""
        news, self._news = self._news, []
        return news

    def state(self) -> OutagesState:
        return OutagesState(self.found, self._tracker.tolist(), self._visitors.tobytes(), self._runs, self._buckets)

    def _add(self, start_ms: int, end_ms: int, cause: Cause) -> list[Span]:
        found = self.found
        touching = [outage for outage in found if outage[0] <= end_ms and start_ms <= outage[1]]
        if not (new := without([(start_ms, end_ms)], [outage[:2] for outage in touching])):
            return new
        joined = (min(start_ms, touching[0][0]), max(end_ms, touching[-1][1])) if touching else (start_ms, end_ms)
        found[:] = sorted([*(outage for outage in found if outage not in touching), (*joined, cause)])
        if not touching:
            self._news.append((start_ms, end_ms, cause))
        if len(found) > MAX_OUTAGES:
            at = min(range(len(found) - 1), key=lambda index: found[index + 1][0] - found[index][1])
            new += self._add(found[at][1], found[at + 1][0], found[at][2])
        return new

    def _by_bucket(self, time_ms: Ints, step_ms: int) -> list[tuple[Bucket, Ints]]:
        """The buckets of these times, each with its own."""
        if not len(time_ms):
            return []
        time_ms = np.sort(time_ms)
        time_ms = time_ms[time_ms > time_ms[-1] - _BUCKETS_KEPT * step_ms]
        starts, firsts = np.unique(time_ms // step_ms * step_ms, return_index=True)
        buckets = [self._buckets.setdefault(start, Bucket()) for start in starts.tolist()]
        for start in sorted(self._buckets)[:-_BUCKETS_KEPT]:
            del self._buckets[start]
        return list(zip(buckets, np.split(time_ms, firsts[1:]), strict=True))


def _bucket_ms(window_ms: int, grace_ms: int) -> int:
    """Short enough to show a brief incident, and long enough that those kept reach as far back as the join's memory."""
    return max(min(window_ms, 3_600_000), (window_ms + grace_ms) // 64)


@kernel
def _track(
    time_ms: Ints, converted: Ints, visitors: Array, tracker: Floats, recent: Array, least_ms: int, ended: Ints
) -> int:
    """Follows the runs. Fills `ended` with each one's start, end, status and whether it was the first of all."""
    count, longest = 0, _longest_gap(tracker)
    for index in range(len(time_ms)):
        time, visitor = time_ms[index], visitors[index]
        if time < tracker[_LAST_MS]:  # it had a longer window than those that settled before it
            continue
        if converted[index]:
            if tracker[_START_MS] and tracker[_LAST_MS] - tracker[_START_MS] >= least_ms:
                ended[count, 0], ended[count, 1] = tracker[_START_MS], time
                ended[count, 2], ended[count, 3] = tracker[_STATUS], tracker[_CONVERTED_MS] == 0
                count += 1
            if tracker[_CONVERTED_MS] and tracker[_STATUS] != _LATE:
                tracker[_GAPS] = tracker[_GAPS] * (1 - 1 / _MEMORY) + 1
                tracker[_GAP_TRIALS] = tracker[_GAP_TRIALS] * (1 - 1 / _MEMORY) + min(tracker[_QUIET] + 1, longest)
                longest = _longest_gap(tracker)
            tracker[_START_MS] = tracker[_QUIET] = tracker[_STATUS] = 0
            tracker[_CONVERTED_MS] = time
        elif time > tracker[_CONVERTED_MS]:
            tracker[_START_MS] = tracker[_START_MS] or time
            place = (visitor >> 1) % len(recent)
            if visitor == 0 or recent[place] != visitor:  # a monitor that reloads all night is no evidence
                recent[place] = visitor
                tracker[_QUIET] += 1
            if not tracker[_STATUS] and tracker[_QUIET] > longest and time - tracker[_START_MS] >= least_ms:
                tracker[_STATUS] = _STOPPED
        tracker[_LAST_MS] = time
        tracker[_DOUBT] = _DOUBTED_TRIALS if tracker[_STATUS] == _STOPPED else max(tracker[_DOUBT] - 1, 0)
    return count


@kernel
def _longest_gap(tracker: Floats) -> float:
    """After k gaps with T trials in all, the next is longer than n with chance (1 + n / T)^-k. This solves for n."""
    return float(tracker[_GAP_TRIALS] * (_CHANCE ** (-1 / tracker[_GAPS]) - 1)) if tracker[_GAPS] else np.inf
