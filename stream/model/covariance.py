"""The posterior covariance of the coefficients, for an `Information` and independent priors.

The blocks and the diagonal are inverted one by one, which gives a covariance A. Then Woodbury's identity adds the rows
V that go through the core:

    covariance = A − removed.T @ removed,  where removed = R @ V @ A  and  R.T @ R = (I + V @ A @ V.T)⁻¹
"""

import numpy as np

from stream.arrays import Floats
from stream.model.information import Information
from stream.model.linear_algebra import column_squares, gram, gram_times, inverse_root, inverse_roots, product


class Covariance:
    def __init__(self, information: Information, prior: Floats) -> None:
        self._information, partition, diagonal = information, information.partition, information.on_diagonal()
        self.prior, blocks, stack = prior, partition.blocks, information.blocks
        self._alone = (partition.labels < 0) / (diagonal + 1 / prior)
        if not partition.is_joint:
            stack = stack.copy()
            np.einsum("bii->bi", stack)[:] += blocks.split(diagonal)
        # A block's part of A is the `gram` of its root.
        self.roots = inverse_roots(partition.block_basis.information(stack), blocks.split(1 / prior), blocks.sizes)
        self.variance = self._alone + blocks.joined(column_squares(self.roots))
        self._removed = information.shared
        if len(partition.core):
            shared = partition.basis.transposed_times(information.shared.T).T
            in_blocks = product(self.roots.mT, product(self.roots, blocks.split_rows(shared)))
            spread = shared * self._alone + blocks.joined_rows(in_blocks)
            self._core_root = inverse_root(product(spread, shared.T), np.ones(len(shared)))
            self._removed = product(self._core_root, spread)
            # The difference may round to nothing, but no weight is known better than if it were the only unknown.
            least = 1 / (1 / self.variance + column_squares(shared))
            self.variance = np.maximum(self.variance - column_squares(self._removed), least * (partition.labels < 0))

    def times(self, vector: Floats) -> Floats:
        blocks = self._information.partition.blocks
        in_blocks = blocks.joined(gram_times(self.roots, blocks.split(vector)))
        return self._alone * vector + in_blocks - gram_times(self._removed, vector)

    def information(self) -> Floats:
        """About the coefficients: the matrix if the partition is joint, and otherwise its diagonal."""
        information, partition = self._information, self._information.partition
        stack = partition.block_basis.information(information.blocks)
        if partition.is_joint:
            matrix: Floats = stack[0]
            return matrix
        shared = partition.basis.transposed_times(information.shared.T).T
        return information.alone + column_squares(shared) + np.maximum(partition.blocks.diagonal(stack), 0)

    def of_weights(self) -> tuple[Floats, Floats]:
        """With C the covariance of the weights and H the information: the diagonals of C and of C @ H."""
        information, partition = self._information, self._information.partition
        blocks, removed = partition.blocks, partition.basis.times(self._removed.T).T
        covariance, own = partition.block_basis.covariance(gram(self.roots)), blocks.split_rows(removed)
        variance = self._alone + blocks.diagonal(covariance) - column_squares(removed)
        through_core = (own * product(information.blocks, own)).sum(axis=2)
        measured = blocks.joined(np.einsum("bij,bij->bi", covariance, information.blocks) - through_core)
        if len(removed):  # V @ covariance = R.T @ removed
            measured += (product(self._core_root.T, removed) * information.shared).sum(axis=0)
        return np.maximum(variance, 0), measured + variance * information.on_diagonal()
