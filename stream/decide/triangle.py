"""The product of an upper triangular matrix and a vector, both of 16-bit integers.

Processors have an instruction that multiplies many such pairs and adds neighbouring products (pmaddwd on x86). It makes
this product three times as quick, but numba does not find it in a plain loop. So the innermost loop is spelled out in
LLVM's vector operations, which are the same for every processor.

The matrix is stored in strips of `STRIP` rows, without the zeros to the left of each. A strip holds its first two
columns row by row, then its next two, and so on.

numba compiles `multiply` into its caller, and its cache notices edits only to the caller's own file.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from stream.arrays import Array
from stream.jit import kernel

STRIP = 32


def in_strips(matrix: Array) -> Array:
    size = len(matrix)
    padded = np.zeros((size + -size % STRIP, size + size % 2), np.int16)
    padded[:size, :size] = matrix
    pairs = padded.view(np.int32)
    return np.concatenate([pairs[top : top + STRIP, top // 2 :].T for top in range(0, size, STRIP)], axis=None)


@kernel
def multiply(strips: Array, vector: Array, out: Array) -> None:
    """`vector` must have room for an even length, and `out` for whole strips. Nothing checks the bounds."""
    pairs, start = len(vector) // 2, 0
    for top in range(0, 2 * pairs, STRIP):
        count = pairs - top // 2
        _multiply_strip(strips[start:], vector[top:], count, out[top:])
        start += count * STRIP


@intrinsic  # type: ignore[untyped-decorator]
def _multiply_strip(_: object, strip: Any, vector: Any, count: Any, out: Any) -> Any:
    """For each of the `STRIP` rows, out[row] = Σ strip[row, column] · vector[column], over `count` pairs of columns."""
    whole = ir.IntType(32)
    entries, two = ir.VectorType(ir.IntType(16), 2 * STRIP), ir.VectorType(ir.IntType(16), 2)
    products, sums = ir.VectorType(whole, 2 * STRIP), ir.VectorType(whole, STRIP)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def pointer(argument: int, kind: Any) -> Any:
            array = context.make_array(signature.args[argument])(context, builder, arguments[argument])
            return builder.bitcast(array.data, kind.as_pointer())

        def take(values: Any, places: Any) -> Any:
            return builder.shuffle_vector(values, values, ir.Constant(ir.VectorType(whole, len(places)), list(places)))

        total = cgutils.alloca_once_value(builder, ir.Constant(sums, None))
        with cgutils.for_range(builder, arguments[2]) as loop:
            columns = builder.load(builder.gep(pointer(0, entries), [loop.index]), align=2)
            factors = take(builder.load(builder.gep(pointer(1, two), [loop.index]), align=2), [0, 1] * STRIP)
            terms = builder.mul(builder.sext(columns, products), builder.sext(factors, products))
            both = builder.add(take(terms, range(0, 2 * STRIP, 2)), take(terms, range(1, 2 * STRIP, 2)))
            builder.store(builder.add(builder.load(total), both), total)
        builder.store(builder.load(total), pointer(3, sums), align=4)

    return types.none(strip, vector, count, out), generate
