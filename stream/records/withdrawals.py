"""Variants that the learner has stopped serving, because they break a guardrail."""

from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from stream.experiment.file import Experiment, Holdout, spell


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
    slots = {slot: [name for name in names if (slot, name) not in gone] for slot, names in experiment.slots.items()}
    forbid = [rule for rule in experiment.forbid if gone.isdisjoint(rule.items())]
    return replace(experiment, slots=slots, forbid=forbid, holdout=holdout)
