"""The one way that kernels are compiled."""

from collections.abc import Callable
from typing import TypeVar, cast

import numba
from numba.extending import register_jitable

F = TypeVar("F", bound=Callable[..., object])

# No kernel is passed around as a value, so none needs a C wrapper, which takes time to compile.
_OPTIONS = {"cache": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: F) -> F:
    """Compiles on first call and caches on disk. Arithmetic is IEEE, so results repeat exactly."""
    return cast(F, numba.njit(**_OPTIONS)(function))


def inlined(function: F) -> F:
    """Stays plain Python, and may also be called from kernels."""
    return cast(F, register_jitable(inline="always")(function))


def fast_kernel(function: F) -> F:
    """As `kernel`, but sums may be reordered so that they vectorise."""
    flags = {"reassoc", "contract", "nsz", "arcp"}
    return cast(F, numba.njit(fastmath=flags, **_OPTIONS)(function))
