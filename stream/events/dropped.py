"""Names the context that impressions carry and their experiment cannot use, so that someone can correct it.

The quick decoder skips undeclared keys, so finding them means parsing a record again. To keep that cheap, each row
gets a 16-bit "gap" as it is read: 0 if its context is usable or absent, and otherwise a hash of what is wrong with its
declared keys. Rows with the same gap form a group, and only a sample of each group is parsed again.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, TypeAlias
from zlib import crc32

import msgspec
import numpy as np

from stream.arrays import Array, Codes, Ints
from stream.events import wire
from stream.experiment.catalog import Catalog
from stream.experiment.readings import context_text

DroppedContext: TypeAlias = Counter[tuple[int, str, str | None]]

HIDDEN = "(not shown)"
_MOST_CHARACTERS = 40
_MOST_KEYS = 8  # undeclared keys named for one record
_MOST_GROUPS = 32  # in one batch
_SAMPLES = 16  # records parsed again in one batch, shared among its groups
_ONE_MORE_SAMPLE_PER = 1_000  # rows of a group
_KEY_MISSING = 0x8000  # the bit of a gap that says so

# Only what looks like a label is shown: a short number, or words that may end in two digits, such as "iOS 17".
_LABEL = re.compile(r"-?\d{1,3}(\.\d{1,2})?|\d{0,2}[^\W\d_]{1,16}([ _-][^\W\d_]{1,16}){0,5}( ?\d{1,2})?")
_KEY = re.compile(r"[$_ ]?[^\W\d_]{1,24}\d{0,2}([ ._-][^\W\d_]{1,24}\d{0,2}){0,7} ?")
_METRIC = re.compile(r"(?!(.*\d){5})[\w $.:/-]{1,60}")  # an event's name; an id has more digits


class _Context(msgspec.Struct):
    id: Any = None
    visitor: Any = None
    context: dict[str, Any] = {}


_CONTEXT = msgspec.json.Decoder(_Context)


def shown(value: object) -> str:
    """A dropped value as it may be stored and printed: never one that could be a person's id or address."""
    text = (context_text(value) or "").strip()
    return text[:_MOST_CHARACTERS] if _LABEL.fullmatch(text) else HIDDEN


def shown_metric(metric: str) -> str:
    """As `shown`. Outer spaces are kept, since they may be why it is not heeded."""
    return metric if not metric or _METRIC.fullmatch(metric) else HIDDEN


def is_missing(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def undeclared_keys(context: Mapping[str, object], catalog: Catalog) -> list[str]:
    """The first few, since one of them may be a misspelling of a missing key."""
    keys = (key for key in context if key not in catalog.context_columns and isinstance(key, str))
    return [key[:_MOST_CHARACTERS] for key in islice(filter(_KEY.fullmatch, islice(keys, 100)), _MOST_KEYS)]


@lru_cache(maxsize=4096, typed=True)
def fault_of(column: int, value: object) -> int:
    """16 bits, never 0, that say why the key in this column cannot use this value."""
    missing = is_missing(value)
    return missing * _KEY_MISSING | 1 + crc32(b"" if missing else shown(value).encode(), 1 + column) % (
        _KEY_MISSING - 1
    )


def gaps_of(faults: Array) -> Codes:
    """From the fault of each declared key (a row) in each context (a column), which is 0 if there is none."""
    total, missing = faults.sum(axis=0), faults.max(axis=0, initial=0) & _KEY_MISSING
    gaps: Codes = ((missing | 1 + total % (_KEY_MISSING - 1)) * (total > 0)).astype(np.uint16)
    return gaps


def count_dropped(
    records: Sequence[Any],
    places: Ints,
    numbers: Ints,
    gaps: Codes,
    catalogs: Mapping[int, tuple[Catalog, Mapping[str, object]]],
) -> DroppedContext:
    """For the rows at these places, none of whose gaps is 0. `catalogs` also has the keys declared today."""
    dropped: DroppedContext = Counter()
    labels = numbers << 16 | gaps
    groups, sizes = np.unique(labels, return_counts=True)
    # If there are too many, those that lack a key come first, and then the largest.
    groups = groups[np.lexsort((-sizes, groups & _KEY_MISSING == 0))][:_MOST_GROUPS]
    for group in groups.tolist():
        number, members = group >> 16, places[labels == group]
        if group & _KEY_MISSING:
            samples = _sample(records, members, max(1, _SAMPLES // len(groups)))
        else:
            samples = [(int(members[0]), len(members))]
        for place, weight in samples:
            for key, value in _dropped_from(records[place], *catalogs[number]):
                dropped[number, key, value] += weight
    return dropped


def _sample(records: Sequence[Any], places: Ints, size: int) -> list[tuple[int, int]]:
    """Some of these places, each with the number of rows that it stands for.

    The longest record is always among them, since it is the likeliest to have a key that the others lack.
    """
    lengths = [len(records[place]) for place in places.tolist()]
    longest = lengths.index(max(lengths))
    rest = np.delete(places, longest)
    step = 1 + len(rest) // (size + len(rest) // _ONE_MORE_SAMPLE_PER)
    spread = [(int(rest[at]), min(step, len(rest) - at)) for at in range(0, len(rest), step)]
    return [(int(places[longest]), 1), *spread]


def _dropped_from(record: Any, catalog: Catalog, declared: Mapping[str, object]) -> Iterator[tuple[str, str | None]]:
    try:
        event = wire.parse(wire.unframed(record), _CONTEXT)
    except wire.BadEvent:  # in a part that the quick decoder skipped
        return
    lacks_key = False
    for key in declared:
        if is_missing(value := event.context.get(key)):
            lacks_key = True
        elif not catalog.context_columns[key].code_of(value):
            yield key, HIDDEN if value in (event.id, event.visitor) and isinstance(value, str) else shown(value)
    if lacks_key:
        yield from ((key, None) for key in undeclared_keys(event.context, catalog))
