"""Decides, from the evidence, which variants are withdrawn and how much traffic the control needs.

A withdrawal stands until a person restores the variant, or until an edit or `ignore` takes away its grounds. A variant
that is not served can earn no better record. But one that only brings a slow event sooner, or puts it off, looks
harmful until the other events have come. If they then clear it, it is served again, and from then on that metric is
judged by settled trials alone.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from stream.experiment.file import Experiment
from stream.experiment.revisions import Definition
from stream.learn.guardrail_evidence import OPEN_AT_EACH_END, Look
from stream.model.breaches import Breaches
from stream.records.counts import Counts
from stream.records.withdrawals import ControlTraffic, GuardrailsState, Withdrawal

_ERROR_RATE = 0.05  # the chance that any harmless variant of an experiment is ever withdrawn
# Withdrawing stops the evidence just past its threshold, so a review must ask for less, or any edit would undo it.
_EVIDENCE_TO_STAY = 10.0
_EVIDENCE_TO_CLEAR = 3.0  # with no command to cast doubt on it, the evidence must have all but gone
_OPEN_IN_REVIEW = 500_000  # at each end

_WHOLE_CONTROL = 0.01  # of visitors, unless a holdout shows it to as many
_CONTROL_PER_SUSPICION = 0.4  # the control's trials for each of a variant's, when the suspicion of it is 1
_MOST_CONTROL = 2.0  # the same, at any suspicion
_CONTROL_IN_SURGE = 0.5  # and at the least, while a metric surges on the whole page

# A look costs about one unit for each open trial that it takes, and one more for each trial and bound that it tests.
_CHEAP_LOOK = 40_000
_COST_PER_NEWS = 400  # a trial that opens or settles is one piece of news
_NEWS_IN_EVENT = 5
_MOST_SKIPPED = 7
_WAITING = 4_096  # about as many settled trials as a look tests


class _Variant(NamedTuple):
    slot: str
    name: str
    column: int
    code: int


class Guardrails:
    """`tell` is given each step, in words."""

    def __init__(self, state: GuardrailsState, tell: Callable[[str], None]) -> None:
        self._state, self._tell = state, tell
        self._looked_at: int | None = None
        self._skipped = 0

    @property
    def withdrawn(self) -> tuple[Withdrawal, ...]:
        return self._state.withdrawn

    @property
    def control_traffic(self) -> ControlTraffic:
        return self._state.control_traffic

    @property
    def slow_metrics(self) -> tuple[str, ...]:
        return self._state.slow_metrics

    @property
    def open_at_each_end(self) -> int:
        """How many open trials the next look should take. A review must not miss the ones that it rests on."""
        return _OPEN_IN_REVIEW if self._state.in_review else OPEN_AT_EACH_END

    def redefine(self, old: Definition, new: Definition) -> None:
        """Ends the withdrawals that a command has ended, and marks for review those that it may have."""
        state, experiment, self._looked_at = self._state, new.experiment, None
        control, old_control = experiment.control_layout or {}, old.experiment.control_layout or {}
        for each in state.withdrawn:
            slot, variant = each.slot, each.variant
            restored = new.restored_ms.get(slot, {}).get(variant, 0) > each.time_ms
            if restored or variant not in experiment.slots.get(slot, ()):
                self._end(each)
            elif each.metric not in experiment.guardrails:
                self._end(each, f"there is no guardrail on {each.metric} now")
            elif control[slot] == variant:
                self._end(each, "it is the control's now")
            elif each.choice not in state.in_review and (
                experiment.guardrails[each.metric] != old.experiment.guardrails[each.metric]
                or control[slot] != old_control[slot]
                or any(start_ms <= each.time_ms for start_ms, _ in set(new.ignored) - set(old.ignored))
            ):
                state.in_review += (each.choice,)
        state.slow_metrics = tuple(metric for metric in state.slow_metrics if metric in experiment.guardrails)
        if not experiment.guardrails:
            state.control_traffic = ControlTraffic()

    def is_due(self, counts: Counts, experiment: Experiment, *, behind: bool) -> bool:
        """Whether this snapshot should take a look. A costly one waits for more events, but only a few snapshots."""
        if behind and self._state.in_review:
            return False
        settled = counts.converted + counts.unconverted + counts.unknown
        news = counts.open + 2 * settled + _NEWS_IN_EVENT * counts.matched
        taken = min(counts.open, 2 * OPEN_AT_EACH_END)
        cost = taken + len(experiment.guardrails) * (_WAITING + taken)
        little_news = self._looked_at is not None and abs(news - self._looked_at) * _COST_PER_NEWS < cost
        if little_news and cost > _CHEAP_LOOK and self._skipped < _MOST_SKIPPED:
            self._skipped += 1
            return False
        self._looked_at, self._skipped = news, 0
        return True

    def act(self, look: Look, definition: Definition, settled_ms: int, *, behind: bool) -> None:
        """`settled_ms` is the time of the latest settled trial. A look that is `behind` has not read them all."""
        state, variants = self._state, {(each.slot, each.name): each for each in _variants(definition)}
        for each in (each for each in state.withdrawn if each.choice in state.in_review):
            self._review(each, variants[each.slot, each.variant], look)
        state.in_review = ()
        gone = {(each.slot, each.variant) for each in state.withdrawn}
        served = [variant for key, variant in variants.items() if key not in gone]
        threshold = len(variants) * len(look.breaches) / _ERROR_RATE
        columns = {variant.column for variant in served}
        evidence = {column: np.array([each.evidence(column) for each in look.breaches]) for column in columns}
        for variant in [each for each in served if evidence[each.column][:, each.code].max() >= threshold]:
            broken = look.breaches[int(evidence[variant.column][:, variant.code].argmax())]
            state.withdrawn += (withdrawal := _withdrawal(variant, broken, max(look.latest_ms, settled_ms)),)
            self._tell(f"withdrawn: {withdrawal.describe()}")
            served.remove(variant)
        state.control_traffic = _control_traffic(served, look, definition.experiment)
        for each in () if behind else state.withdrawn:
            if _is_cleared(each, variants[each.slot, each.variant], look):
                self._end(each, f"now that more {each.metric} events have come, it keeps that guardrail")
                state.slow_metrics = tuple(sorted({*state.slow_metrics, each.metric}))

    def _review(self, withdrawal: Withdrawal, variant: _Variant, look: Look) -> None:
        own = [each for each in look.breaches if each.bound.metric == withdrawal.metric]
        broken = max(own, key=lambda each: each.evidence(variant.column)[variant.code])
        if broken.evidence(variant.column)[variant.code] < _EVIDENCE_TO_STAY:
            self._end(withdrawal, f"the trials no longer show that it breaks the guardrail on {withdrawal.metric}")
            return
        now = _withdrawal(variant, broken, withdrawal.time_ms)
        self._state.withdrawn = tuple(now if each == withdrawal else each for each in self._state.withdrawn)
        self._tell(f"still withdrawn: {now.describe()}")

    def _end(self, withdrawal: Withdrawal, why: str = "") -> None:
        state = self._state
        state.withdrawn = tuple(each for each in state.withdrawn if each != withdrawal)
        state.in_review = tuple(choice for choice in state.in_review if choice != withdrawal.choice)
        if why:
            self._tell(f"{withdrawal.choice} is served again: {why}")


def _variants(definition: Definition) -> Iterator[_Variant]:
    """Those that can be withdrawn: all but the control's."""
    experiment = definition.experiment
    control: Mapping[str, str] = experiment.control_layout or {}
    for index, column in enumerate(definition.catalog.columns):
        for name in experiment.slots.get(column.name, ()):
            if name != control[column.name]:
                yield _Variant(column.name, name, index, column.codes[name])


def _is_cleared(withdrawal: Withdrawal, variant: _Variant, look: Look) -> bool:
    """Only a look that has read all the trials behind a withdrawal can overturn it."""
    return all(
        look.read_until_ms[each.bound] > withdrawal.time_ms
        and each.evidence(variant.column)[variant.code] < _EVIDENCE_TO_CLEAR
        for each in look.breaches
        if each.bound.metric == withdrawal.metric
    )


def _withdrawal(variant: _Variant, broken: Breaches, time_ms: int) -> Withdrawal:
    ratio = broken.ratio(variant.column, variant.code)
    return Withdrawal(variant.slot, variant.name, broken.bound.metric, broken.bound.text, ratio, time_ms)


def _control_traffic(served: list[_Variant], look: Look, experiment: Experiment) -> ControlTraffic:
    """A variant that converts well soon has nearly all of its slot, and would leave nothing to be compared with.

    So the control's variant gets traffic in proportion to each variant's own, times the suspicion of it. That is
    some at first, much while a variant looks harmful, and almost none once all are cleared.
    """
    holdout = experiment.holdout
    held = holdout.share if holdout and holdout.layout == experiment.control_layout else 0.0
    least = _CONTROL_IN_SURGE if any(each.is_surging() for each in look.breaches) else 0.0
    by_slot = {}
    for slot, column in dict.fromkeys((variant.slot, variant.column) for variant in served):
        codes = [variant.code for variant in served if variant.slot == slot]
        traffic = np.bincount(look.recent[:, column], minlength=max(codes) + 1)[codes] + 1 / len(codes)
        suspicion = np.max([each.suspicion(column)[codes] for each in look.breaches], axis=0)
        # Below 1 it falls as the square root, or a harmful variant with a lucky start would starve its own test.
        wanted = _CONTROL_PER_SUSPICION * np.maximum(suspicion, np.sqrt(suspicion))
        wanted = np.clip(wanted, least, _MOST_CONTROL) * traffic / traffic.sum()
        if (share := round(float(wanted.max() / (1 + wanted.max())) - held, 3)) > 0:
            by_slot[slot] = share
    return ControlTraffic(max(0.0, _WHOLE_CONTROL - held) if served else 0.0, by_slot)
