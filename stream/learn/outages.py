"""Finds the spans of trials whose outcome is unknown, because their conversions did not reach the join in time.

A whole span is left out, with the trials in it that did convert. Leaving out only the trials that are known to have
missed a conversion would drop successes and keep failures. A span is unknown in any of these cases:

1. Stopped. A run of trials (see runs.py) is far too long for the recent conversion rate.
2. Late. Many conversions dated in a run arrived after its trials had settled, and at least one of them was for one of
   those trials, or no trial had ever converted. Without that proof they could be another system's, or old copies.
3. Late. Many trials in a stretch of time missed a conversion, and they are a fifth or more of those that had one. The
   join remembers trials only for a while. So if conversions that are too old to check came along with those, the
   stretch reaches back for as long as they are a fifth of the conversions of their time.
4. Lost. Kafka no longer had conversions that were still to be read.
"""

import numpy as np

from stream.arrays import Ints
from stream.experiment.durations import HOUR_MS
from stream.experiment.spans import MAX_TIME_MS, Span, format_span, without
from stream.learn.runs import LATE, ORDINARY, STOPPED, Runs
from stream.records.checkpoint import Bucket, Cause, Outage, OutagesState, Run
from stream.records.trials import Trials

MAX_OUTAGES = 1_000  # beyond this, the two that are closest are joined
_MANY = 10  # late conversions
_MISSED_SHARE = 0.2
_RUNS_KEPT, _BUCKETS_KEPT = 64, 256
_NEAR_MS = HOUR_MS  # how much earlier than a variant's fall the stop that it caused may seem to begin

_EXPLANATIONS = {
    "stopped": "conversions stopped",
    "late": "conversions came after their windows had closed; if that is usual, raise `grace`",
    "lost": "conversions were lost from Kafka before they were read",
}


def describe_outage(outage: Outage) -> str:
    return f"the trials {format_span(*outage[:2])} are unknown: {_EXPLANATIONS[outage[2]]}"


def too_old_to_check(time_ms: Ints, watermark_ms: int, window_ms: int, grace_ms: int) -> Ints:
    """The times of those conversions whose trials the join no longer remembers."""
    return time_ms[time_ms < watermark_ms - 2 * (window_ms + grace_ms)]


class Outages:
    """The methods that take evidence return the spans that have just become unknown."""

    def __init__(self, state: OutagesState) -> None:
        self._tracker = Runs(state.tracker, state.visitors)
        self.ongoing = next((outage for outage in state.found if outage[1] == MAX_TIME_MS), None)
        self._ended = [outage for outage in state.found if outage != self.ongoing]  # in order, and none touching
        self._news: list[Outage] = []
        self._runs, self._buckets = state.runs, state.buckets

    @property
    def found(self) -> list[Outage]:
        return [*self._ended, self.ongoing] if self.ongoing else self._ended

    def settled(self, trials: Trials, window_ms: int, grace_ms: int) -> list[Span]:
        spans = []
        for start_ms, end_ms, status, first in self._tracker.follow(trials, window_ms):
            if not self._runs or self._runs[-1].start_ms != start_ms:
                self._runs.append(Run(start_ms, MAX_TIME_MS, first))
            self._runs[-1].end_ms = end_ms or MAX_TIME_MS
            if status != ORDINARY:
                spans += self._add(start_ms, end_ms or MAX_TIME_MS, "stopped" if status == STOPPED else "late")
            if end_ms:
                self.ongoing = None
        del self._runs[:-_RUNS_KEPT]
        converted_ms = trials.time_ms[trials.has_goal_event]
        for bucket, own_ms in self._by_bucket(converted_ms, _bucket_ms(window_ms, grace_ms)):
            bucket.converted += len(own_ms)
        return spans

    def came_late(self, time_ms: Ints, missed_ms: Ints, watermark_ms: int, window_ms: int, grace_ms: int) -> list[Span]:
        """Takes the sorted times of conversions whose trials have settled, and of trials known to have missed one."""
        spans, step_ms = self._late_in_runs(time_ms, missed_ms), _bucket_ms(window_ms, grace_ms)
        unchecked_ms = too_old_to_check(time_ms, watermark_ms, window_ms, grace_ms)
        for bucket, own_ms in self._by_bucket(unchecked_ms, step_ms):
            bucket.unchecked = len(own_ms) + bucket.unchecked * (bucket.unchecked_at_ms + step_ms > watermark_ms)
            bucket.unchecked_at_ms = watermark_ms
        for bucket, own_ms in self._by_bucket(missed_ms, step_ms):
            bucket.missed, bucket.missed_at_ms = bucket.missed + len(own_ms), watermark_ms
            bucket.first_ms, bucket.last_ms = min(bucket.first_ms, int(own_ms[0])), max(bucket.last_ms, int(own_ms[-1]))
        return spans + self._late_in_buckets(step_ms)

    def lost(self, start_ms: int, end_ms: int) -> list[Span]:
        return self._add(start_ms, end_ms, "lost")

    def dismiss(self, span: Span) -> None:
        """A person says that the outcomes in this span are right as they are."""
        if self.ongoing and self.ongoing[0] < span[1]:
            self.ongoing = None
            self._tracker.start_afresh()
        self._ended = [(*part, cause) for *own, cause in self._ended for part in without([(own[0], own[1])], [span])]
        self._runs = [run for run in self._runs if run.end_ms <= span[0] or run.start_ms >= span[1]]
        self._buckets = {start: bucket for start, bucket in self._buckets.items() if start >= span[1]}

    def blame_variant(self, start_ms: int) -> bool:
        """A variant broke at about this time. Returns whether that explains a stop, whose failures were then real."""

        def is_explained(outage: Outage) -> bool:
            return outage[2] == "stopped" and outage[1] > start_ms and outage[0] > start_ms - _NEAR_MS

        explains = any(map(is_explained, self.found))
        self.ongoing = None if self.ongoing and is_explained(self.ongoing) else self.ongoing
        self._ended = [outage for outage in self._ended if not is_explained(outage)]
        if not self.ongoing:
            self._tracker.forget_present_run()
        return explains

    def for_open_trials(self, first_converted_ms: int) -> list[Outage]:
        """As `found`, but an outage with no end yet is over by the first open trial that has converted."""
        return [(a, max(a, first_converted_ms) if b == MAX_TIME_MS else b, cause) for a, b, cause in self.found]

    def take_news(self) -> list[Outage]:
        """The outages found since the last call, but for those that only lengthened another."""
        news, self._news = self._news, []
        return news

    def state(self) -> OutagesState:
        return OutagesState(self.found, *self._tracker.state(), self._runs, self._buckets)

    def _late_in_runs(self, time_ms: Ints, missed_ms: Ints) -> list[Span]:
        """Case 2."""
        spans = []
        for run in self._runs:
            if late := int(time_ms.searchsorted(run.end_ms) - time_ms.searchsorted(run.start_ms)):
                run.late += late
                run.proven |= bool(missed_ms.searchsorted(run.end_ms) > missed_ms.searchsorted(run.start_ms))
                if run.late >= _MANY and run.proven and not (run.end_ms == MAX_TIME_MS and self.ongoing):
                    if run.end_ms == MAX_TIME_MS:
                        self._tracker.mark_present_run(LATE)
                    spans += self._add(run.start_ms, run.end_ms, "late")
        return spans

    def _late_in_buckets(self, step_ms: int) -> list[Span]:
        """Case 3, going back in time."""
        spans, missed, end_ms, missed_at_ms = [], 0, 0, 0
        for start_ms, bucket in sorted(self._buckets.items(), reverse=True):
            missed_at_ms = bucket.missed_at_ms or missed_at_ms
            came_along = missed and abs(bucket.unchecked_at_ms - missed_at_ms) < step_ms
            suspected = bucket.missed + (bucket.unchecked if came_along else 0)
            if not suspected or suspected < _MISSED_SHARE * (suspected + bucket.converted):
                missed = 0
                continue
            end_ms, missed = end_ms if missed else bucket.last_ms + 1, missed + bucket.missed
            if missed >= _MANY:
                spans += self._add(start_ms if suspected > bucket.missed else bucket.first_ms, end_ms, "late")
        return spans

    def _add(self, start_ms: int, end_ms: int, cause: Cause) -> list[Span]:
        touching = [outage for outage in self.found if outage[0] <= end_ms and start_ms <= outage[1]]
        new = without([(start_ms, end_ms)], [outage[:2] for outage in touching])
        if not touching:
            self._news.append((start_ms, end_ms, cause))
        if end_ms == MAX_TIME_MS:
            self.ongoing = start_ms, end_ms, cause
            return new
        if touching := [outage for outage in touching if outage != self.ongoing]:
            start_ms, end_ms, cause = min(start_ms, touching[0][0]), max(end_ms, touching[-1][1]), touching[0][2]
        ended = self._ended = sorted(
            [*(each for each in self._ended if each not in touching), (start_ms, end_ms, cause)]
        )
        if len(ended) > MAX_OUTAGES:
            at = min(range(len(ended) - 1), key=lambda index: ended[index + 1][0] - ended[index][1])
            new += self._add(ended[at][1], ended[at + 1][0], ended[at][2])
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
    return max(min(window_ms, HOUR_MS), (window_ms + grace_ms) // 64)
