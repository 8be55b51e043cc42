"""Dense linear algebra whose results do not depend on the number of threads.

BLAS and LAPACK round differently with more threads, and on a busy machine those threads make them ten times slower. So
they are held to one for each call. Small matrices are factorised by our own routine, which is quicker for them.
Products also take stacks of matrices.
"""

import math

import numpy as np
from scipy.linalg import lapack
from threadpoolctl import ThreadpoolController

from stream.arrays import Floats, Ints
from stream.jit import fast_kernel

_LEAST_FOR_LAPACK = 100  # rows
_THREADS = ThreadpoolController()  # it knows only the libraries that have been imported by now


def product(left: Floats, right: Floats) -> Floats:
    with _THREADS.limit(limits=1, user_api="blas"):
        return left @ right


def gram(rows: Floats) -> Floats:
    """rows.T @ rows."""
    return product(rows.mT, rows)


def column_squares(rows: Floats) -> Floats:
    """The diagonal of `gram`."""
    squares: Floats = np.einsum("...ij,...ij->...j", rows, rows)
    return squares


def gram_times(rows: Floats, vector: Floats) -> Floats:
    """gram(rows) @ vector."""
    result: Floats = np.einsum("...ij,...i->...j", rows, np.einsum("...ij,...j->...i", rows, vector))
    return result


def inverse_root(matrix: Floats, diagonal: Floats) -> Floats:
    """The lower triangle whose `gram` is the inverse of matrix + diag(diagonal). `diagonal` must be positive."""
    if len(matrix) >= _LEAST_FOR_LAPACK:
        total = matrix.copy()
        total.flat[:: len(total) + 1] += diagonal
        with _THREADS.limit(limits=1, user_api="blas"):
            # LAPACK works in place on the transpose, which is in its order.
            upper, failed = lapack.dpotrf(total.T, overwrite_a=True)
            if not failed:  # by rounding, which our own routine guards against
                inverse: Floats = lapack.dtrtri(upper, overwrite_c=True)[0].T
                return inverse
    return _factors(matrix, diagonal)[0]


def inverse_roots(stack: Floats, diagonals: Floats, sizes: Ints) -> Floats:
    """The `inverse_root` of the first `sizes[b]` rows and columns of each matrix b, padded with zeros."""
    roots = np.zeros(stack.shape)
    for root, matrix, diagonal, size in zip(roots, stack, diagonals, sizes.tolist(), strict=True):
        root[:size, :size] = inverse_root(matrix[:size, :size], diagonal[:size])
    return roots


def upper_factor(covariance: Floats, diagonal: Floats) -> Floats:
    """The upper triangle with factor @ factor.T = covariance + diag(diagonal). `diagonal` must be positive."""
    # That is Cholesky's factor with the rows and columns in reverse order.
    root, lower = _factors(covariance[::-1, ::-1], diagonal[::-1])
    return (lower + np.diag(1 / root.diagonal()))[::-1, ::-1]


def _factors(matrix: Floats, diagonal: Floats) -> tuple[Floats, Floats]:
    root, lower = np.zeros(matrix.shape), np.zeros(matrix.shape)
    _invert_factor(np.ascontiguousarray(matrix), np.ascontiguousarray(diagonal), root, lower)
    return root, lower


@fast_kernel
def _invert_factor(information: Floats, precision: Floats, root: Floats, lower: Floats) -> None:
    """Fills `root` with the inverse of the Cholesky factor of information + diag(precision).

    `lower` gets that factor, without its diagonal.
    """
    for i in range(len(root)):
        rest = information[i, i] + precision[i]
        for j in range(i):
            value = information[i, j]
            for k in range(j):
                value -= lower[i, k] * lower[j, k]
            value *= root[j, j]
            lower[i, j] = value
            rest -= value * value
        scale = 1 / math.sqrt(max(rest, precision[i]))  # rounding must not make it smaller than the prior's
        out = root[i]
        for j in range(i):
            share, earlier = lower[i, j] * scale, root[j]
            for k in range(j + 1):
                out[k] -= share * earlier[k]
        out[i] = scale
