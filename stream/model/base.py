"""What the learner asks of a model, whatever its preset."""

from collections.abc import Iterator
from typing import Protocol

from stream.arrays import Packed
from stream.experiment.features import Features
from stream.records.posterior import Posterior
from stream.records.trials import Trials


class Early(Protocol):
    """The trials that count and whose window is open, as they stood at the watermark. Each call reads them anew."""

    def cells(self, signal: int | None = None) -> Trials:
        """Rows with counts for the goal, or for the signal with this index in the catalog's metrics.

        A trial that has not converted counts as a fraction, by how much of that metric's delay has passed.
        `time_ms` is only a label: rows with the same label share a base rate, and a higher label is later.
        """

    def trials(self) -> Iterator[Trials]:
        """Single trials, in pieces of bounded size. What first happened after the watermark has not happened.

        The value of a trial that had converted by then is the sum of all its values that have been read.
        """

    def of_orders(self) -> "Early":
        """The same trials, where one that has only lost money has converted too."""


class Model(Protocol):
    """Trials must have one column of codes for each column of the model's catalog. Their arms are not used."""

    kept: float  # the share of its evidence that outlived the last call of `learn`; below 1 after a change

    @property
    def unconverged(self) -> int:
        """How many of this object's fits have stopped at the step limit. It is not part of `state`."""

    @property
    def learns_early(self) -> bool:
        """Whether `posterior` wants trials whose window is open."""

    @property
    def wants_probe(self) -> bool:
        """Whether its weights may have changed, and only trials of other layouts can show it."""

    def learn(self, trials: Trials) -> None:
        """Takes single settled trials in order. However they are split into calls, the state is the same."""

    def fold(self, trials: Trials) -> None:
        """Takes rows with counts, in any order. Each of `trials.period` had a base rate of its own.

        Memory is bounded, but time is not: to do other work meanwhile, fold each of `pieces` in turn.
        """

    def posterior(self, early: Early | None = None) -> Posterior:
        """The posterior to serve, having also seen `early`. Leaves the state as it is."""

    def grow(self, features: Features) -> None:
        """Moves to a later revision's weights, keeping what was learned."""

    def state(self) -> dict[str, Packed]:
        """Everything learned, exactly. Its size does not grow with traffic."""

    def restore(self, state: dict[str, Packed]) -> None:
        """Becomes the model, over the same features, that gave `state`."""
