"""Decides what to do about a fall in conversions, from the evidence that learn/fall_watch.py gathers.

Late in an experiment nearly everyone sees one layout, so a broken variant, broken tracking and a quiet night all look
alike. Only other layouts can tell them apart. So a fall starts a probe, in which each leading variant is kept from some
of the visitors. It ends in one of these ways:

1. Layouts without one variant convert, and those with it do far worse than the model expects. That variant is demoted:
   its weight is lowered by the fall. A few visitors still see it, and it is taken back once they convert as they did.
2. The fall is in one context. A second probe then judges that context alone, and may demote a variant only there.
3. Every layout has fallen alike. That is noted, and the layouts stay as they were.
4. Conversions are as usual after all.

The model leaves out a demoted variant's trials. So it keeps what it knew, and has nothing to unlearn when the fault is
mended. A fall that proves to be a lasting change is handed over to it: those trials then count after all.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
from msgspec.structs import replace

from stream.arrays import Flags, Ints
from stream.experiment.revisions import Definition
from stream.experiment.spans import MAX_TIME_MS, Span, format_second
from stream.learn.fall_evidence import HALVED, LEAST_RATIO, LOWER, MENDED, RISEN, STOPPED
from stream.learn.fall_watch import FallWatch, Look
from stream.learn.recent import PAGE, Judged, Subjects
from stream.records.reactions import NEXT_TO_NONE, BrokenSpan, Choice, Fall, Probe, Reactions, ReactorState, Step
from stream.records.trials import Trials
from stream.records.withdrawals import Withdrawal

# Thresholds, in nats.
_PAGE_ALARMS = np.array([10.0, 7.5, 7.0])  # to probe, for each size of fall
_VARIANT_ALARM, _CONTEXT_ALARM, _FOR_CAUTION = 9.0, 14.0, 3.0
_GUILTY, _CLEAR_LEAD = 6.0, 2.0  # to end a probe; the lead is over any other subject that would explain the fall
_RISEN, _MENDED = 6.0, 5.0

_LEADING = 0.25  # of the conversions; variants with less are left to the model
_COMMON_CONTEXT = 0.05  # and so are context values with less than this
_PROBE_CONVERSIONS = 80  # that a probe takes from a variant between two looks, at the most
_LEAST_SHARE, _MOST_SHARE, _DOUBT_SHARE = 0.05, 0.5, 0.12
_SWAPPED_SLOTS = 3  # on average, at the most
_SHORTEST_PROBE, _LONGEST_PROBE = 10, 600  # expected conversions
# A demoted variant's retests get a share of √(k / the visitors since), which balances their cost against that of
# missing a repair. These are k and the least and most share. One that still converts costs less to show.
_RETEST_STOPPED, _RETEST_CONVERTING = (3, 0.003, 0.02), (30, 0.006, 0.04)
_LASTING_CONVERSIONS, _LASTING_SHARE = 300, 0.2  # a demoted variant that brings these is still the best on offer
_UNSEEN = 1_000  # trials
_ENDS_STOP = 50  # conversions
_MOST_SPANS = 200


class Reactor:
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

    def act(self, look: Look | None, definition: Definition, withdrawn: Sequence[Withdrawal], settled_ms: int) -> None:
        """`settled_ms` is the time of the latest settled trial."""
        state = self._state
        state.stops = [span for span in state.stops if span[1] > settled_ms]
        if look is None:
            return
        before = self._progress()
        self._end_unserved(served := _served(definition, withdrawn), look.until_ms)
        for fall in self.reactions.falls:
            self._follow_fall(fall, look)
        usable = served - {(fall.name, fall.value) for fall in self.reactions.demoted if not fall.context}
        if before != self._progress() or definition.state != "running":
            pass  # the evidence was against a ratio that no longer holds, or the bandit is off
        elif self.reactions.probe and state.suspect_ms is not None:
            self._follow_probe(self.reactions.probe, state.suspect_ms, look, usable)
        else:
            self._consider_probe(look, usable)
        if before != self._progress():
            for fall in self.reactions.falls:
                state.measured[fall.subject] = self._measured(fall, look)
            self._watch.restart(look)

    def tell_of_stop(self, text: str) -> None:
        """News that conversions stopped, or are back. A probe may yet show that a variant was the cause."""
        if self._state.suspect_ms is None:
            self._tell(text)
        else:
            self._state.held.append(text)

    def trained(self, position: int, kept: float, last_page: Trials) -> None:
        """A trainer has read the record this far, and its model kept this share of its evidence on the last page."""
        state = self._state
        if kept < 1 and position > state.rows_read:
            self._change(forgot_ms=(latest_ms := int(last_page.time_ms.max())))
            share, when = min(1 - kept, 0.99), format_second(latest_ms)
            self._step("forgot", f"forgot {share:.0%} of the evidence from before {when}: the effects have changed")
            for fall in self.reactions.demoted:
                if not fall.is_stop and fall.start_ms < latest_ms:
                    self._hand_over(fall, "it is learned afresh with the others")
        state.rows_read = max(state.rows_read, position)

    def redefine(self, old: Definition, new: Definition, withdrawn: Sequence[Withdrawal], now_ms: int) -> None:
        self._end_unserved(_served(new, withdrawn), now_ms)
        for fall in self.reactions.demoted:
            if new.restored_ms.get(fall.name, {}).get(fall.value) != old.restored_ms.get(fall.name, {}).get(fall.value):
                self._end(fall, now_ms)
                self._step("taken_back", f"taken back: {fall.subject} was restored")
        if self.reactions.probe and new.state != "running":
            self._end_probe(f"the experiment is {new.state}")
        if new.experiment.model.preset == "paper":
            if self.reactions.probe:
                self._end_probe("the paper preset makes none")
            for fall in self.reactions.demoted:
                self._hand_over(fall, "the paper preset demotes nothing")
            for fall in self.reactions.falls:
                self._end(fall, now_ms)

    def trust(self, span: Span) -> None:
        """A person says that the outcomes in this span are right as they are."""
        for fall in self.reactions.demoted:
            if fall.start_ms < span[1]:
                self._hand_over(fall, "its failures are to count")
        kept = (each for each in self.reactions.left_out if each.end_ms <= span[0] or each.start_ms >= span[1])
        self._change(left_out=tuple(kept))
        self._state.stops = [stop for stop in self.stops if stop[1] <= span[0] or stop[0] >= span[1]]

    def _progress(self) -> object:
        """Changes with each step, and as a fall begins or ends."""
        return self.reactions.steps, len(self.reactions.falls)

    def _end_unserved(self, served: set[Choice], now_ms: int) -> None:
        for fall in self.reactions.demoted:
            if (fall.name, fall.value) not in served:
                self._end(fall, now_ms)
                self._tell(f"{fall.subject} is no longer demoted, since it is not served at all")

    def _consider_probe(self, look: Look, usable: set[Choice]) -> None:
        state, evidence, subjects = self._state, look.evidence, look.subjects
        leading = _leading(look.present, subjects, usable)
        stopped = evidence.cusums[STOPPED] * (_common_contexts(look) & (subjects.ratios >= NEXT_TO_NONE))
        if alarm := self._alarm(look, leading):
            self._suspect(look, leading, *alarm)
        elif stopped.max() > _CONTEXT_ALARM + _FOR_CAUTION * self._watch.caution:
            context = int(stopped.argmax())
            self._suspect_context(look, context, usable, int(evidence.start_ms[STOPPED, context]))
        elif look.doubts and not state.doubted and len(leading):
            self._start_probe(look, leading, "the model's predictions have been off", _DOUBT_SHARE)
        elif self.reactions.probe and not look.doubts:
            self._end_probe("the model has seen enough of other layouts")
        state.doubted = look.doubts

    def _alarm(self, look: Look, leading: Ints) -> tuple[str, int] | None:
        """What has fallen, and when that began."""
        evidence = look.evidence
        excess = evidence.cusums[: LOWER + 1, PAGE] - _PAGE_ALARMS
        if excess.max() > 0 and not any(fall.kind == "page" and fall.is_stop for fall in self.reactions.falls):
            return "conversions", int(evidence.start_ms[excess.argmax(), PAGE])
        if evidence.cusums[RISEN, 1:].max() > _RISEN / 2:  # then whatever is not shown with that one seems to fall
            return None
        cusums = evidence.cusums[: HALVED + 1, leading]
        if cusums.max(initial=0) > _VARIANT_ALARM + _FOR_CAUTION * self._watch.caution:
            test, place = np.unravel_index(cusums.argmax(), cusums.shape)
            number = leading[place]
            return f"the conversions of {look.subjects.spelled(number)}", int(evidence.start_ms[test, number])
        return None

    def _suspect(self, look: Look, variants: Ints, what: str, start_ms: int, context: Choice | None = None) -> None:
        self._start_probe(look, variants, f"{what} have fallen since {format_second(start_ms)}", _MOST_SHARE, context)
        self._state.suspect_ms, self._state.seen_at = start_ms, look.trials
        self._watch.hold_weights(look)

    def _suspect_context(self, look: Look, number: int, usable: set[Choice], start_ms: int) -> None:
        subjects = look.subjects
        leading = _leading(look.present.only(number), subjects, usable)
        self._suspect(look, leading, f"the conversions of {subjects.spelled(number)}", start_ms, subjects.names(number))

    def _start_probe(self, look: Look, leading: Ints, reason: str, share: float, context: Choice | None = None) -> None:
        if self.reactions.probe:
            self._end_probe("a larger one takes its place")
        variants = tuple(look.subjects.names(number) for number in leading.tolist())
        share = min(share, _most_share(look), _SWAPPED_SLOTS / max(len({slot for slot, _ in variants}), 1))
        self._change(probe=(probe := Probe(reason, look.until_ms, variants, round(share, 3), context)))
        self._step("probe_started", f"probe started: {probe.describe()}")

    def _follow_probe(self, probe: Probe, start_ms: int, look: Look, usable: set[Choice]) -> None:
        evidence, subjects = look.evidence, look.subjects
        is_empty = not look.present.rates.any()
        self._state.seen_at = self._state.seen_at if is_empty else look.trials
        if probe.context and (subjects.number(*probe.context) is None or look.trials > self._state.seen_at + _UNSEEN):
            self._end_probe("its context is no longer seen")
            return
        variants = np.array([subjects.number(*variant) for variant in probe.variants], np.int64)
        suspects = variants if probe.context else np.r_[variants, np.flatnonzero(_common_contexts(look))]
        guilt = evidence.sums[: HALVED + 1, suspects].max(axis=0)
        second, first = np.sort(np.r_[0, 0, guilt])[-2:]
        if first > _GUILTY and (first > second + _CLEAR_LEAD or first > 3 * _GUILTY):
            blamed = int(suspects[guilt.argmax()])
            if subjects.is_context[blamed]:  # a variant may yet be the cause, if it is broken only there
                self._end_probe(f"the fall is among the visitors with {subjects.spelled(blamed)}")
                self._suspect_context(look, blamed, usable, start_ms)
                return
            self._demote(blamed, probe.context, start_ms, look)
            if len(others := variants[(guilt[: len(variants)] > _CLEAR_LEAD) & (variants != blamed)]):
                self._suspect(look, others, "other conversions may", start_ms, probe.context)
            return

        page_ratio = subjects.ratios[PAGE]
        is_served = is_empty | (look.present.shares(subjects.count)[variants] > _LEADING / 5)
        left = ~evidence.cleared(variants, page_ratio) & is_served
        observed, expected = evidence.observed[PAGE], evidence.expected[PAGE] * page_ratio
        is_open = left.any() or guilt[len(variants) :].max(initial=0) > _CLEAR_LEAD / 2 or expected < _SHORTEST_PROBE
        if is_open and expected < _LONGEST_PROBE:
            self._change(probe=replace(probe, variants=tuple(compress(probe.variants, left))))
            return
        if observed > expected / 3:
            self._watch.grow_cautious()
        if observed > expected - 2 * math.sqrt(expected):
            self._end_probe("no variant is broken, and conversions are as usual")
            return
        if probe.context:
            before = float(subjects.ratios[subjects.number(*probe.context)])
            fall = Fall("context", *probe.context, start_ms, _ratio(before * observed, expected))
        else:
            fall = Fall("page", "", "", start_ms, _ratio(observed, evidence.expected[PAGE]))
            self._state.stops += [(start_ms, MAX_TIME_MS)] * fall.is_stop
        self._begin(fall)
        self._end_probe(f"no variant is broken: {fall.describe()}")

    def _demote(self, number: int, context: Choice | None, start_ms: int, look: Look) -> None:
        subjects, ratio = look.subjects, _ratio(*look.evidence.ratio_parts[:, number])
        slot, variant = subjects.names(number)
        context = context if context and subjects.can_confine(slot, context[0]) else None
        self._begin(fall := Fall("variant", slot, variant, start_ms, ratio, _RETEST_STOPPED[2], context))
        numbers = number, context and subjects.number(*context)
        span = BrokenSpan(fall.subject, tuple(subjects.place(each) for each in numbers if each), start_ms, MAX_TIME_MS)
        self._change(left_out=(*self.reactions.left_out, span)[-_MOST_SPANS:])
        if fall.is_stop:
            self._state.held = []
        self._end_probe(f"the fall is in the layouts with {fall.subject}, and not in the tracking")
        self._step("demoted", f"demoted: {fall.describe()}")

    def _end_probe(self, found: str) -> None:
        state = self._state
        self._change(probe=None)
        self._step("probe_ended", f"probe ended: {found}")
        for text in state.held:
            self._tell(text)
        state.suspect_ms, state.held = None, []
        self._watch.hold_weights(None)

    def _follow_fall(self, fall: Fall, look: Look) -> None:
        evidence, number = look.evidence, look.subjects.of_fall(fall)
        if number is None:
            self._end(fall, look.until_ms)
        elif fall.kind == "variant":
            self._follow_demoted(fall, look, number)
        elif evidence.cusums[RISEN, number] > _RISEN:
            self._end(fall, look.until_ms)
            self._tell(f"{fall.subject} converts as expected again")
        elif fall.kind == "page" and fall.is_stop and evidence.observed[PAGE] > _ENDS_STOP:
            self._close_stop(look.until_ms)  # few as they are, the conversions can be learned from
            self._replace(fall, replace(fall, ratio=_ratio(*evidence.ratio_parts[:, PAGE].tolist())))

    def _follow_demoted(self, fall: Fall, look: Look, number: int) -> None:
        evidence = look.evidence
        if evidence.cusums[MENDED, number] > _MENDED:
            self._end(fall, look.until_ms)
            self._step("taken_back", f"taken back: {fall.subject} converts as it used to")
        elif evidence.observed[number] > max(_LASTING_CONVERSIONS, _LASTING_SHARE * evidence.observed[PAGE]):
            self._hand_over(fall, "it converts less than it did, but is still worth showing")
            self._watch.grow_cautious()
        else:
            own, others, began_at = self._measured(fall, look)
            now = replace(fall, ratio=_ratio(own, others))
            scale, least, most = _RETEST_STOPPED if now.is_stop else _RETEST_CONVERTING
            share = min(max(math.sqrt(scale / (1 + look.trials - began_at)), least), most)
            # The share grows with the evidence of a repair, which is then soon confirmed or gone.
            hope = max(evidence.cusums[RISEN, number] * (1 - now.ratio), evidence.cusums[MENDED, number] / 2)
            share = min(share * math.exp(min(hope, 10)), _most_share(look))
            self._replace(fall, replace(now, retest_share=round(share, 4)))

    def _measured(self, fall: Fall, look: Look) -> tuple[float, float, int]:
        """The two sums of its ratio, over all trials since it began; and how many trials there were by then."""
        own, others, began_at = self._state.measured.get(fall.subject, (0.0, 0.0, look.trials))
        more_own, more_others = look.evidence.ratio_parts[:, look.subjects.of_fall(fall)].tolist()
        return own + more_own, others + more_others, began_at

    def _begin(self, fall: Fall) -> None:
        """It takes the place of any earlier fall of the same subject."""
        self._state.measured.pop(fall.subject, None)
        self._change(falls=(*(each for each in self.reactions.falls if each.subject != fall.subject), fall))

    def _end(self, fall: Fall, end_ms: int) -> None:
        if fall.kind == "page":
            self._close_stop(end_ms)
        elif fall.kind == "variant":
            spans = (replace(span, end_ms=end_ms) if span.is_of(fall) else span for span in self.reactions.left_out)
            self._change(left_out=tuple(span for span in spans if span.end_ms > span.start_ms))
        self._state.measured.pop(fall.subject, None)
        self._change(falls=tuple(each for each in self.reactions.falls if each != fall))
        self._watch.forget_evidence()

    def _hand_over(self, fall: Fall, why: str) -> None:
        self._end(fall, fall.start_ms)
        self._step("taken_back", f"taken back: {fall.subject}, with the trials since its fall: {why}")

    def _close_stop(self, now_ms: int) -> None:
        self._state.stops = [(start_ms, min(end_ms, now_ms)) for start_ms, end_ms in self.stops]

    def _replace(self, old: Fall, new: Fall) -> None:
        self._change(falls=tuple(new if each == old else each for each in self.reactions.falls))

    def _step(self, step: Step, text: str) -> None:
        steps = self.reactions.steps
        self._change(steps=steps | {step: steps.get(step, 0) + 1})
        self._tell(text)

    def _change(self, **fields: object) -> None:
        self._state.reactions = replace(self.reactions, **fields)


def _served(definition: Definition, withdrawn: Sequence[Withdrawal]) -> set[Choice]:
    every = {(slot, variant) for slot, variants in definition.experiment.slots.items() for variant in variants}
    return every - {(each.slot, each.variant) for each in withdrawn}


def _leading(present: Judged, subjects: Subjects, usable: set[Choice]) -> Ints:
    """The usable variants that bring many of these trials' conversions, and whose slot has another to try."""
    choices, many = Counter(slot for slot, _ in usable), np.flatnonzero(present.shares(subjects.count) >= _LEADING)
    named = {number: subjects.names(number) for number in many.tolist() if number not in subjects.firsts}
    return np.array([number for number, own in named.items() if own in usable and choices[own[0]] > 1], np.int64)


def _common_contexts(look: Look) -> Flags:
    expected = look.evidence.expected
    common: Flags = look.subjects.is_context & (expected > _COMMON_CONTEXT * expected[PAGE])
    return common


def _most_share(look: Look) -> float:
    """Of the visitors, that a probe or a retest may take. On a busy site a few tell as much as is needed."""
    return max(_LEAST_SHARE, min(_MOST_SHARE, _PROBE_CONVERSIONS / max(look.in_flight, 1)))


def _ratio(own: float, others: float) -> float:
    return float(min(max(own / max(others, 1e-9), LEAST_RATIO), 0.9))
