"""Decides what to do about a fall in conversions, from the evidence that learn/fall_watch.py gathers.

Late in an experiment nearly everyone sees one layout, so a broken variant, broken tracking and a quiet night all look
alike. Only other layouts can tell them apart. So a fall starts a probe, in which each leading variant is kept from some
of the visitors. It ends in one of these ways:

1. Layouts without one variant convert, and those with it do far worse than the model expects. That variant is demoted.
2. The fall is in one context. A second probe then judges that context alone, and may demote a variant only there.
3. Every layout has fallen alike. That is noted, and the layouts stay as they were.
4. Conversions are as usual after all.

learn/falls.py follows what was found from there on.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
from msgspec.structs import replace

from stream.arrays import Flags, Floats, Ints
from stream.experiment.revisions import Definition
from stream.experiment.spans import format_second
from stream.learn.fall_evidence import HALVED, LOWER, RISEN, STOPPED
from stream.learn.fall_watch import FallLook, FallWatch
from stream.learn.falls import RISEN_NATS, Falls, ratio_of
from stream.learn.recent import Judged
from stream.learn.subjects import PAGE, Subjects
from stream.records.reactions import Choice, Fall, LayoutProbe, Reactions, ReactorState, Segment
from stream.records.withdrawals import Withdrawal

# Thresholds, in nats.
_PAGE_ALARMS = np.array([10.0, 7.5, 7.0])  # to probe, for each size of fall
_VARIANT_ALARM, _CONTEXT_ALARM = 9.0, 14.0
_CONTEXT_EXPLAINS = 9.0  # to probe one context first, when there is an alarm anyway
_FOR_CAUTION = 3.0  # is added to those three for each recent false alarm
_GUILTY, _CLEAR_LEAD = 6.0, 2.0  # to end a probe; the lead is over any other subject that would explain the fall

_LEADING = 0.25  # of the conversions; variants with less are left to the model
_COMMON_CONTEXT = 0.05  # and so are contexts with less than this
_WANTED_SHARE = 0.12  # of the visitors, in a probe that the model asks for
_SWAPPED_SLOTS = 3  # the most that a probe changes for the average visitor
_SHORTEST_PROBE, _LONGEST_PROBE = 10, 600  # expected conversions
_UNSEEN = 1_000  # trials in a row outside a probe's context, which end it


class Reactor:
    """`tell` is given each step, in words."""

    def __init__(self, state: ReactorState, watch: FallWatch, tell: Callable[[str], None]) -> None:
        self._state, self._watch, self._tell = state, watch, tell
        self.falls = Falls(state, watch, tell)

    @property
    def reactions(self) -> Reactions:
        return self._state.reactions

    def act(
        self, look: FallLook | None, definition: Definition, withdrawn: Sequence[Withdrawal], settled_ms: int
    ) -> None:
        """`settled_ms` is the time of the latest settled trial."""
        state = self._state
        state.stops = [span for span in state.stops if span[1] > settled_ms]
        if look is None:
            return
        before = self._progress()
        self.falls.follow(look, served := _served(definition, withdrawn))
        usable = served - {fall.choice for fall in self.reactions.demoted if not fall.context}
        if before != self._progress() or definition.state != "running":
            pass  # the evidence was against a ratio that no longer holds, or the bandit is off
        elif self.reactions.probe and state.suspect_ms is not None:
            self._follow_probe(self.reactions.probe, state.suspect_ms, look, usable)
        else:
            self._consider_probe(look, usable)
        if before != self._progress():
            self.falls.keep_measures(look)
            self._watch.restart(look)

    def tell_of_stop(self, text: str) -> None:
        """News that conversions stopped, or are back. A probe may yet show that a variant was the cause."""
        if self._state.suspect_ms is None:
            self._tell(text)
        else:
            self._state.held_news.append(text)

    def redefine(self, old: Definition, new: Definition, withdrawn: Sequence[Withdrawal], now_ms: int) -> None:
        self.falls.redefine(old, new, _served(new, withdrawn), now_ms)
        if self.reactions.probe and new.state != "running":
            self._end_probe(f"the experiment is {new.state}")
        elif self.reactions.probe and new.experiment.model.preset == "paper":
            self._end_probe("the paper preset makes none")

    def _progress(self) -> object:
        """Changes with each step, and as a fall begins or ends."""
        return self.reactions.steps, len(self.reactions.falls)

    def _consider_probe(self, look: FallLook, usable: set[Choice]) -> None:
        state, evidence, subjects = self._state, look.evidence, look.subjects
        leading = _leading(look.present, subjects, usable)
        alarm, stopped = self._alarm(look, leading), evidence.cusums[STOPPED] * _common_contexts(look)
        if stopped.max() > (_CONTEXT_EXPLAINS if alarm else _CONTEXT_ALARM) + _FOR_CAUTION * self._watch.caution:
            context = int(stopped.argmax())
            self._suspect_segment(look, _segment(look, context), usable, int(evidence.start_ms[STOPPED, context]))
        elif alarm:
            self._suspect(look, leading, *alarm)
        elif look.wants_probe and not state.probe_wanted and len(leading):
            self._start_probe(look, leading, "the model's predictions have been off", _WANTED_SHARE)
        elif self.reactions.probe and not look.wants_probe:
            self._end_probe("the model has seen enough of other layouts")
        state.probe_wanted = look.wants_probe

    def _alarm(self, look: FallLook, leading: Ints) -> tuple[str, int] | None:
        """What has fallen, and when that began."""
        evidence = look.evidence
        excess = evidence.cusums[: LOWER + 1, PAGE] - _PAGE_ALARMS
        if excess.max() > 0 and not any(fall.kind == "page" and fall.is_stop for fall in self.reactions.falls):
            return "conversions", int(evidence.start_ms[excess.argmax(), PAGE])
        if evidence.cusums[RISEN, 1:].max() > RISEN_NATS / 2:  # then whatever is not shown with that one seems to fall
            return None
        cusums = evidence.cusums[: HALVED + 1, leading]
        if cusums.max(initial=0) > _VARIANT_ALARM + _FOR_CAUTION * self._watch.caution:
            test, place = np.unravel_index(cusums.argmax(), cusums.shape)
            number = leading[place]
            return f"the conversions of {look.subjects.spelled(number)}", int(evidence.start_ms[test, number])
        return None

    def _suspect(
        self, look: FallLook, variants: Ints, what: str, start_ms: int, context: Segment | None = None
    ) -> None:
        self._start_probe(look, variants, f"{what} have fallen since {format_second(start_ms)}", 1.0, context)
        self._state.suspect_ms, self._state.seen_at = start_ms, look.trials
        self._watch.hold_weights(look)

    def _suspect_segment(self, look: FallLook, segment: Segment, usable: set[Choice], start_ms: int) -> None:
        leading = _leading(look.present.only(look.subjects.within(segment)), look.subjects, usable)
        self._suspect(look, leading, f"the conversions of {segment.describe()}", start_ms, segment)

    def _start_probe(
        self, look: FallLook, leading: Ints, reason: str, share: float, context: Segment | None = None
    ) -> None:
        if self.reactions.probe:
            self._end_probe("a larger one takes its place")
        variants = tuple(look.subjects.variant(number) for number in leading.tolist())
        share = min(share, look.most_share, _SWAPPED_SLOTS / max(len({slot for slot, _ in variants}), 1))
        self.falls.change(probe=(probe := LayoutProbe(reason, look.until_ms, variants, round(share, 3), context)))
        self.falls.step("probe_started", f"probe started: {probe.describe()}")

    def _follow_probe(self, probe: LayoutProbe, start_ms: int, look: FallLook, usable: set[Choice]) -> None:
        evidence, subjects = look.evidence, look.subjects
        is_empty = not look.present.rates.any()
        self._state.seen_at = self._state.seen_at if is_empty else look.trials
        if probe.context and look.trials > self._state.seen_at + _UNSEEN:
            self._end_probe("its context is no longer seen")
            return
        variants = np.array([subjects.of_variant(*variant) for variant in probe.variants], np.int64)
        guilt = evidence.sums[: HALVED + 1].max(axis=0)  # for each subject, the evidence that it has fallen
        # Contexts overlap, and so would be each other's rivals. Only the likeliest is a suspect.
        contexts = variants[:0] if probe.context else np.flatnonzero(_common_contexts(look))
        contexts = contexts[guilt[contexts].argsort()[-1:]]
        blamed = _blamed(np.r_[variants, contexts], guilt)
        if blamed is None:
            is_served = is_empty | (look.present.shares(subjects.count)[variants] > _LEADING / 5)
            left = ~evidence.cleared(variants, subjects.ratios[PAGE]) & is_served
            expected = evidence.expected[PAGE] * subjects.ratios[PAGE]
            is_open = left.any() or (guilt[contexts] > _CLEAR_LEAD / 2).any() or expected < _SHORTEST_PROBE
            if is_open and expected < _LONGEST_PROBE:
                self.falls.change(probe=replace(probe, variants=tuple(compress(probe.variants, left))))
            else:
                self._blame_no_variant(probe.context, start_ms, look, expected)
        elif subjects.is_context[blamed]:  # a variant may yet be the cause, if it is broken only there
            segment = _segment(look, blamed)
            self._end_probe(f"the fall is among the visitors with {segment.describe()}")
            self._suspect_segment(look, segment, usable, start_ms)
        else:
            self._demote(blamed, probe.context, start_ms, look)
            if len(others := variants[(guilt[variants] > _CLEAR_LEAD) & (variants != blamed)]):
                self._suspect(look, others, "other conversions may", start_ms, probe.context)

    def _blame_no_variant(self, context: Segment | None, start_ms: int, look: FallLook, expected: float) -> None:
        """`expected` is how many conversions the probe should have had, given the falls that are known."""
        observed = look.evidence.observed[PAGE]
        if observed > expected / 3:
            self._watch.grow_cautious()
        if observed > expected - 2 * math.sqrt(expected):
            self._end_probe("no variant is broken, and conversions are as usual")
            return
        if context:
            earlier = [each.ratio for each in self.reactions.falls if each.subject == context.describe()]
            fall = Fall("context", "", "", start_ms, ratio_of(math.prod(earlier) * observed, expected), context=context)
        else:
            fall = Fall("page", "", "", start_ms, ratio_of(observed, look.evidence.expected[PAGE]))
        self.falls.begin(fall, look.subjects)
        self._end_probe(f"no variant is broken: {fall.describe()}")

    def _demote(self, number: int, context: Segment | None, start_ms: int, look: FallLook) -> None:
        subjects, ratio = look.subjects, ratio_of(*look.evidence.ratio_parts[:, number])
        fall = Fall("variant", *subjects.variant(number), start_ms, ratio, context=context)
        if fall.is_stop:
            self._state.held_news = []
        self._end_probe(f"the fall is in the layouts with {fall.subject}, and not in the tracking")
        self.falls.begin(fall, subjects)

    def _end_probe(self, found: str) -> None:
        state = self._state
        self.falls.change(probe=None)
        self.falls.step("probe_ended", f"probe ended: {found}")
        for text in state.held_news:
            self._tell(text)
        state.suspect_ms, state.held_news = None, []
        self._watch.hold_weights(None)


def _served(definition: Definition, withdrawn: Sequence[Withdrawal]) -> set[Choice]:
    every = {(slot, variant) for slot, variants in definition.experiment.slots.items() for variant in variants}
    return every - {(each.slot, each.variant) for each in withdrawn}


def _leading(present: Judged, subjects: Subjects, usable: set[Choice]) -> Ints:
    """The usable variants that bring many of these trials' conversions, and whose slot has another to try."""
    choices, many = Counter(slot for slot, _ in usable), present.shares(subjects.count) >= _LEADING
    named = {number: subjects.variant(number) for number in np.flatnonzero(many & subjects.is_variant).tolist()}
    return np.array([number for number, own in named.items() if own in usable and choices[own[0]] > 1], np.int64)


def _blamed(suspects: Ints, guilt: Floats) -> int | None:
    """The suspect that has clearly fallen, if no other would explain the fall nearly as well."""
    second, first = np.sort(np.r_[0, 0, guilt[suspects]])[-2:]
    is_clear = first > _GUILTY and (first > second + _CLEAR_LEAD or first > 3 * _GUILTY)
    return int(suspects[guilt[suspects].argmax()]) if is_clear else None


def _segment(look: FallLook, number: int) -> Segment:
    stopped_ms = look.evidence.start_ms[STOPPED]
    return look.subjects.segment(number, silent=stopped_ms <= stopped_ms[number])


def _common_contexts(look: FallLook) -> Flags:
    expected = look.evidence.expected
    common: Flags = look.subjects.is_context & (expected > _COMMON_CONTEXT * expected[PAGE])
    return common
