"""Array types, and how arrays are stored."""

from typing import Any, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream.errors import FormatError

Floats: TypeAlias = NDArray[np.float64]
Singles: TypeAlias = NDArray[np.float32]
Ints: TypeAlias = NDArray[np.int64]
Flags: TypeAlias = NDArray[np.bool_]
Hashes: TypeAlias = NDArray[np.uint64]
Codes: TypeAlias = NDArray[np.uint16]
Readings: TypeAlias = NDArray[np.uint32]
Array: TypeAlias = NDArray[Any]


class Packed(msgspec.Struct, array_like=True, frozen=True):
    """A numeric array inside a stored format."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, array: Array) -> "Packed":
        return cls(array.dtype.str, array.shape, array.tobytes())

    def unpack(self, dtype: type) -> Array:
        """A writable copy as `dtype`. Raises FormatError if the parts do not fit together."""
        if self.dtype not in _NUMERIC:
            raise FormatError("a stored array is not numeric")
        try:
            return np.frombuffer(self.data, self.dtype).reshape(self.shape).astype(dtype)
        except (ValueError, OverflowError) as error:
            raise FormatError(f"a stored array is damaged: {error}") from None


_NUMERIC = frozenset({"|b1", "|u1", "|i1", "<u2", "<i2", "<u4", "<i4", "<u8", "<i8", "<f4", "<f8"})
