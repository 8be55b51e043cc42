"""Variants that the learner has stopped serving, because they break a guardrail, and what it stores to decide that."""

from collections.abc import Iterable
from typing import Annotated

import msgspec

from stream.arrays import Packed
from stream.experiment.file import Experiment, Holdout, spell
from stream.experiment.revisions import Ship

_Share = Annotated[float, msgspec.Meta(ge=0, lt=1)]


class Withdrawal(msgspec.Struct, frozen=True):
    slot: str
    variant: str
    metric: str
    bound: str  # the one that it broke, in words: "at most +20%"
    ratio: float  # its rate as a multiple of the control's, as estimated when it was withdrawn
    time_ms: int  # of the latest trial by then

    @property
    def choice(self) -> str:
        """As `restore` takes it."""
        return spell({self.slot: self.variant})

    def describe(self) -> str:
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


class EvidenceState(msgspec.Struct):
    """See learn/guardrail_evidence.py."""

    bounds: list[tuple[str, bool, float, str, dict[str, Packed]]]  # the fields of each, and then its test's arrays
    waiting: bytes  # a page
    visitors: dict[str, Packed]


def shipping_notes(ship: Ship, withdrawn: Iterable[Withdrawal]) -> list[str]:
    """What someone who ships these layouts should know."""
    layouts = [ship.layout or {}, *(rule.layout for rule in ship.by_context)]
    own = [each for each in withdrawn if any(layout.get(each.slot) == each.variant for layout in layouts)]
    return [f"this serves a withdrawn variant: {each.describe()}" for each in own]


def as_served(experiment: Experiment, withdrawn: Iterable[Withdrawal]) -> Experiment:
    """The experiment without these variants. The control has none of them, so a layout always remains.

    A holdout's layout takes the control's variants in their place, or the whole control if a rule forbids that.
    """
    gone, control, holdout = (
        {(each.slot, each.variant) for each in withdrawn},
        experiment.control_layout,
        experiment.holdout,
    )
    if not gone or control is None:
        return experiment
    if holdout and holdout.layout:
        layout = {slot: control[slot] if (slot, name) in gone else name for slot, name in holdout.layout.items()}
        holdout = Holdout(holdout.share, control if experiment.forbids(layout) else layout)
    return experiment.without(gone, holdout)
