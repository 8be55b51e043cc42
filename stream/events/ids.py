"""When two spellings of an impression's id, or of a visitor, are the same.

- An integer is the same as its decimal text.
- A UUID is the same in either case. That is any text of 32 hexadecimal digits, with or without hyphens and braces.
- A placeholder, which a program writes where it has no value, is no id at all.

`canonical` applies these rules to one id, and `hash_ids` to a batch.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from stream.arrays import Array, Hashes
from stream.jit import kernel

_ZERO_UUID = "00000000-0000-0000-0000-000000000000"  # also what iOS gives for a user who refuses tracking
_WORDS = ("undefined", "null", "None", "nil", "NaN", "N/A", "false", "unknown", "anonymous", "guest")
_MARKS = ("", " ", "-", "{}", "[]", "[object Object]", "[object Promise]", "<nil>", "<null>", "<NA>", "(null)")
PLACEHOLDERS = frozenset(
    spell(text)
    for text in (*_WORDS, *_MARKS, "(not set)", _ZERO_UUID, f"{{{_ZERO_UUID}}}")
    for spell in (str, str.lower, str.upper, str.title)
)
NO_ID = np.uint64(xxh3_64_intdigest(b""))  # the hash of None, and of every placeholder

_CHUNK = 1_024  # ids at a time, so that their copies stay in the processor's cache
_UUID_DIGITS = 32
_UUID = re.compile(r"(?:[-{}]*[0-9a-fA-F]){32}[-{}]*")
_PLACEHOLDER_HASHES = np.array(sorted(xxh3_64_intdigest(text.encode()) for text in PLACEHOLDERS), np.uint64)
_PLACEHOLDER_ENDINGS = np.isin(np.arange(1 << 12), _PLACEHOLDER_HASHES & np.uint64(0xFFF))

# What each byte adds to an id's count of digits. Any byte that no UUID has spoils the count.
_DIGITS_IN = np.full(256, _UUID_DIGITS + 1, np.int64)
_DIGITS_IN[list(b"0123456789abcdefABCDEF")], _DIGITS_IN[list(b"-{}\0")] = 1, 0


def canonical(text: str) -> str:
    """The one spelling of this id, which is "" for a placeholder."""
    if text in PLACEHOLDERS:
        return ""
    if len(text) >= _UUID_DIGITS and (lower := text.lower()) != text and _UUID.fullmatch(text):
        return lower
    return text


def hash_ids(ids: Sequence[Any]) -> Hashes:
    """The hash of each id's canonical spelling."""
    hashes = np.full(len(ids), NO_ID)
    if any(ids) or ids.count(None) < len(ids):
        for start in range(0, len(ids), _CHUNK):
            spellings = _with_lower_uuids(ids[start : start + _CHUNK])
            hashes[start : start + _CHUNK] = np.frombuffer(b"".join(map(xxh3_64_digest, spellings)), ">u8")
        _blank_placeholders(hashes)
    return hashes


def short_hashes(visitors: Hashes) -> Array:
    """The top 32 bits, made odd so that 0 can mean no visitor."""
    return np.where(visitors == NO_ID, 0, (visitors >> np.uint64(32)) | np.uint64(1)).astype(np.uint32)


def _with_lower_uuids(ids: Sequence[Any]) -> list[bytes]:
    """Works on the ids end to end, since looking at each in Python would cost more than hashing it."""
    try:
        joined = "\0".join(ids)
    except TypeError:
        joined = "\0".join(ids := ["" if id is None else f"{id}" for id in ids])
    text = bytearray(joined, "utf-8")
    text.append(0)
    _lower_uuids(np.frombuffer(text, np.uint8))
    text.pop()
    spellings = bytes(text).split(b"\0")
    if len(spellings) > len(ids):  # an id contains the separator
        return [canonical(id).encode() for id in ids]
    return spellings


def hash_as_spelled(ids: Collection[object]) -> Hashes:
    """The hash of each id's exact text, which is what the first release stored."""
    return np.fromiter([xxh3_64_intdigest(f"{id}".encode()) for id in ids], np.uint64, len(ids))


@kernel
def _lower_uuids(text: Array) -> None:
    """`text` holds ids, each followed by a zero byte."""
    capitals = np.uint8(0)
    for place in range(len(text)):  # this loop is vectorised, and usually spares the next
        capitals |= np.uint8(np.uint8(text[place] - np.uint8(ord("A"))) < np.uint8(6))
    start, digits = np.uint64(0), 0  # unsigned indexes spare numba a test for negative ones
    for end in range(np.uint64(len(text) if capitals else 0)):
        digits += _DIGITS_IN[text[end]]
        if text[end] == 0:
            if digits == _UUID_DIGITS:
                for at in range(start, end):
                    text[at] |= np.uint8(0x20)  # digits, hyphens and braces have this bit already
            start, digits = np.uint64(end) + np.uint64(1), 0


@kernel
def _blank_placeholders(hashes: Hashes) -> None:
    for row in range(len(hashes)):
        # The last 12 bits rule out nearly every id.
        if _PLACEHOLDER_ENDINGS[hashes[row] & np.uint64(0xFFF)]:
            for placeholder in _PLACEHOLDER_HASHES:
                if hashes[row] == placeholder:
                    hashes[row] = NO_ID
