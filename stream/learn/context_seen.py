"""Fits the counts of context values into a snapshot."""

from typing import TypeAlias

from stream.experiment.catalog import Catalog

Seen: TypeAlias = dict[str, dict[str, int]]  # trials, by key and value

_ROOM_BYTES = 760_000  # less the weights, so that with its names and counts a snapshot fits in one record
_LEAST_BYTES = 10_000


def renamed(seen: Seen, old: Catalog, new: Catalog) -> Seen:
    """From the names of one catalog's bins to those of another that has the same bins."""
    names = {
        one.name: dict(zip(one.values, other.values, strict=True))
        for one, other in zip(old.bins, new.bins, strict=True)
    }
    return seen | {key: {own.get(name, ""): n for name, n in seen.get(key, {}).items()} for key, own in names.items()}


def commonest(seen: Seen, weight_bytes: int) -> Seen:
    """As many values as there is room for beside weights of this size."""
    kept: Seen = {key: {} for key in seen}
    room = max(_ROOM_BYTES - weight_bytes, _LEAST_BYTES)
    for count, key, value in sorted(((n, k, v) for k, own in seen.items() for v, n in own.items()), reverse=True):
        if (room := room - len(value.encode()) - 12) < 0:
            break
        kept[key][value] = count
    return kept
