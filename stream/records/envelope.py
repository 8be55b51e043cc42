"""The envelope of everything stored in Kafka: MessagePack `[kind, version, checksum, body]`."""

from typing import TypeVar

import msgspec
from xxhash import xxh3_64_intdigest

from stream.errors import FormatError

T = TypeVar("T")

# Raise a number when older code could misread the body, and keep reading the old one.
VERSIONS = {"snapshot": 1, "checkpoint": 1, "journal": 1, "command": 1, "tallies": 1}

_ENVELOPE = msgspec.msgpack.Decoder(tuple[str, int, int, bytes])


def seal(kind: str, body: object) -> bytes:
    data = msgspec.msgpack.encode(body)
    return msgspec.msgpack.encode((kind, VERSIONS[kind], xxh3_64_intdigest(data), data))


def unseal(kind: str, sealed: bytes | None, shape: type[T]) -> T:
    """Raises FormatError for anything but an intact record of this kind and a known version."""
    try:
        found, version, checksum, data = _ENVELOPE.decode(sealed or b"")
        if found != kind:
            raise ValueError(f"it is marked as {found[:20]!r}")
        if not 1 <= version <= VERSIONS[kind]:
            raise ValueError(f"its format is {version} and this release reads up to {VERSIONS[kind]}; upgrade")
        if checksum != xxh3_64_intdigest(data):
            raise ValueError("its checksum is wrong")
        return msgspec.msgpack.decode(data, type=shape)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise FormatError(f"not a readable {kind}: {error}") from None
