"""The models that an experiment file can name."""

from stream.experiment.features import Features
from stream.experiment.goal import Goal
from stream.model.adaptive import Adaptive
from stream.model.base import Model
from stream.model.paper import Paper

_PLAIN_GOAL = Goal()


def new_model(preset: str, features: Features, goal: Goal = _PLAIN_GOAL) -> Model:
    """A model that has learned nothing. `preset` is "adaptive" or "paper"."""
    return Paper(features) if preset == "paper" else Adaptive(features)
