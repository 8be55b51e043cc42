"""An information matrix in the room that a `Partition` gives it.

    matrix = shared.T @ shared + blocks + diag(alone)

`shared` has a row for each weight of the core, and holds all that goes through the core. The rest is kept within each
block, and for a weight in no block only on the diagonal. The entries in the core's rows, in the blocks and on the
diagonal are those of the true matrix, however many steps have been added. The others are what those imply.
"""

from typing import NamedTuple, Protocol

import numpy as np

from stream.arrays import Floats, Ints, Packed
from stream.experiment.features import Features
from stream.model.linear_algebra import column_squares, gram_times, inverse_root, product
from stream.model.partition import Block, Partition

_SINGULAR = 1e-9  # of its largest entry, added to the core's diagonal; a slot's variants always add up to the bias
# A large page's entries are kept in single precision. This share of a block's diagonal is added to it when it is used,
# and is more than rounding takes from any direction in a billion trials.
_ROUNDING = 2e-5


class Entries(Protocol):
    """A symmetric matrix over all weights, which may be too large to build."""

    def rows(self, weights: Ints) -> Floats: ...

    def block(self, block: Block) -> Floats: ...

    def diagonal(self) -> Floats: ...


class Information(NamedTuple):
    partition: Partition
    shared: Floats
    blocks: list[Floats]
    alone: Floats  # 0 for the weights in a block

    @classmethod
    def none(cls, partition: Partition) -> "Information":
        size, blocks = len(partition.labels), [np.zeros((len(block.members),) * 2) for block in partition.blocks]
        return cls(partition, np.zeros((len(partition.core), size)), blocks, np.zeros(size))

    def plus(self, entries: Entries) -> "Information":
        partition, core = self.partition, self.partition.core
        blocks = [entries.block(block) for block in partition.blocks]
        for new, old in zip(blocks, self.blocks, strict=True):
            new += old
        if partition.is_joint:
            return self._replace(blocks=blocks)
        shared, alone = self.shared, self.alone + entries.diagonal()
        if len(core):
            rows = entries.rows(core) + product(self.shared[:, core].T, self.shared)
            rows[np.arange(len(core)), core] += self.alone[core]
            own = rows[:, core]
            shared = product(inverse_root(own, np.full(len(core), _SINGULAR * (1 + own.max()))), rows)
            alone += column_squares(self.shared) - column_squares(shared)
            for block, matrix in zip(partition.blocks, blocks, strict=True):
                old, new = self.shared[:, block.members], shared[:, block.members]
                matrix += product(np.vstack([old, new]).T, np.vstack([old, -new]))
        return Information(partition, shared, blocks, np.maximum(alone, 0) * (partition.labels < 0))

    def scaled(self, share: float) -> "Information":
        blocks = [matrix * share for matrix in self.blocks]
        return Information(self.partition, self.shared * share**0.5, blocks, self.alone * share)

    def rounded(self) -> "Information":
        """As `restored` would give it back from its `state`."""
        if self.partition.is_joint:
            return self
        shared, *blocks = (part.astype(np.float32).astype(np.float64) for part in (self.shared, *self.blocks))
        return self._replace(shared=shared, blocks=[_symmetric(_triangle(matrix), len(matrix)) for matrix in blocks])

    def moved(self, places: Ints, partition: Partition) -> "Information":
        """Under another partition, in which its weights lie at `places`."""
        return Information.none(partition).plus(_Moved(self, places, len(partition.labels)))

    def on_diagonal(self) -> Floats:
        """What the matrix has on its diagonal besides `shared` and `blocks`."""
        diagonal = self.alone.copy()
        for block, matrix in () if self.partition.is_joint else self.by_block():
            diagonal[block.members] = _ROUNDING * np.maximum(matrix.diagonal(), 0)
        return diagonal

    def by_block(self) -> "zip[tuple[Block, Floats]]":
        return zip(self.partition.blocks, self.blocks, strict=True)

    def diagonal(self) -> Floats:
        diagonal = self.on_diagonal() + column_squares(self.shared)
        for block, matrix in self.by_block():
            diagonal[block.members] += matrix.diagonal()
        return diagonal

    def times(self, vector: Floats) -> Floats:
        result = gram_times(self.shared, vector)
        for block, matrix in self.by_block():
            result[block.members] += np.einsum("ij,j->i", matrix, vector[block.members])
        return result + self.on_diagonal() * vector

    def state(self) -> dict[str, Packed]:
        if self.partition.is_joint:
            return {"information": Packed.of(_triangle(self.blocks[0]))}
        if self.partition.is_independent:
            return {"information": Packed.of(self.alone)}
        return {
            "information": Packed.of(self.alone),
            "labels": Packed.of(self.partition.labels.astype(np.int16)),
            "shared": Packed.of(self.shared.astype(np.float32)),
            "blocks": Packed.of(np.concatenate([[], *map(_triangle, self.blocks)]).astype(np.float32)),
        }

    @classmethod
    def restored(cls, state: dict[str, Packed], features: Features) -> "Information":
        """Under the partition that it was stored with."""
        stored, size = state["information"].unpack(np.float64), features.size
        if len(stored) > size:
            return cls.none(Partition.joint(features))._replace(blocks=[_symmetric(stored, size)])
        if "labels" not in state:
            return cls.none(Partition.independent(features))._replace(alone=stored)
        partition = Partition(features, state["labels"].unpack(np.int64))
        sizes = [len(block.members) for block in partition.blocks]
        triangles = np.split(
            state["blocks"].unpack(np.float64), np.cumsum([n * (n + 1) // 2 for n in sizes], dtype=int)
        )
        return cls(partition, state["shared"].unpack(np.float64), list(map(_symmetric, triangles, sizes)), stored)


class _Moved:
    """The `Entries` of an `Information` whose weights now lie at `places`, among others that it knows nothing of."""

    def __init__(self, information: Information, places: Ints, size: int) -> None:
        self._information, self._places, self._size = information, places, size

    def rows(self, weights: Ints) -> Floats:
        return self._between(weights, np.arange(self._size))

    def block(self, block: Block) -> Floats:
        return self._between(block.members, block.members)

    def diagonal(self) -> Floats:
        return np.bincount(self._places, self._information.diagonal(), self._size).astype(np.float64)

    def _between(self, rows: Ints, columns: Ints) -> Floats:
        old, entries = self._information, np.zeros((len(rows), len(columns)))

        def found(wanted: Ints, among: Ints) -> tuple[Ints, Ints]:
            return np.intersect1d(wanted, among, assume_unique=True, return_indices=True)[1:]

        (i, old_i), (j, old_j) = found(rows, self._places), found(columns, self._places)
        known = product(old.shared[:, old_i].T, old.shared[:, old_j])
        entries[np.ix_(i, j)] = known + (old_i[:, None] == old_j) * old.alone[old_j]
        for label in np.unique(old.partition.labels[old_i]).tolist():
            if label >= 0:
                places = self._places[old.partition.blocks[label].members]
                (i, old_i), (j, old_j) = found(rows, places), found(columns, places)
                entries[np.ix_(i, j)] += old.blocks[label][np.ix_(old_i, old_j)]
        return entries


def _triangle(matrix: Floats) -> Floats:
    return matrix[np.tri(len(matrix), dtype=np.bool_)]


def _symmetric(triangle: Floats, size: int) -> Floats:
    matrix, lower = np.empty((size, size)), np.tri(size, dtype=np.bool_)
    matrix[lower] = matrix.T[lower] = triangle
    return matrix
