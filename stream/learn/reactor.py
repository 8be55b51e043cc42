"""Decides what to do about a fall in conversions, from the evidence that learn/fall_watch.py gathers.

Late in an experiment nearly everyone sees one layout, so a broken variant, broken tracking and a quiet night all look
alike. Only other layouts can tell them apart. So a fall starts a probe, in which each leading variant is kept from some
of the visitors. It ends in one of these ways:

1. Layouts without one variant convert, and those with it do far worse than the model expects. That variant is demoted:
   its weight is lowered by the fall. A few visitors still see it, and it is taken back once they convert as they did.
2. Every layout has fallen alike, on the whole page or in one context. That is noted, and the layouts stay as they were.
3. Conversions are as usual after all.

The model leaves out a demoted variant's trials. So it keeps what it knew, and has nothing to unlearn when the fault is
mended. A fall that proves to be a lasting change is handed over to it: those trials then count after all.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace

from stream.arrays import Ints
from stream.experiment.file import spell
from stream.experiment.revisions import Definition
from stream.experiment.spans import MAX_TIME_MS, Span, format_second
from stream.learn.fall_evidence import HALVED, LEAST_RATIO, LOWER, MENDED, RISEN
from stream.learn.fall_watch import FallWatch, Look
from stream.learn.recent import PAGE
from stream.records.reactions import BrokenSpan, Fall, Probe, Reactions, ReactorState, Step
from stream.records.trials import Trials
from stream.records.withdrawals import Withdrawal

# Thresholds, in nats.
_PAGE_ALARMS = np.array([10.0, 7.5, 7.0])  # to probe, for each size of fall
_VARIANT_ALARM, _FOR_CAUTION = 9.0, 3.0
_GUILTY, _CLEAR_LEAD = 6.0, 2.0  # to end a probe; the lead is over any other subject that would explain the fall
_BACK = 6.0

_LEADING = 0.25  # of the conversions; variants with less are left to the model
_PROBE_CONVERSIONS = 80  # that a probe takes from a variant between two looks, at the most
_LEAST_SHARE, _MOST_SHARE, _DOUBT_SHARE = 0.05, 0.5, 0.12
_SWAPPED_SLOTS = 3  # on average, at the most
_SHORTEST_PROBE, _LONGEST_PROBE = 10, 600  # expected conversions
# A demoted variant's retests get this many visitors divided by those since it was demoted, within these shares. One
# that still converts costs less to show and takes longer to judge, so it gets more.
_RETEST_STOPPED, _RETEST_CONVERTING = (150, 0.003, 0.02), (600, 0.006, 0.04)
_LASTING_CONVERSIONS, _LASTING_SHARE = 300, 0.2  # a demoted variant that brings these is still the best on offer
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
        self._end_unserved(definition, withdrawn, look.until_ms)
        for fall in self.reactions.falls:
            self._follow_fall(fall, look)
        if before != self._progress() or definition.state != "running":
            pass  # the evidence was against a ratio that no longer holds, or the bandit is off
        elif state.suspect_ms is not None:
            self._follow_probe(look, state.suspect_ms)
        else:
            self._consider_probe(look, self._leading(look, definition, withdrawn))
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
        self._end_unserved(new, withdrawn, now_ms)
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

    def _end_unserved(self, definition: Definition, withdrawn: Sequence[Withdrawal], now_ms: int) -> None:
        served = _served(definition, withdrawn)
        for fall in self.reactions.demoted:
            if (fall.name, fall.value) not in served:
                self._end(fall, now_ms)
                self._tell(f"{fall.subject} is no longer demoted, since it is not served at all")

    def _leading(self, look: Look, definition: Definition, withdrawn: Sequence[Withdrawal]) -> Ints:
        """The variants that bring many of the conversions, and whose slot has another to try."""
        usable = _served(definition, withdrawn) - {(fall.name, fall.value) for fall in self.reactions.demoted}
        choices = Counter(slot for slot, _ in usable)
        many = np.flatnonzero(look.shares >= _LEADING)
        named = {number: look.subjects.names(number) for number in many.tolist() if number not in look.subjects.firsts}
        return np.array([number for number, own in named.items() if own in usable and choices[own[0]] > 1], np.int64)

    def _consider_probe(self, look: Look, leading: Ints) -> None:
        state = self._state
        if alarm := self._alarm(look, leading):
            whose, start_ms = alarm
            self._start_probe(look, leading, f"{whose} have fallen since {format_second(start_ms)}", _MOST_SHARE)
            state.suspect_ms = start_ms
            self._watch.hold_weights(look)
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
        if evidence.cusums[RISEN, 1:].max() > _BACK / 2:  # then whatever is not shown with that one seems to fall
            return None
        cusums = evidence.cusums[: HALVED + 1, leading]
        if cusums.max(initial=0) > _VARIANT_ALARM + _FOR_CAUTION * self._watch.caution:
            test, place = np.unravel_index(cusums.argmax(), cusums.shape)
            choice = spell(dict([look.subjects.names(leading[place])]))
            return f"the conversions of {choice}", int(evidence.start_ms[test, leading[place]])
        return None

    def _start_probe(self, look: Look, leading: Ints, reason: str, share: float) -> None:
        if self.reactions.probe:
            self._end_probe("a larger one takes its place")
        variants = tuple(look.subjects.names(number) for number in leading.tolist())
        share = min(share, _most_share(look), _SWAPPED_SLOTS / max(len({slot for slot, _ in variants}), 1))
        self._change(probe=(probe := Probe(reason, look.until_ms, variants, round(share, 3))))
        self._step("probe_started", f"probe started: {probe.describe()}")

    def _follow_probe(self, look: Look, start_ms: int) -> None:
        probe, evidence, subjects = self.reactions.probe, look.evidence, look.subjects
        assert probe is not None
        variants = np.array([subjects.number(*variant) for variant in probe.variants], np.int64)
        contexts = np.flatnonzero(subjects.is_context & (evidence.expected > 0.1 * evidence.expected[PAGE]))
        suspects = np.r_[variants, contexts]
        guilt = evidence.sums[: HALVED + 1, suspects].max(axis=0)
        second, first = np.sort(np.r_[0, 0, guilt])[-2:]
        if first > _GUILTY and (first > second + _CLEAR_LEAD or first > 3 * _GUILTY):
            self._blame(int(suspects[guilt.argmax()]), look, start_ms)
            return
        left = ~evidence.cleared(variants, look.ratios[PAGE]) & (look.shares[variants] > _LEADING / 5)
        observed, expected = evidence.observed[PAGE], evidence.expected[PAGE] * look.ratios[PAGE]
        if expected < _LONGEST_PROBE and (left.any() or expected < _SHORTEST_PROBE):
            still = tuple(variant for variant, is_left in zip(probe.variants, left, strict=True) if is_left)
            self._change(probe=replace(probe, variants=still))
            return
        if observed > expected / 3:
            self._watch.grow_cautious()
        if observed > expected - 2 * math.sqrt(expected):
            self._end_probe("no variant is broken, and conversions are as usual")
        else:
            self._blame(PAGE, look, start_ms)

    def _blame(self, number: int, look: Look, start_ms: int) -> None:
        """Ends the probe. The subject's fall takes the place of any earlier one of its own."""
        ratio, state = _ratio(*look.evidence.ratio_parts[:, number].tolist()), self._state
        if number == PAGE:
            fall = Fall("page", "", "", start_ms, ratio)
            state.stops += [(start_ms, MAX_TIME_MS)] * fall.is_stop
            self._end_probe(f"no variant is broken: {fall.describe()}")
        elif look.subjects.is_context[number]:
            fall = Fall("context", *look.subjects.names(number), start_ms, ratio)
            self._end_probe(fall.describe())
        else:
            fall = Fall("variant", *look.subjects.names(number), start_ms, ratio, _RETEST_STOPPED[2])
            state.held = [] if fall.is_stop else state.held
            span = BrokenSpan(*look.subjects.place(number), start_ms, MAX_TIME_MS)
            self._change(left_out=(*self.reactions.left_out, span)[-_MOST_SPANS:])
            self._end_probe(f"the fall is in the layouts with {fall.subject}, and not in the tracking")
            self._step("demoted", f"demoted: {fall.describe()}")
        state.measured.pop(fall.subject, None)
        self._change(falls=(*(each for each in self.reactions.falls if each.subject != fall.subject), fall))

    def _end_probe(self, found: str) -> None:
        state = self._state
        self._change(probe=None)
        self._step("probe_ended", f"probe ended: {found}")
        for text in state.held:
            self._tell(text)
        state.suspect_ms, state.held = None, []
        self._watch.hold_weights(None)

    def _follow_fall(self, fall: Fall, look: Look) -> None:
        evidence, number = look.evidence, look.subjects.number(fall.name, fall.value)
        if number is None:
            self._end(fall, look.until_ms)
        elif fall.kind == "variant":
            self._follow_demoted(fall, look, number)
        elif evidence.cusums[RISEN, number] > _BACK:
            self._end(fall, look.until_ms)
            self._tell(f"{fall.subject} converts as expected again")
        elif fall.kind == "page" and fall.is_stop and evidence.observed[PAGE] > _ENDS_STOP:
            self._close_stop(look.until_ms)  # few as they are, the conversions can be learned from
            self._replace(fall, replace(fall, ratio=_ratio(*evidence.ratio_parts[:, PAGE].tolist())))

    def _follow_demoted(self, fall: Fall, look: Look, number: int) -> None:
        evidence = look.evidence
        if evidence.cusums[MENDED, number] > _BACK:
            self._end(fall, look.until_ms)
            self._step("taken_back", f"taken back: {fall.subject} converts as it used to")
        elif evidence.observed[number] > max(_LASTING_CONVERSIONS, _LASTING_SHARE * evidence.observed[PAGE]):
            self._hand_over(fall, "it converts less than it did, but is still worth showing")
            self._watch.grow_cautious()
        else:
            own, others, began_at = self._measured(fall, look)
            now = replace(fall, ratio=_ratio(own, others))
            visitors, least, most = _RETEST_STOPPED if now.is_stop else _RETEST_CONVERTING
            share = min(max(visitors / (1 + look.trials - began_at), least), most)
            # The share grows with the evidence of a repair, which is then soon confirmed or gone.
            hope = evidence.cusums[RISEN, number] if now.is_stop else evidence.cusums[MENDED, number] / 2
            share = min(share * math.exp(min(hope, 10)), _most_share(look))
            self._replace(fall, replace(now, retest_share=round(share, 4)))

    def _measured(self, fall: Fall, look: Look) -> tuple[float, float, int]:
        """The two sums of its ratio, over all trials since it began; and how many trials there were by then."""
        own, others, began_at = self._state.measured.get(fall.subject, (0.0, 0.0, look.trials))
        more_own, more_others = look.evidence.ratio_parts[:, look.subjects.number(fall.name, fall.value)].tolist()
        return own + more_own, others + more_others, began_at

    def _end(self, fall: Fall, end_ms: int) -> None:
        if fall.kind == "page":
            self._close_stop(end_ms)
        elif fall.kind == "variant":
            spans = (
                replace(span, end_ms=end_ms) if (span.start_ms, span.end_ms) == (fall.start_ms, MAX_TIME_MS) else span
                for span in self.reactions.left_out
            )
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


def _served(definition: Definition, withdrawn: Sequence[Withdrawal]) -> set[tuple[str, str]]:
    every = {(slot, variant) for slot, variants in definition.experiment.slots.items() for variant in variants}
    return every - {(each.slot, each.variant) for each in withdrawn}


def _most_share(look: Look) -> float:
    """Of the visitors, that a probe or a retest may take. On a busy site a few tell as much as is needed."""
    return max(_LEAST_SHARE, min(_MOST_SHARE, _PROBE_CONVERSIONS / max(look.in_flight, 1)))


def _ratio(own: float, others: float) -> float:
    return min(max(own / max(others, 1e-9), LEAST_RATIO), 0.9)
