"""Decodes a batch of records, and keeps account of those that are set aside."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from stream.arrays import Ints
from stream.events import wire
from stream.events.arrays import Aliases
from stream.events.dropped import DroppedContext
from stream.events.wire import BadEvent, UnknownVariant

NO_TIME = -1
_SUGGESTIONS = 3  # at each end of a batch
_FAULTS = (ValueError, TypeError, RecursionError, msgspec.DecodeError)


@dataclass
class Reading:
    """What became of a batch's records, by their place in it."""

    time_ms: Ints  # NO_TIME for a record whose time cannot be trusted
    rejected: dict[int, BadEvent]
    foreign: int = 0
    foreign_ms: Ints | None = None  # the times of the impressions of experiments that the group does not have
    # About how often each (experiment number, key, value) was dropped. The value is None if the key is not declared.
    dropped_context: DroppedContext = field(default_factory=Counter)
    metrics: Counter[str] = field(default_factory=Counter)  # conversions by the metric that they name
    unheeded: int = 0  # conversions of a metric that their experiments do not name
    aliases: Aliases | None = None  # the usable ones among records of the conversions topic
    impressions: list[Any] = field(default_factory=list)  # as they were decoded, for each row of the batch

    def ids(self, rows: Ints) -> tuple[list[Any], list[str]]:
        """The visitors and the ids of these rows of the batch, as they were sent."""
        events = [self.impressions[row] for row in rows.tolist()]
        return [event.visitor for event in events], [f"{event.id}" for event in events]

    @classmethod
    def of(cls, records: Sequence[object]) -> "Reading":
        return cls(np.full(len(records), NO_TIME), {})

    def reject(self, place: int, error: BadEvent) -> None:
        """Keeps the error without the frames and the earlier error that it was raised from."""
        error.__traceback__ = error.__context__ = None
        self.rejected[place] = error


def decode_all(
    records: Sequence[Any],
    decode: Callable[[bytes], Any],
    read_slowly: Callable[[bytes, int, Reading], Any],
    reading: Reading,
) -> tuple[list[Any], Ints]:
    """The usable rows and their places. Runs of ordinary records are decoded with no Python in between."""
    rows: list[Any] = []
    dropped: list[int] = []
    remaining: Iterator[Any] = iter(records)
    unframing = False
    while len(rows) + len(dropped) < len(records):
        try:
            rows.extend(map(decode, remaining))  # keeps what came before a failure
            continue
        except _FAULTS:
            place = len(rows) + len(dropped)
        if not unframing and records[place] and records[place][0] == 0:  # then the rest are likely framed too
            unframing, remaining = True, map(wire.unframed, records[place:])
            continue
        try:
            row = read_slowly(wire.unframed(records[place]), place, reading)
        except BadEvent as error:
            reading.reject(place, error)
            row = None
        if row is None:
            dropped.append(place)
        else:
            rows.append(row)
    return rows, np.delete(np.arange(len(records)), dropped)


def suggest_variants(rejected: dict[int, BadEvent]) -> None:
    """Adds "did you mean" for the first and the last few wrong names. `dead-letters` shows the last."""
    unknown = [(place, error) for place, error in rejected.items() if isinstance(error, UnknownVariant)]
    suggested: dict[tuple[int, str], BadEvent] = {}
    for order, most in ((unknown[::-1], _SUGGESTIONS), (unknown, 2 * _SUGGESTIONS)):
        for place, error in order:
            name = (id(error.column), error.variant)
            if name not in suggested and len(suggested) < most:
                suggested[name] = error.with_suggestion()
            rejected[place] = suggested.get(name, error)
