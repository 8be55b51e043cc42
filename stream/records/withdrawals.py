"""Variants that a person or a guardrail has withdrawn, and what the learner stores to judge the guardrails."""

from collections.abc import Iterable
from typing import Annotated

import msgspec

from stream.arrays import Packed
from stream.experiment.actions import Restore, Ship
from stream.experiment.file import Experiment, Holdout, spell
from stream.experiment.revisions import Definition
from stream.records.reactions import Reactions

_Share = Annotated[float, msgspec.Meta(ge=0, lt=1)]


class Withdrawal(msgspec.Struct, frozen=True):
    slot: str
    variant: str
    metric: str  # empty if a person withdrew it, and then the bound and the ratio mean nothing
    bound: str  # the one that it broke, in words: "at most +20%"
    ratio: float  # its rate as a multiple of the control's, as estimated when it was withdrawn
    time_ms: int  # of the latest trial by then

    @property
    def by_hand(self) -> bool:
        return not self.metric

    @property
    def choice(self) -> str:
        """As `restore` takes it."""
        return spell({self.slot: self.variant})

    def is_of(self, asked: Restore) -> bool:
        return (self.slot, self.variant) == (asked.slot, asked.variant)

    def describe(self) -> str:
        if self.by_hand:
            return f"{self.choice} was withdrawn by hand"
        found = f"about {self.ratio - 1:+.0%} against the control"
        return f"{self.choice} breaks the guardrail on {self.metric}: {found}, where the bound is {self.bound}"


class ControlTraffic(msgspec.Struct, frozen=True):
    """Shares of the bandit's visitors who see the control, so that the guardrails have something to compare with."""

    whole: _Share = 0.0
    by_slot: dict[str, _Share] = {}  # these see the control's variant in one slot, and the bandit's choice in the rest


class GuardrailsState(msgspec.Struct):
    """What the learner has decided. Unlike the evidence, it outlives relearning."""

    withdrawn: tuple[Withdrawal, ...] = ()
    in_review: tuple[str, ...] = ()  # the choices of those to judge again, once the trials have been read again
    control_traffic: ControlTraffic = ControlTraffic()
    slow_metrics: tuple[str, ...] = ()  # those on which open trials have misled it; it waits for settled ones


class EvidenceState(msgspec.Struct):
    """See learn/guardrail_evidence.py."""

    bounds: list[tuple[str, bool, float, str, dict[str, Packed]]]  # the fields of each, and then its test's arrays
    waiting: bytes  # a page
    visitors: dict[str, Packed]


def all_withdrawn(definition: Definition, by_guardrails: Iterable[Withdrawal]) -> tuple[Withdrawal, ...]:
    """Oldest first. A variant that was withdrawn both ways is listed once, with its guardrail."""
    by_hand = [Withdrawal(slot, variant, "", "", 1.0, time_ms) for slot, variant, time_ms in definition.withdrawn]
    found = {(each.slot, each.variant): each for each in (*by_hand, *by_guardrails)}
    own = [each for choice, each in found.items() if definition.experiment.can_withdraw(*choice)]
    return tuple(sorted(own, key=lambda each: each.time_ms))


def is_restorable(asked: Restore, withdrawn: Iterable[Withdrawal], reactions: Reactions) -> bool:
    return any(each.is_of(asked) for each in withdrawn) or reactions.is_demoted(asked.slot, asked.variant)


def shipping_notes(ship: Ship, withdrawn: Iterable[Withdrawal], reactions: Reactions) -> list[str]:
    """What someone who ships these layouts should know."""
    layouts = [ship.layout or {}, *(rule.layout for rule in ship.by_context)]
    served = {choice for layout in layouts for choice in layout.items()}
    notes = [f"withdrawn variant: {each.describe()}" for each in withdrawn if (each.slot, each.variant) in served]
    notes += [f"demoted variant: {fall.describe()}" for fall in reactions.demoted if fall.choice in served]
    return [f"this serves a {note}" for note in notes]


def as_served(experiment: Experiment, withdrawn: Iterable[Withdrawal]) -> Experiment:
    """The experiment without these variants. The control has none of them, and no slot loses all of its own.

    A holdout's layout takes the control's variants in their place, or the whole control if a rule forbids that.
    """
    gone = {(each.slot, each.variant) for each in withdrawn}
    if not gone:
        return experiment
    control, holdout = experiment.control_layout, experiment.holdout
    if control and holdout and holdout.layout:
        layout = {slot: control[slot] if (slot, name) in gone else name for slot, name in holdout.layout.items()}
        holdout = Holdout(holdout.share, control if experiment.forbids(layout) else layout)
    return experiment.without(gone, holdout)
