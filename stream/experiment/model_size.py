"""How many weights an experiment's model needs, and whether they fit in Kafka's records."""

from collections.abc import Sequence
from typing import NamedTuple

from stream.errors import InputError
from stream.experiment.goal import Goal

MAX_WEIGHTS = 100_000  # eight bytes each must fit in one Kafka record, beside the names
MAX_VALUE_WEIGHTS = 40_000  # a goal with a value needs up to twenty bytes for each
MAX_WEIGHTS_WITH_SIGNALS = 200_000  # the goal and each signal have a set of weights, and all go into one checkpoint
LEAST_BINS = 4  # the model must have room for so many values of each "number" or "text" key


class ModelSize(NamedTuple):
    slots: Sequence[int]  # how many variants each has
    values: int  # of all context keys, with `LEAST_BINS` for each number or text
    interactions: bool
    goal: Goal

    @property
    def pairs(self) -> int:
        """Of variants in different slots."""
        return (sum(self.slots) ** 2 - sum(size**2 for size in self.slots)) // 2 if self.interactions else 0

    @property
    def weights(self) -> int:
        """The bias, the variants and their pairs, and each context value alone and with each variant."""
        variants = sum(self.slots)
        return 1 + variants + self.pairs + self.values * (1 + variants)

    @property
    def most_weights(self) -> int:
        return MAX_VALUE_WEIGHTS if self.goal.value else MAX_WEIGHTS

    def spare_values(self) -> int:
        """How many more context values there is room for. A quarter of the room is kept for their names."""
        most = min(self.most_weights * 3 // 4, MAX_WEIGHTS_WITH_SIGNALS // (1 + len(self.goal.signals)))
        return max(0, most - self.weights) // (1 + sum(self.slots))

    def check(self) -> None:
        """Raises InputError if the model would not fit in a snapshot or a checkpoint."""
        weights, most = self.weights, self.most_weights
        if weights > most:
            why = " for a goal with a value" if self.goal.value else ""
            fix = "set model.interactions = false, or use" if weights - self.pairs <= most else "use"
            raise InputError(
                f"slots: the model needs {weights:,} weights and a snapshot holds {most:,}{why}; "
                f"{fix} fewer variants or context values"
            )
        if len(self.goal.signals) > (room := MAX_WEIGHTS_WITH_SIGNALS // weights - 1):
            raise InputError(
                f"goal.signals: a model of {weights:,} weights has room for {room}; "
                "name fewer, or use fewer variants or context values"
            )
