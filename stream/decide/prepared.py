"""Calls a kernel that has many fixed arguments, at the cost of one.

numba takes about 60 ns to find the type of each array that is passed to a kernel and to convert it. A decision needs
twenty arrays, and on a small page passing them would take longer than using them. So they are converted once.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

import numba
from numba.experimental import structref

from stream.jit import kernel

T = TypeVar("T")

_entry_points: dict[object, Callable[..., None]] = {}


@structref.register
class _BoxType(numba.types.StructRef):  # type: ignore[misc]
    pass


class Box(structref.StructRefProxy, Generic[T]):  # type: ignore[misc]
    """Holds a value in numba's own form. Only a kernel can read it."""

    value: T


structref.define_proxy(Box, _BoxType, ["value"])


def prepared(function: Any, fixed: tuple[object, ...], *examples: object) -> Callable[..., None]:
    """The kernel with a `Box` of `fixed` as its first argument.

    Its other arguments must have the types of the `examples`, and arrays must be contiguous. Nothing checks that.
    """
    box = _box(fixed)
    key = function, numba.typeof(box)
    if key not in _entry_points:
        _entry_points[key] = function.compile(tuple(map(numba.typeof, (box, *examples))))
    return partial(_entry_points[key], box)


@kernel
def _box(value: T) -> Box[T]:
    return Box(value)
