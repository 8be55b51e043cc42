"""Keeps the event reader in step with the experiments, and counts what it could not use."""

from collections.abc import Sequence

from stream.arrays import Codes, Flags, Ints
from stream.events.arrays import Conversions, Impressions
from stream.events.reader import Reader, Reading
from stream.events.schema import Schema
from stream.experiment.revisions import Definition
from stream.records.checkpoint import GroupState


class Intake:
    def __init__(self, state: GroupState) -> None:
        self._state = state
        self._schemas: dict[int, Schema] = {}
        self._since_ms: dict[int, int] = {}
        self._reader: Reader | None = None

    def define(self, number: int, definition: Definition, since_ms: int) -> None:
        known = self._schemas.get(number)
        if known is None or known.experiment is not definition.experiment:
            self._schemas[number], self._since_ms[number] = Schema(definition.experiment, definition.catalog), since_ms
            self._reader = None

    def drop(self, number: int) -> None:
        del self._schemas[number], self._since_ms[number]
        self._reader = None

    def impressions(self, records: Sequence[bytes | None], append_ms: Ints | None) -> tuple[Impressions, Reading]:
        batch, reading = self._current().impressions(records, append_ms)
        return batch, self._counted(reading)

    def conversions(self, records: Sequence[bytes | None], append_ms: Ints | None) -> tuple[Conversions, Reading]:
        batch, reading = self._current().conversions(records, append_ms)
        return batch, self._counted(reading)

    def lack_context(self, codes: Codes, numbers: Ints) -> Flags:
        return self._current().lack_context(codes, numbers)

    def _current(self) -> Reader:
        """Made again only when it is needed, however many commands have come."""
        if self._reader is None:
            self._reader = Reader(self._schemas, self._since_ms, self._state.exact_ids_until_ms)
        return self._reader

    def _counted(self, reading: Reading) -> Reading:
        rejected = self._state.rejected
        for error in reading.rejected.values():
            rejected[error.reason] = rejected.get(error.reason, 0) + 1
        self._state.foreign += reading.foreign
        return reading
