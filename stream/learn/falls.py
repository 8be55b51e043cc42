"""Keeps the falls that probes have found, and follows each until it is over.

A demoted variant's weight is lowered by its fall. A few visitors still see it, and it is taken back once they convert
as they did. The model leaves out its trials meanwhile. So it keeps what it knew, and has nothing to unlearn when the
fault is mended. A fall that proves to be a lasting change is handed over to the model, and those trials then count.
"""

import math
from collections.abc import Callable

from msgspec.structs import replace

from stream.experiment.file import Experiment
from stream.experiment.revisions import Definition
from stream.experiment.spans import MAX_TIME_MS, Span, format_second
from stream.learn.fall_evidence import LEAST_RATIO, MENDED, RISEN
from stream.learn.fall_watch import FallLook, FallWatch
from stream.learn.subjects import PAGE, Subjects
from stream.records.reactions import BrokenSpan, Choice, Fall, Reactions, ReactionStep, ReactorState, Segment
from stream.records.trials import Trials

RISEN_NATS, _MENDED_NATS = 6.0, 5.0
# A demoted variant is retested on a share of √(k / the visitors since its fall), which balances the cost of showing it
# against that of missing a repair. One that still converts costs less to show. Each has k, and the share's bounds.
_RETEST_STOPPED, _RETEST_CONVERTING = (3, 0.003, 0.02), (30, 0.006, 0.04)
_LASTING_CONVERSIONS, _LASTING_SHARE = 300, 0.2  # a demoted variant that brings these is still the best on offer
_ENDS_STOP = 50  # conversions, after which a page that had none is taken to have a few
_MOST_SPANS, _MOST_BOUNDS = 200, 10_000  # that a snapshot has room for


class Falls:
    """`tell` is given each step, in words."""

    def __init__(self, state: ReactorState, watch: FallWatch, tell: Callable[[str], None]) -> None:
        self._state, self._watch, self._tell = state, watch, tell

    @property
    def reactions(self) -> Reactions:
        return self._state.reactions

    @property
    def stops(self) -> list[Span]:
        """When the whole page had no conversions. This is for open trials: learn/outages.py judges settled ones."""
        return self._state.stops

    def begin(self, fall: Fall, subjects: Subjects) -> None:
        """It takes the place of any earlier fall of the same subject."""
        fall = replace(fall, retest_share=_RETEST_STOPPED[2] * (fall.kind == "variant"))
        self._state.measured.pop(fall.subject, None)
        self.change(falls=(*(each for each in self.reactions.falls if each.subject != fall.subject), fall))
        if fall.kind == "page":
            self._state.stops += [(fall.start_ms, MAX_TIME_MS)] * fall.is_stop
        # To the model, a context with no conversions would look like a change in the effects.
        elif fall.kind == "variant" or fall.is_stop:
            self.change(left_out=_latest([*self.reactions.left_out, subjects.span_of(fall)]))
        if fall.kind == "variant":
            self.step("demoted", f"demoted: {fall.describe()}")

    def follow(self, look: FallLook, served: set[Choice]) -> None:
        self._end_unserved(served, look.until_ms)
        for fall in self.reactions.falls:
            self._follow_fall(fall, look)

    def keep_measures(self, look: FallLook) -> None:
        """Stores what the evidence says of each fall's ratio, before it is started again."""
        for fall in self.reactions.falls:
            self._state.measured[fall.subject] = self._measured(fall, look)

    def redefine(self, old: Definition, new: Definition, served: set[Choice], now_ms: int) -> None:
        self._end_unserved(served, now_ms)
        for fall in self.reactions.demoted:
            before_ms, after_ms = (each.restored_ms.get(fall.slot, {}).get(fall.variant) for each in (old, new))
            if before_ms != after_ms:
                self._end(fall, now_ms)
                self.step("taken_back", f"taken back: {fall.subject} was restored")
        for fall in self.reactions.falls:
            if fall.context and not _is_declared(fall.context, new.experiment):
                self._end(fall, now_ms)
                self._tell(f"{fall.subject} is no longer followed, since that context has been removed")
        if new.experiment.model.preset == "paper":
            for fall in self.reactions.demoted:
                self._hand_over(fall, "the paper preset demotes nothing")
            for fall in self.reactions.falls:
                self._end(fall, now_ms)

    def trained(self, position: int, kept: float, last_page: Trials) -> None:
        """A trainer has read the record this far, and its model kept this share of its evidence on the last page."""
        state = self._state
        if kept < 1 and position > state.rows_read:
            self.change(forgot_ms=(latest_ms := int(last_page.time_ms.max())))
            share, when = min(1 - kept, 0.99), format_second(latest_ms)
            self.step("forgot", f"forgot {share:.0%} of the evidence from before {when}: the effects have changed")
            for fall in self.reactions.demoted:
                if not fall.is_stop and fall.start_ms < latest_ms:
                    self._hand_over(fall, "it is learned afresh with the others")
        state.rows_read = max(state.rows_read, position)

    def trust(self, span: Span) -> None:
        """A person says that the outcomes in this span are right as they are."""
        for fall in self.reactions.demoted:
            if fall.start_ms < span[1]:
                self._hand_over(fall, "its failures are to count")
        kept = (each for each in self.reactions.left_out if each.end_ms <= span[0] or each.start_ms >= span[1])
        self.change(left_out=tuple(kept))
        self._state.stops = [stop for stop in self.stops if stop[1] <= span[0] or stop[0] >= span[1]]

    def step(self, step: ReactionStep, text: str) -> None:
        steps = self.reactions.steps
        self.change(steps=steps | {step: steps.get(step, 0) + 1})
        self._tell(text)

    def change(self, **fields: object) -> None:
        self._state.reactions = replace(self.reactions, **fields)

    def _end_unserved(self, served: set[Choice], now_ms: int) -> None:
        for fall in self.reactions.demoted:
            if fall.choice not in served:
                self._end(fall, now_ms)
                self._tell(f"{fall.subject} is no longer demoted, since it is not served at all")

    def _follow_fall(self, fall: Fall, look: FallLook) -> None:
        evidence, number = look.evidence, look.subjects.of_fall(fall)
        if number is None:
            self._end(fall, look.until_ms)
        elif fall.kind == "variant":
            self._follow_demoted(fall, look, number)
        elif evidence.cusums[RISEN, number] > RISEN_NATS:
            self._end(fall, look.until_ms)
            self._tell(f"{fall.subject} converts as expected again")
        elif fall.kind == "page" and fall.is_stop and evidence.observed[PAGE] > _ENDS_STOP:
            self._close_stop(look.until_ms)  # few as they are, the conversions can be learned from
            self._replace(fall, replace(fall, ratio=ratio_of(*evidence.ratio_parts[:, PAGE].tolist())))

    def _follow_demoted(self, fall: Fall, look: FallLook, number: int) -> None:
        evidence = look.evidence
        if evidence.cusums[MENDED, number] > _MENDED_NATS:
            self._end(fall, look.until_ms)
            self.step("taken_back", f"taken back: {fall.subject} converts as it used to")
        elif evidence.observed[number] > max(_LASTING_CONVERSIONS, _LASTING_SHARE * evidence.observed[PAGE]):
            self._hand_over(fall, "it converts less than it did, but is still worth showing")
            self._watch.grow_cautious()
        else:
            own, others, began_at = self._measured(fall, look)
            now = replace(fall, ratio=ratio_of(own, others))
            scale, least, most = _RETEST_STOPPED if now.is_stop else _RETEST_CONVERTING
            share = min(max(math.sqrt(scale / (1 + look.trials - began_at)), least), most)
            # The share grows with the evidence of a repair, which is then soon confirmed or gone.
            repair_nats = max(evidence.cusums[RISEN, number] * (1 - now.ratio), evidence.cusums[MENDED, number] / 2)
            share = min(share * math.exp(min(repair_nats, 10)), look.most_share)
            self._replace(fall, replace(now, retest_share=round(share, 4)))

    def _measured(self, fall: Fall, look: FallLook) -> tuple[float, float, int]:
        """The two sums of its ratio, over all trials since it began; and how many trials there were by then."""
        own, others, began_at = self._state.measured.get(fall.subject, (0.0, 0.0, look.trials))
        more_own, more_others = look.evidence.ratio_parts[:, look.subjects.of_fall(fall)].tolist()
        return own + more_own, others + more_others, began_at

    def _end(self, fall: Fall, end_ms: int) -> None:
        if fall.kind == "page":
            self._close_stop(end_ms)
        else:
            spans = (replace(span, end_ms=end_ms) if span.is_of(fall) else span for span in self.reactions.left_out)
            self.change(left_out=tuple(span for span in spans if span.end_ms > span.start_ms))
        self._state.measured.pop(fall.subject, None)
        self.change(falls=tuple(each for each in self.reactions.falls if each != fall))
        self._watch.forget_evidence()

    def _hand_over(self, fall: Fall, why: str) -> None:
        """Ends a demotion as if it had never begun, so that the model learns from its trials."""
        self._end(fall, fall.start_ms)
        self.step("taken_back", f"taken back: {fall.subject}, with the trials since its fall: {why}")

    def _close_stop(self, now_ms: int) -> None:
        self._state.stops = [(start_ms, min(end_ms, now_ms)) for start_ms, end_ms in self.stops]

    def _replace(self, old: Fall, new: Fall) -> None:
        self.change(falls=tuple(new if each == old else each for each in self.reactions.falls))


def _is_declared(segment: Segment, experiment: Experiment) -> bool:
    declared = experiment.context.get(segment.key, ())
    return isinstance(declared, str) or segment.value in declared


def _latest(spans: list[BrokenSpan]) -> tuple[BrokenSpan, ...]:
    while len(spans) > _MOST_SPANS or sum(len(span.readings[1]) for span in spans if span.readings) > _MOST_BOUNDS:
        del spans[0]
    return tuple(spans)


def ratio_of(own: float, others: float) -> float:
    """Kept away from 0 and from 1, so that the tests of a return have something to tell apart."""
    return float(min(max(own / max(others, 1e-9), LEAST_RATIO), 0.9))
