"""Errors, split by who must act."""

from collections.abc import Collection
from functools import lru_cache
from heapq import nsmallest

_LONGEST_NAME = 300
_SHORTLIST = 5
_LEAST_SIMILARITY = 0.6


class InputError(ValueError):
    """The caller must change a file, a setting or a request. The message is one line that says how."""


class UnknownExperiment(InputError):
    """No experiment has that name: it was never applied, or it was deleted."""


class Conflict(InputError):
    """The experiment has changed since the version that the caller saw."""


class FormatError(InputError):
    """Stored bytes are damaged, or come from a newer release."""


class NewerFormat(FormatError):
    """Stored bytes are intact, but only a newer release can read them."""


class Unavailable(RuntimeError):
    """Kafka did not answer in time. Trying again is safe."""


def suggest(wrong: str, choices: Collection[str]) -> str:
    """The end of a message about a name that is not among `choices`.

    Comparing two long names is slow, so only the few choices that share most three-letter runs with it are compared.
    """
    wrong, names = wrong[:_LONGEST_NAME].lower(), tuple(choices)
    own = _trigrams(wrong)
    differences = [(own ^ other).bit_count() for other in _trigrams_of_each(names)]
    shortlist = nsmallest(_SHORTLIST, range(len(names)), key=differences.__getitem__)
    similarities = {names[place]: _similarity(wrong, names[place][:_LONGEST_NAME].lower()) for place in shortlist}
    if max(similarities.values(), default=0) >= _LEAST_SIMILARITY:
        return f"did you mean {max(similarities, key=similarities.__getitem__)!r}?"
    shown = ", ".join(map(repr, names[:8]))
    return f"use one of {shown}{', …' if len(names) > 8 else ''}" if shown else "none is declared"


@lru_cache(maxsize=64)
def _trigrams_of_each(names: tuple[str, ...]) -> list[int]:
    return [_trigrams(name[:_LONGEST_NAME].lower()) for name in names]


def _trigrams(text: str) -> int:
    """The set of its runs of three characters, each hashed to one bit of an integer."""
    bits = run = 0
    for character in f"{text}\0\0":
        run = (run << 8 & 0xFFFF00) ^ ord(character)
        bits |= 1 << run % 1021
    return bits


def _similarity(first: str, second: str) -> float:
    """The share of their characters that are in their longest common subsequence, found a whole row at a time."""
    places: dict[str, int] = {}
    for place, character in enumerate(first):
        places[character] = places.get(character, 0) | 1 << place
    unmatched = everything = (1 << len(first)) - 1
    for character in second:
        matched = unmatched & places.get(character, 0)
        unmatched = ((unmatched + matched) | (unmatched - matched)) & everything
    return 2 * (len(first) - unmatched.bit_count()) / max(1, len(first) + len(second))
