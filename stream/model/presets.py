"""The models that an experiment file can name."""

from msgspec.structs import replace

from stream.experiment.features import Features
from stream.experiment.goal import Goal
from stream.model.adaptive import Adaptive
from stream.model.base import Model
from stream.model.paper import Paper
from stream.model.value import Value

_PLAIN_GOAL = Goal()


def new_model(preset: str, features: Features, goal: Goal = _PLAIN_GOAL) -> Model:
    """A model that has learned nothing. `preset` is "adaptive" or "paper"."""
    if goal.value:
        return Value(features, lambda features: new_model(preset, features, replace(goal, value=False)))
    return Paper(features) if preset == "paper" else Adaptive(features)
