"""The envelope of everything stored in Kafka: MessagePack `[kind, version, checksum, body]`.

Readers ignore fields that they do not know. So a field may be added within a version if an older reader is right to
ignore it. Otherwise it needs a new version, which writers use only for the records that need it.
"""

from typing import TypeVar

import msgspec
from xxhash import xxh3_64_intdigest

from stream.errors import FormatError, NewerFormat

T = TypeVar("T")

# The newest version of each kind that this release reads.
VERSIONS = {"snapshot": 2, "checkpoint": 2, "journal": 2, "command": 2, "tallies": 1, "trials": 1, "step": 1}

_ENVELOPE = msgspec.msgpack.Decoder(tuple[str, int, int, bytes])
_FAULTS = (ValueError, msgspec.DecodeError, RecursionError)


def seal(kind: str, version: int, body: object) -> bytes:
    data = msgspec.msgpack.encode(body)
    return msgspec.msgpack.encode((kind, version, xxh3_64_intdigest(data), data))


def unseal(kind: str, sealed: bytes | None) -> tuple[int, bytes]:
    """A record's version and body. Raises FormatError unless it is intact, of this kind and of a known version."""
    try:
        found, version, checksum, data = _ENVELOPE.decode(sealed or b"")
        if found != kind:
            raise ValueError(f"it is marked as {found[:20]!r}")
        if checksum != xxh3_64_intdigest(data):
            raise ValueError("its checksum is wrong")
    except _FAULTS as error:
        raise FormatError(f"not a readable {kind}: {error}") from None
    if not 1 <= version <= VERSIONS[kind]:
        newest = VERSIONS[kind]
        raise NewerFormat(
            f"not a readable {kind}: its format is {version} and this release reads up to {newest}; upgrade"
        )
    return version, data


def decode(kind: str, body: bytes, shape: type[T]) -> T:
    """Raises FormatError unless the body has this shape."""
    try:
        return msgspec.msgpack.decode(body, type=shape)
    except _FAULTS as error:
        raise FormatError(f"not a readable {kind}: {error}") from None


def read(kind: str, sealed: bytes | None, shape: type[T]) -> T:
    """For a record whose shape is the same in every version."""
    return decode(kind, unseal(kind, sealed)[1], shape)
