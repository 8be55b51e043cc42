"""When two spellings of an impression's id, or of a visitor, are the same.

- An integer is the same as its decimal text.
- A UUID is the same in either case. That is any text of 32 hexadecimal digits, with or without hyphens and braces.
- A placeholder, which a program writes where it has no value, is no id at all.

`canonical` applies these rules to one id, and `hash_ids` to a batch.
"""

import re
from collections.abc import Collection

import numpy as np
from xxhash import xxh3_64_intdigest

from stream.arrays import Array, Hashes
from stream.jit import kernel

_ZERO_UUID = "00000000-0000-0000-0000-000000000000"  # also what iOS gives for a user who refuses tracking
_WORDS = ("undefined", "null", "None", "nil", "NaN", "N/A", "false", "unknown", "anonymous", "guest")
_MARKS = ("", " ", "-", "{}", "[]", "[object Object]", "[object Promise]", "<nil>", "<null>", "<NA>", "(null)")
PLACEHOLDERS = frozenset(
    spell(text)
    for text in (*_WORDS, *_MARKS, "(not set)", _ZERO_UUID, f"{{{_ZERO_UUID}}}", "0" * 32)
    for spell in (str, str.lower, str.upper, str.title)
)
NO_ID = np.uint64(xxh3_64_intdigest(b""))  # the hash of None, and of every placeholder

_UUID_DIGITS = 32
_UUID = re.compile(r"(?:[-{}]*[0-9a-fA-F]){32}[-{}]*")
_PLACEHOLDER_HASHES = np.array(sorted(xxh3_64_intdigest(text.encode()) for text in PLACEHOLDERS), np.uint64)
_PLACEHOLDER_ENDINGS = np.isin(np.arange(1 << 12), _PLACEHOLDER_HASHES & np.uint64(0xFFF))

# What each byte adds to an id's count of digits. Any byte that no UUID has spoils the count.
_DIGITS_IN = np.full(256, _UUID_DIGITS + 1, np.int64)
_DIGITS_IN[list(b"0123456789abcdefABCDEF")], _DIGITS_IN[list(b"-{}")] = 1, 0


def canonical(text: str) -> str:
    """The one spelling of this id, which is "" for a placeholder."""
    if text in PLACEHOLDERS:
        return ""
    if len(text) >= _UUID_DIGITS and (lower := text.lower()) != text and _UUID.fullmatch(text):
        return lower
    return text


def hash_ids(ids: Collection[object]) -> Hashes:
    """The hash of each id's canonical spelling."""
    try:
        joined = "\0".join(ids)  # type: ignore[arg-type]
    except TypeError:
        joined = "\0".join(["" if id is None else f"{id}" for id in ids])
    if len(joined) == len(ids) - 1:
        return np.full(len(ids), NO_ID)
    text = np.frombuffer(bytearray(f"{joined}\0", "utf-8"), np.uint8)
    if _lower_uuids(text) != len(ids):  # an id contains the separator
        return hash_as_spelled(["" if id is None else canonical(f"{id}") for id in ids])
    hashes = np.fromiter(map(xxh3_64_intdigest, text.tobytes().split(b"\0")), np.uint64, len(ids))
    _blank_placeholders(hashes)
    return hashes


def hash_as_spelled(ids: Collection[object]) -> Hashes:
    """The hash of each id's exact text, which is what the first release stored."""
    return np.fromiter([xxh3_64_intdigest(f"{id}".encode()) for id in ids], np.uint64, len(ids))


@kernel
def _lower_uuids(text: Array) -> int:
    """`text` holds ids, each ended by a zero byte. Puts the UUIDs in lower case, and returns the number of ids."""
    start = digits = count = 0
    for end in range(len(text)):
        if text[end]:
            digits += _DIGITS_IN[text[end]]
            continue
        if digits == _UUID_DIGITS:
            for at in range(np.uint64(start), np.uint64(end)):
                text[at] |= 0x20  # digits, hyphens and braces have this bit already
        start, digits, count = end + 1, 0, count + 1
    return count


@kernel
def _blank_placeholders(hashes: Hashes) -> None:
    for row in range(len(hashes)):
        # The last 12 bits rule out nearly every id.
        if _PLACEHOLDER_ENDINGS[hashes[row] & np.uint64(0xFFF)]:
            for placeholder in _PLACEHOLDER_HASHES:
                if hashes[row] == placeholder:
                    hashes[row] = NO_ID
