"""The posterior covariance of the coefficients, for an `Information` and independent priors.

The blocks and the diagonal are inverted one by one, which gives a covariance A. Then Woodbury's identity adds the rows
V that go through the core:

    covariance = A − removed.T @ removed,  where removed = R @ V @ A  and  R.T @ R = (I + V @ A @ V.T)⁻¹
"""

import numpy as np

from stream.arrays import Floats
from stream.model.information import Information
from stream.model.linear_algebra import column_squares, gram, gram_times, inverse_root, product


class Covariance:
    def __init__(self, information: Information, prior: Floats) -> None:
        self._information, partition, diagonal = information, information.partition, information.on_diagonal()
        self.prior = prior
        self._alone = (partition.labels < 0) / (diagonal + 1 / prior)
        self.variance, self.roots = self._alone.copy(), []  # a block's part of A is the `gram` of its root
        for block, matrix in information.by_block():
            if not partition.is_joint:
                matrix = matrix + np.diag(diagonal[block.members])
            self.roots.append(inverse_root(block.basis.information(matrix), 1 / prior[block.members]))
            self.variance[block.members] = column_squares(self.roots[-1])
        self._removed = information.shared
        if len(partition.core):
            shared = partition.basis.transposed_times(information.shared.T).T
            spread = shared * self._alone
            for block, root in zip(partition.blocks, self.roots, strict=True):
                spread[:, block.members] = product(product(shared[:, block.members], root.T), root)
            self._core_root = inverse_root(product(spread, shared.T), np.ones(len(shared)))
            self._removed = product(self._core_root, spread)
            # The difference may round to nothing, but no weight is known better than if it were the only unknown.
            least = 1 / (1 / self.variance + column_squares(shared))
            self.variance = np.maximum(self.variance - column_squares(self._removed), least * (partition.labels < 0))

    def times(self, vector: Floats) -> Floats:
        result = self._alone * vector - gram_times(self._removed, vector)
        for block, root in zip(self._information.partition.blocks, self.roots, strict=True):
            result[block.members] += gram_times(root, vector[block.members])
        return result

    def information(self) -> Floats:
        """About the coefficients: the matrix if the partition is joint, and otherwise its diagonal."""
        information, partition = self._information, self._information.partition
        if partition.is_joint:
            return partition.basis.information(information.blocks[0])
        diagonal = information.alone + column_squares(partition.basis.transposed_times(information.shared.T).T)
        for block, matrix in information.by_block():
            diagonal[block.members] += np.maximum(block.basis.information(matrix).diagonal(), 0)
        return diagonal

    def of_weights(self) -> tuple[Floats, Floats]:
        """With C the covariance of the weights and H the information: the diagonals of C and of C @ H."""
        information, partition = self._information, self._information.partition
        removed = partition.basis.times(self._removed.T).T
        variance, measured = self._alone - column_squares(removed), np.zeros(len(self._alone))
        for (block, matrix), root in zip(information.by_block(), self.roots, strict=True):
            covariance, own = block.basis.covariance(gram(root)), removed[:, block.members]
            variance[block.members] += covariance.diagonal()
            measured[block.members] = np.einsum("ij,ij->i", covariance, matrix) - (own * product(own, matrix)).sum(0)
        if len(removed):  # V @ covariance = R.T @ removed
            measured += (product(self._core_root.T, removed) * information.shared).sum(axis=0)
        return np.maximum(variance, 0), measured + variance * information.on_diagonal()
