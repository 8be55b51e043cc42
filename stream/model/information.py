"""An information matrix in the room that a `WeightBlocks` gives it.

    matrix = shared.T @ shared + blocks + diag(alone)

`shared` has a row for each weight of the core, and holds all that goes through the core. The rest is kept within each
block, and for a weight in no block only on the diagonal. The entries in the core's rows, in the blocks and on the
diagonal are those of the true matrix, however many steps have been added. The others are what those imply.
"""

from typing import NamedTuple, Protocol

import numpy as np

from stream.arrays import Floats, Ints, Packed
from stream.experiment.features import Features
from stream.model.blocks import Blocks
from stream.model.linear_algebra import column_squares, gram, gram_times, inverse_root, product
from stream.model.partition import WeightBlocks

_SINGULAR = 1e-9  # of its largest entry, added to the core's diagonal; a slot's variants always add up to the bias
# A large page's entries are kept in single precision. This share of a block's diagonal is added to it when it is used,
# and is more than rounding takes from any direction in a billion trials.
_ROUNDING = 2e-5


class Entries(Protocol):
    """A symmetric matrix over all weights, which may be too large to build."""

    def rows(self, weights: Ints) -> Floats: ...

    def stack(self, blocks: Blocks) -> Floats: ...

    def diagonal(self) -> Floats: ...


class Information(NamedTuple):
    partition: WeightBlocks
    shared: Floats
    blocks: Floats  # a stack; see `Blocks`
    alone: Floats  # 0 for the weights in a block

    @classmethod
    def none(cls, partition: WeightBlocks) -> "Information":
        size = len(partition.labels)
        return cls(partition, np.zeros((len(partition.core), size)), partition.blocks.zeros(), np.zeros(size))

    def plus(self, entries: Entries) -> "Information":
        partition, core = self.partition, self.partition.core
        blocks = entries.stack(partition.blocks)
        blocks += self.blocks
        if partition.is_joint:
            return self._replace(blocks=blocks)
        shared, alone = self.shared, self.alone + entries.diagonal()
        if len(core):
            rows = entries.rows(core) + product(self.shared[:, core].T, self.shared)
            rows[np.arange(len(core)), core] += self.alone[core]
            own = rows[:, core]
            shared = product(inverse_root(own, np.full(len(core), _SINGULAR * (1 + own.max()))), rows)
            alone += column_squares(self.shared) - column_squares(shared)
            old, new = map(partition.blocks.split_rows, (self.shared, shared))
            blocks += product(np.dstack([old, new]), np.dstack([old, -new]).mT)
        return Information(partition, shared, blocks, np.maximum(alone, 0) * (partition.labels < 0))

    def scaled(self, share: float) -> "Information":
        return Information(self.partition, self.shared * share**0.5, self.blocks * share, self.alone * share)

    def rounded(self) -> "Information":
        """As `restored` would give it back from its `state`."""
        if self.partition.is_joint:
            return self
        blocks, shared = self.partition.blocks, self.shared.astype(np.float32).astype(np.float64)
        triangles = blocks.triangles(self.blocks).astype(np.float32).astype(np.float64)
        return self._replace(shared=shared, blocks=blocks.from_triangles(triangles))

    def moved(self, places: Ints, partition: WeightBlocks) -> "Information":
        """Under another partition, in which its weights lie at `places`."""
        return Information.none(partition).plus(_Moved(self, places, len(partition.labels)))

    def on_diagonal(self) -> Floats:
        """What the matrix has on its diagonal besides `shared` and `blocks`."""
        if self.partition.is_joint:
            return self.alone
        return self.alone + _ROUNDING * np.maximum(self.partition.blocks.diagonal(self.blocks), 0)

    def diagonal(self) -> Floats:
        return self.on_diagonal() + column_squares(self.shared) + self.partition.blocks.diagonal(self.blocks)

    def times(self, vector: Floats) -> Floats:
        in_blocks = self.partition.blocks.times(self.blocks, vector)
        if self.partition.is_joint:
            return in_blocks
        return gram_times(self.shared, vector) + in_blocks + self.on_diagonal() * vector

    def state(self) -> dict[str, Packed]:
        triangles = self.partition.blocks.triangles(self.blocks)
        if self.partition.is_joint:
            return {"information": Packed.of(triangles)}
        if self.partition.is_independent:
            return {"information": Packed.of(self.alone)}
        return {
            "information": Packed.of(self.alone),
            "labels": Packed.of(self.partition.labels.astype(np.int16)),
            "shared": Packed.of(self.shared.astype(np.float32)),
            "blocks": Packed.of(triangles.astype(np.float32)),
        }

    @classmethod
    def restored(cls, state: dict[str, Packed], features: Features) -> "Information":
        """Under the partition that it was stored with."""
        stored = state["information"].unpack(np.float64)
        if len(stored) > features.size:
            partition = WeightBlocks.joint(features)
            return cls.none(partition)._replace(blocks=partition.blocks.from_triangles(stored))
        if "labels" not in state:
            return cls.none(WeightBlocks.independent(features))._replace(alone=stored)
        partition = WeightBlocks(features, state["labels"].unpack(np.int64))
        blocks = partition.blocks.from_triangles(state["blocks"].unpack(np.float64))
        return cls(partition, state["shared"].unpack(np.float64), blocks, stored)


class _Moved:
    """The `Entries` of an `Information` whose weights now lie at `places`, among others that it knows nothing of."""

    def __init__(self, information: Information, places: Ints, size: int) -> None:
        self._information, self._was = information, np.full(size, -1)  # where each weight lay
        self._was[places] = np.arange(len(places))
        self._shared = information.shared[:, self._was] * (self._was >= 0)

    def rows(self, weights: Ints) -> Floats:
        through_core = product(self._shared[:, weights].T, self._shared)
        return through_core + self._direct(self._was[weights, None], self._was)

    def stack(self, blocks: Blocks) -> Floats:
        was = blocks.split(self._was.astype(np.float64), padding=-1).astype(np.int64)
        return gram(blocks.split_rows(self._shared).mT) + self._direct(was[:, :, None], was[:, None])

    def diagonal(self) -> Floats:
        diagonal: Floats = self._information.diagonal()[self._was] * (self._was >= 0)
        return diagonal

    def _direct(self, rows: Ints, columns: Ints) -> Floats:
        """The old entries, apart from what goes through the core. A row or column of -1 has none."""
        old, blocks = self._information, self._information.partition.blocks
        rows, columns = np.broadcast_arrays(rows, columns)
        known, labels = (rows >= 0) & (columns >= 0), blocks.labels[rows]
        entries: Floats = old.alone[rows] * (known & (rows == columns))
        both = known & (labels >= 0) & (labels == blocks.labels[columns])
        entries[both] += old.blocks[labels[both], blocks.places[rows[both]], blocks.places[columns[both]]]
        return entries
