"""What the learner asks of a model, whatever its preset."""

from typing import ClassVar, NamedTuple, Protocol

from stream.arrays import Codes, Flags, Floats, Ints, Packed
from stream.experiment.features import Features
from stream.records.posterior import Posterior


class Cells(NamedTuple):
    """Outcomes summed by layout and context. Counts may be fractions."""

    codes: Codes
    trials: Floats
    successes: Floats
    period: Ints | None = None  # rows of one period share a base rate; None puts them all in one


class Model(Protocol):
    learns_early: ClassVar[bool]  # whether `posterior` wants impressions whose window is open

    def learn(self, codes: Codes, converted: Flags, time_ms: Ints) -> None:
        """Takes settled outcomes in order. However they are split into calls, the state is the same."""

    def fold(self, cells: Cells, period: Ints) -> None:
        """Takes a past test. Each period had a base rate of its own; the order of rows does not matter."""

    def posterior(self, early: Cells | None = None) -> Posterior:
        """The posterior to serve, having also seen `early`. Changes nothing."""

    def grow(self, features: Features) -> None:
        """Moves to a later revision's weights, keeping what was learned."""

    def state(self) -> dict[str, Packed]:
        """Everything learned, exactly. Its size does not grow with traffic."""

    def restore(self, state: dict[str, Packed]) -> None:
        """Becomes the model, over the same features, that gave `state`."""
