"""Impressions of experiments that belong to other groups, on a topic that is shared."""

from collections import Counter
from typing import Any

import msgspec

from stream.events.wire import Time
from stream.experiment.file import is_name

_MOST_NAMES = 2_000
_SLOW_RECORDS_FOR_A_REBUILD = 2_000
_SLOW_RECORDS_FOR_A_NAME = 100


class ForeignRows:
    """Row types that let the quick decoder skip the commonest other experiments.

    A new type, and the new decoder that it needs, cost as much as many records. So they are made only once enough
    records have gone the slow way, and a flood of names that never repeat makes none.
    """

    def __init__(self) -> None:
        self.types: dict[str, Any] = {}
        self._slow: Counter[str] = Counter()
        self._slow_total = 0

    def note(self, name: str) -> None:
        """An impression of this experiment was read the slow way."""
        name = name[:101]  # too long for a name either way
        self._slow[name] = self._slow.get(name, 0) + 1
        self._slow_total += 1

    def grow(self) -> bool:
        """Adds types if that is worth it by now, and says whether it did."""
        if self._slow_total < _SLOW_RECORDS_FOR_A_REBUILD:
            return False
        known = len(self.types)
        for name, count in self._slow.most_common(self._slow_total // _SLOW_RECORDS_FOR_A_NAME):
            if count > 1 and name not in self.types and len(self.types) < _MOST_NAMES and is_name(name):
                # The time shows how far the record's partition has come.
                fields: Any = [("time", Time)]
                self.types[name] = msgspec.defstruct("Foreign", fields, tag_field="experiment", tag=name, gc=False)
        self._slow, self._slow_total = Counter(), 0
        return len(self.types) > known
