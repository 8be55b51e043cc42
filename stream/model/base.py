"""What the learner asks of a model, whatever its preset."""

from typing import ClassVar, Protocol

from stream.arrays import Packed
from stream.experiment.features import Features
from stream.records.posterior import Posterior
from stream.records.trials import Trials


class Model(Protocol):
    """Trials must have one column of codes for each column of the model's catalog. Their arms are not used."""

    learns_early: ClassVar[bool]  # whether `posterior` wants trials whose window is open
    unconverged: int  # how many fits have stopped at the step limit; not part of `state`

    def learn(self, trials: Trials) -> None:
        """Takes single settled trials in order. However they are split into calls, the state is the same."""

    def fold(self, trials: Trials) -> None:
        """Takes rows with counts, in any order. Each of `trials.period` had a base rate of its own.

        Memory is bounded, but time is not: to do other work meanwhile, fold each of `pieces` in turn.
        """

    def posterior(self, early: Trials | None = None) -> Posterior:
        """The posterior to serve, having also seen `early`. Leaves the state as it is.

        The counts of `early` may be fractions, and its `time_ms` is only a label: rows with the same label share
        a base rate, and a higher label is later.
        """

    def grow(self, features: Features) -> None:
        """Moves to a later revision's weights, keeping what was learned."""

    def state(self) -> dict[str, Packed]:
        """Everything learned, exactly. Its size does not grow with traffic."""

    def restore(self, state: dict[str, Packed]) -> None:
        """Becomes the model, over the same features, that gave `state`."""
