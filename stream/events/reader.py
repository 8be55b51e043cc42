"""Reads batches of records into arrays. A record that cannot be used is set aside, never raised.

Nearly every record is read by one call of a decoder that was made for these experiments. One that this decoder refuses
is read again the slow way, which takes any allowed spelling and otherwise says what is wrong.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any, Union

import msgspec
import numpy as np

from stream.arrays import Flags, Hashes, Ints
from stream.events import wire
from stream.events.arrays import ANY_EXPERIMENT, VISITOR_SALT, Aliases, Conversions, Impressions
from stream.events.contexts import ContextReader
from stream.events.dropped import count_dropped
from stream.events.foreign import ForeignRows
from stream.events.ids import NO_ID, hash_as_spelled, hash_ids, short_hashes
from stream.events.outcomes import Heeding
from stream.events.packing import layout_codes, optional_column, snapshot_column, time_column
from stream.events.reading import NO_TIME, Reading, decode_all, suggest_variants
from stream.events.schema import Schema
from stream.events.wire import BadEvent, Conversion, Impression
from stream.experiment.arm import Arm, Outside
from stream.experiment.durations import format_duration

_FOREIGN = -1  # no experiment has this number


class _Header(msgspec.Struct):
    experiment: str
    time: Any = None
    alias: Any = None


class _Nothing(msgspec.Struct, tag_field="experiment", tag=""):
    """A second member for the union of rows. Without one, msgspec would take a record that names no experiment."""

    def __post_init__(self) -> None:
        raise ValueError("no experiment")


_HEADER = msgspec.json.Decoder(_Header)
_IMPRESSION = msgspec.json.Decoder(Impression)
_CONVERSION = msgspec.json.Decoder(Conversion)
_ARMS = {None: int(Arm.NONE)} | {arm.name.lower(): int(arm) for arm in (Arm.BANDIT, Arm.HOLDOUT, *Outside)}


class Reader:
    """For one set of experiments, by number.

    An impression that Kafka appended before its experiment's `since_ms` is foreign: it was sent before a reset.
    The first release hashed ids as they were spelled. So that its open windows can still convert, a conversion dated
    up to `exact_ids_until_ms` also gives that hash as a second key, if it differs.
    """

    def __init__(self, schemas: Mapping[int, Schema], since_ms: Mapping[int, int], exact_ids_until_ms: int = 0) -> None:
        self._schemas = dict(schemas)
        self._exact_ids_until_ms = exact_ids_until_ms
        self._numbers: dict[str | None, int] = {schema.experiment.name: number for number, schema in schemas.items()}
        self._numbers[None] = ANY_EXPERIMENT
        self._catalogs = {number: (schema.catalog, schema.experiment.context) for number, schema in schemas.items()}
        self._heeding = Heeding({number: schema.experiment for number, schema in schemas.items()})
        self.heeded_metrics = self._heeding.metrics
        self._foreign = ForeignRows()
        self._remake_decoder()
        self._width = max((len(schema.catalog.columns) for schema in schemas.values()), default=0)
        self._attributions = {schema.experiment.attribution for schema in schemas.values()}
        self.contexts = ContextReader({number: schema.keys for number, schema in schemas.items()}, self._width)
        self._has_propensities = any(schema.experiment.propensities for schema in schemas.values())

        # These tables are indexed by an experiment's number.
        count = max(schemas, default=0) + 1
        self._future_ms = np.zeros(count, np.int64)
        self._since_ms = np.array([since_ms.get(number, 0) for number in range(count)])
        self._by_visitor = np.zeros(count, np.bool_)
        self._slots = np.full((count, self._width + 1), -1)  # see `layout_codes`
        self.is_slot = np.zeros((count, self._width), np.bool_)
        for number, schema in schemas.items():
            self.is_slot[number, schema.slots] = True
            self._future_ms[number] = schema.experiment.future_ms
            self._by_visitor[number] = schema.experiment.attribution == "visitor"
            self._slots[number, : len(schema.slots)] = schema.slots
        self._future_ms[ANY_EXPERIMENT] = self._future_ms.max() if schemas else wire.MAX_TIME_MS

    def impressions(self, records: Sequence[bytes | None], append_ms: Ints | None) -> tuple[Impressions, Reading]:
        reading = Reading.of(records)
        if self._foreign.grow():
            self._remake_decoder()
        rows, places = decode_all(records, self._decode, self._read_impression_slowly, reading)
        rows, places, numbers = _without_foreign(rows, places, self._numbers_of(rows), reading)
        if reading.foreign:
            reading.foreign_ms = reading.time_ms[reading.time_ms != NO_TIME]
        time_ms, keep = self._times(rows, places, numbers, append_ms, reading)

        visitors, by_visitor = hash_ids([row.visitor for row in rows]), self._by_visitor[numbers]
        keys = visitors if by_visitor.all() else hash_ids([row.id for row in rows])
        np.copyto(keys, visitors, where=by_visitor)
        for index in np.flatnonzero(keep & (keys == NO_ID)).tolist():
            reading.reject(int(places[index]), wire.missing_key(self._schemas[int(numbers[index])].experiment, "id"))
        keep &= keys != NO_ID
        reading.time_ms[places[keep]] = time_ms[keep]
        if append_ms is not None and (earlier := keep & (append_ms[places] < self._since_ms[numbers])).any():
            reading.foreign += int(earlier.sum())
            keep &= ~earlier

        codes, contexts = layout_codes(rows, numbers, self._slots), [row.context for row in rows]
        readings = self.contexts.read(contexts, numbers, codes)
        lacking = np.flatnonzero(self.contexts.lacking(codes, numbers) & keep)
        if len(lacking := lacking[[contexts[at] is not None for at in lacking.tolist()]]):
            gaps = self.contexts.gaps([contexts[at] for at in lacking.tolist()], numbers[lacking], codes[lacking])
            reading.dropped_context = count_dropped(records, places[lacking], numbers[lacking], gaps, self._catalogs)
        suggest_variants(reading.rejected)
        columns: list[Any] = [
            keys ^ by_visitor * VISITOR_SALT,
            time_ms,
            codes,
            numbers,
            short_hashes(visitors),
            np.frombuffer(bytes([_ARMS[row.arm] for row in rows]), np.uint8),
            snapshot_column([row.snapshot for row in rows]),
            optional_column(
                [row.propensity for row in rows] if self._has_propensities else [], wire.as_propensity, np.float32
            ),
            readings,
        ]
        if not keep.all():
            columns = [None if column is None else column[keep] for column in columns]
            rows = list(compress(rows, keep.tolist()))
        reading.impressions = rows
        return Impressions(*columns), reading

    def conversions(self, records: Sequence[bytes | None], append_ms: Ints | None) -> tuple[Conversions, Reading]:
        reading = Reading.of(records)
        events, places = decode_all(records, _CONVERSION.decode, self._read_conversion_slowly, reading)
        if aliases := [index for index, event in enumerate(events) if event.alias is not None]:
            reading.aliases = self._aliases([events[index] for index in aliases], places[aliases], append_ms, reading)
            events, places = [event for event in events if event.alias is None], np.delete(places, aliases)
        numbers = np.array([self._numbers.get(event.experiment, _FOREIGN) for event in events], np.int64)
        events, places, numbers = _without_foreign(events, places, numbers, reading)
        time_ms, keep = self._times(events, places, numbers, append_ms, reading)
        reading.time_ms[places[keep]] = time_ms[keep]
        outcomes = self._heeding.read(events, numbers)
        reading.metrics, reading.unheeded = outcomes.names, int((keep & ~outcomes.heeded).sum())
        keep &= outcomes.heeded

        has_id = np.array([event.impression is not None for event in events], np.bool_)
        has_visitor = np.array([event.visitor is not None for event in events], np.bool_)
        has_any, prefers_visitor = has_id | has_visitor, self._by_visitor[numbers]
        has_key = np.where(numbers == ANY_EXPERIMENT, has_any, np.where(prefers_visitor, has_visitor, has_id))
        for index in np.flatnonzero(keep & ~has_key).tolist():
            experiment = self._schemas[int(numbers[index])].experiment if has_any[index] else None
            reading.reject(int(places[index]), wire.missing_key(experiment))
        keep &= has_key
        # One that lacks its value is a dead letter, but still converts the experiments that need none.
        lacking = keep & outcomes.needs_value & (outcomes.value is None or np.isnan(outcomes.value))
        for index in np.flatnonzero(lacking).tolist():
            experiment = self._heeding.valued[int(numbers[index]), events[index].metric or ""]
            reading.reject(int(places[index]), wire.invalid_value(events[index].value, experiment))

        # A record gives a row for each of its keys that some experiment attributes by, and always at least one.
        by_visitor = keep & has_visitor & (~has_id | ("visitor" in self._attributions))
        by_id = keep & has_id & (~by_visitor | ("impression" in self._attributions))
        with_id, with_visitor = np.flatnonzero(by_id), np.flatnonzero(by_visitor)
        ids = [events[index].impression for index in with_id.tolist()]
        visitors = [events[index].visitor for index in with_visitor.tolist()]
        keys, source = _keys(hash_ids, ids, visitors), np.concatenate([with_id, with_visitor])
        # Of two rows, the one that is counted has the key that the record's experiment uses.
        second_key = np.concatenate([(by_visitor & prefers_visitor)[with_id], (by_id & ~prefers_visitor)[with_visitor]])
        keyed_by_visitor = np.arange(len(keys)) >= len(ids)
        if (early := time_ms[source] <= self._exact_ids_until_ms).any():
            old_keys = _keys(hash_as_spelled, ids, visitors)
            again = early & (old_keys != keys)
            keys, source = np.concatenate([keys, old_keys[again]]), np.concatenate([source, source[again]])
            second_key = np.concatenate([second_key, np.ones(again.sum(), np.bool_)])
            keyed_by_visitor = np.concatenate([keyed_by_visitor, keyed_by_visitor[again]])
        metric, value, id = (None if column is None else column[source] for column in outcomes[:3])
        order = None if value is None and id is None else keyed_by_visitor & self._heeding.are_visitor_goals(metric)
        second_key |= lacking[source]
        return Conversions(keys, time_ms[source], numbers[source], second_key, metric, value, id, order), reading

    def _aliases(self, events: list[Conversion], places: Ints, append_ms: Ints | None, reading: Reading) -> Aliases:
        """An alias is about people, so it holds for every experiment, even if it names one."""
        time_ms, keep = self._times(events, places, np.full(len(events), ANY_EXPERIMENT), append_ms, reading)
        reading.time_ms[places[keep]] = time_ms[keep]
        visitors, aliases = hash_ids([event.visitor for event in events]), hash_ids([event.alias for event in events])
        for name, hashes in (("visitor", visitors), ("alias", aliases)):
            for place in places[keep & (hashes == NO_ID)].tolist():
                reading.reject(place, wire.missing_id(name))
            keep &= hashes != NO_ID
        return Aliases(visitors[keep] ^ VISITOR_SALT, aliases[keep] ^ VISITOR_SALT, time_ms[keep])

    def _remake_decoder(self) -> None:
        self._number_of_row = {schema.row: number for number, schema in self._schemas.items()}
        self._number_of_row |= dict.fromkeys(self._foreign.types.values(), _FOREIGN)
        self._decode = msgspec.json.Decoder(Union[_Nothing, *self._number_of_row]).decode

    def _numbers_of(self, rows: list[Any]) -> Ints:
        """Each experiment has its own type of row."""
        if len(self._number_of_row) == 1:
            return np.full(len(rows), min(self._number_of_row.values()))
        return np.fromiter(map(self._number_of_row.__getitem__, map(type, rows)), np.int64, len(rows))

    def _read_impression_slowly(self, text: bytes, place: int, reading: Reading) -> Any:
        """Its row, or None if it is foreign. Raises BadEvent."""
        header = wire.parse(text, _HEADER)
        if header.experiment in self._numbers:
            schema = self._schemas[self._numbers[header.experiment]]
            event = wire.parse(text, _IMPRESSION)
            event.check(schema.experiment, schema.catalog)
            return schema.row_of(event)
        self._foreign.note(header.experiment)
        reading.foreign += 1
        with suppress(ValueError, msgspec.ValidationError):
            reading.time_ms[place] = wire.epoch_ms(msgspec.convert(header.time, wire.Time))
        return None

    def _read_conversion_slowly(self, text: bytes, place: int, reading: Reading) -> Conversion | None:
        """Raises BadEvent. A bad one that names another group's experiment is that group's dead letter alone."""
        try:
            return wire.parse(text, _CONVERSION)
        except BadEvent:
            with suppress(BadEvent):
                header = wire.parse(text, _HEADER)
                if header.experiment and header.experiment not in self._numbers and header.alias is None:
                    reading.foreign += 1
                    return None
            raise

    def _times(
        self, rows: Sequence[Any], places: Ints, numbers: Ints, append_ms: Ints | None, reading: Reading
    ) -> tuple[Ints, Flags]:
        """Each row's time and whether it is usable. Rejects the others."""
        time_ms, keep = time_column(rows)
        for index in np.flatnonzero(~keep).tolist():
            try:
                wire.epoch_ms(rows[index].time)
            except BadEvent as error:
                reading.reject(int(places[index]), error)
        if append_ms is not None:
            ahead_ms = time_ms - append_ms[places]
            if (future := ahead_ms > self._future_ms[numbers]).any():
                keep &= ~future
                for place, ms in zip(places[future].tolist(), ahead_ms[future].tolist(), strict=True):
                    message = f"time: {format_duration(ms)} in the future; check the producer's clock"
                    reading.reject(place, BadEvent("future_time", message))
        return time_ms, keep


def _without_foreign(rows: list[Any], places: Ints, numbers: Ints, reading: Reading) -> tuple[list[Any], Ints, Ints]:
    """Counts other experiments' rows and leaves them out. Their times still show how far a partition has come."""
    foreign = numbers == _FOREIGN
    if not foreign.any():
        return rows, places, numbers
    time_ms, plausible = time_column(list(compress(rows, foreign.tolist())))
    reading.time_ms[places[foreign][plausible]] = time_ms[plausible]
    reading.foreign += len(time_ms)
    return list(compress(rows, (~foreign).tolist())), places[~foreign], numbers[~foreign]


def _keys(hash_each: Callable[[list[Any]], Hashes], ids: list[Any], visitors: list[Any]) -> Hashes:
    return np.concatenate([hash_each(ids), hash_each(visitors) ^ VISITOR_SALT])
