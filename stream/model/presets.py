"""The models that an experiment file can name."""

from msgspec.structs import replace

from stream.experiment.features import Features
from stream.experiment.goal import Goal
from stream.model.adaptive import Adaptive
from stream.model.base import Model
from stream.model.paper import Paper
from stream.model.signals import WithSignals
from stream.model.value import Value

_PLAIN_GOAL = Goal()


def new_model(preset: str, features: Features, goal: Goal = _PLAIN_GOAL) -> Model:
    """A model that has learned nothing. `preset` is "adaptive" or "paper"."""
    if goal.value:
        return Value(features, lambda features: new_model(preset, features, replace(goal, value=False)))
    if preset == "paper":  # for which the experiment file refuses signals
        return Paper(features)
    return WithSignals(features, goal.signals) if goal.signals else Adaptive(features)
