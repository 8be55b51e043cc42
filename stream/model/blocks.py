"""Where weights lie in a block-diagonal matrix that is stored as a stack: one square array for each block.

Blocks are padded with zeros to the size of the largest, so that one call works on them all. A page may have hundreds.
"""

import numpy as np

from stream.arrays import Floats, Ints


class Blocks:
    """`labels` has each weight's block, or a negative number if it is in none."""

    def __init__(self, labels: Ints) -> None:
        inside = np.flatnonzero(labels >= 0)
        self.labels, self.sizes = labels, np.bincount(labels[inside])
        self.width = int(self.sizes.max(initial=0))
        self._filled = np.arange(self.width) < self.sizes[:, None]
        self._inside = inside[np.argsort(labels[inside], kind="stable")]
        self.members = np.zeros(self._filled.shape, np.int64)  # each block's weights in order, padded with weight 0
        self.members[self._filled] = self._inside
        self.places = np.zeros(len(labels), np.int64)  # of each weight within its block
        self.places[self._inside] = np.nonzero(self._filled)[1]

    def zeros(self) -> Floats:
        return np.zeros((len(self.sizes), self.width, self.width))

    def rows_of(self, weights: Ints) -> Ints:
        """The rows of these weights, counted through the whole stack."""
        return self.labels[weights] * self.width + self.places[weights]

    def split(self, vector: Floats, padding: float = 0.0) -> Floats:
        """A row for each block."""
        return np.where(self._filled, vector[self.members], padding)

    def joined(self, by_block: Floats) -> Floats:
        """Undoes `split`, with zeros for the weights in no block."""
        vector = np.zeros(len(self.labels))
        vector[self._inside] = by_block[self._filled]
        return vector

    def split_rows(self, rows: Floats) -> Floats:
        """For a matrix with a column for each weight: a stack with each block's columns, transposed."""
        return rows.T[self.members] * self._filled[..., None]

    def joined_rows(self, stack: Floats) -> Floats:
        """Undoes `split_rows`."""
        columns = np.zeros((len(self.labels), stack.shape[2]))
        columns[self._inside] = stack[self._filled]
        return columns.T

    def diagonal(self, stack: Floats) -> Floats:
        return self.joined(stack.diagonal(axis1=1, axis2=2))

    def times(self, stack: Floats, vector: Floats) -> Floats:
        return self.joined(np.einsum("bij,bj->bi", stack, self.split(vector)))

    def triangles(self, stack: Floats) -> Floats:
        """The lower triangles of symmetric blocks, one after another and with no padding."""
        return stack[self._filled[..., None] & np.tri(self.width, dtype=np.bool_)]

    def from_triangles(self, triangles: Floats) -> Floats:
        stack, lower = self.zeros(), self._filled[..., None] & np.tri(self.width, dtype=np.bool_)
        stack[lower] = stack.mT[lower] = triangles
        return stack
