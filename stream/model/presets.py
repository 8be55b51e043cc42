"""The models that an experiment file can name."""

from stream.experiment.features import Features
from stream.model.adaptive import Adaptive
from stream.model.base import Model
from stream.model.paper import Paper


def new_model(preset: str, features: Features) -> Model:
    """A model that has learned nothing. `preset` is "adaptive" or "paper"."""
    return Paper(features) if preset == "paper" else Adaptive(features)
