"""Reads batches of records into arrays. A record that cannot be used is set aside, never raised.

Nearly every record is read by one call of a decoder that was made for these experiments. One that this decoder refuses
is read again the slow way, which takes any allowed spelling and otherwise says what is wrong.
"""

import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import reduce
from itertools import compress
from operator import iadd
from typing import Any, Union

import msgspec
import numpy as np
from msgspec.structs import astuple

from stream.arrays import Array, Codes, Flags, Hashes, Ints
from stream.events import wire
from stream.events.arrays import ANY_EXPERIMENT, VISITOR_SALT, Aliases, Conversions, Impressions
from stream.events.contexts import ContextReader
from stream.events.dropped import DroppedContext, count_dropped
from stream.events.foreign import ForeignRows
from stream.events.ids import NO_ID, hash_as_spelled, hash_ids, short_hashes
from stream.events.outcomes import Heeding
from stream.events.schema import Schema
from stream.events.wire import BadEvent, Conversion, Impression, UnknownVariant
from stream.experiment.arm import Arm, Outside
from stream.experiment.durations import format_duration
from stream.jit import kernel

NO_TIME = -1
_FOREIGN = -1  # no experiment has this number
_SUGGESTIONS = 3  # at each end of a batch


class _Header(msgspec.Struct):
    experiment: str
    time: Any = None


class _Nothing(msgspec.Struct, tag_field="experiment", tag=""):
    """A second member for the union of rows. Without one, msgspec would take a record that names no experiment."""

    def __post_init__(self) -> None:
        raise ValueError("no experiment")


_HEADER = msgspec.json.Decoder(_Header)
_IMPRESSION = msgspec.json.Decoder(Impression)
_CONVERSION = msgspec.json.Decoder(Conversion)
_ARMS = {None: int(Arm.NONE)} | {arm.name.lower(): int(arm) for arm in (Arm.BANDIT, Arm.HOLDOUT, *Outside)}
_FAULTS = (ValueError, TypeError, RecursionError, msgspec.DecodeError)


@dataclass
class Reading:
    """What became of a batch's records, by their place in it."""

    time_ms: Ints  # NO_TIME for a record whose time cannot be trusted
    rejected: dict[int, BadEvent]
    foreign: int = 0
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
        self._slots = np.full((count, self._width + 1), -1)  # see `_scatter`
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
        rows, places = _decode_all(records, self._decode, self._read_impression_slowly, reading)
        rows, places, numbers = _without_foreign(rows, places, self._numbers_of(rows), reading)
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

        codes, contexts = self._layout_codes(rows, numbers), [row.context for row in rows]
        readings = self.contexts.read(contexts, numbers, codes)
        lacking = np.flatnonzero(self.contexts.lacking(codes, numbers) & keep)
        if len(lacking := lacking[[contexts[at] is not None for at in lacking.tolist()]]):
            gaps = self.contexts.gaps([contexts[at] for at in lacking.tolist()], numbers[lacking], codes[lacking])
            reading.dropped_context = count_dropped(records, places[lacking], numbers[lacking], gaps, self._catalogs)
        _suggest_variants(reading.rejected)
        columns: list[Any] = [
            keys ^ by_visitor * VISITOR_SALT,
            time_ms,
            codes,
            numbers,
            short_hashes(visitors),
            np.frombuffer(bytes([_ARMS[row.arm] for row in rows]), np.uint8),
            _snapshots([row.snapshot for row in rows]),
            _optional(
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
        events, places = _decode_all(records, _CONVERSION.decode, _read_conversion_slowly, reading)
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

    def _times(
        self, rows: Sequence[Any], places: Ints, numbers: Ints, append_ms: Ints | None, reading: Reading
    ) -> tuple[Ints, Flags]:
        """Each row's time and whether it is usable. Rejects the others."""
        time_ms, keep = _epoch_ms(rows)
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

    def _layout_codes(self, rows: Sequence[Any], numbers: Ints) -> Codes:
        codes = np.zeros((len(rows), self._width), np.uint16)
        characters: list[str] = reduce(iadd, map(astuple, [row.layout for row in rows]), [])
        _scatter(_flatten(characters), numbers, self._slots, codes)
        return codes


def _decode_all(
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


def _read_conversion_slowly(text: bytes, place: int, reading: Reading) -> Conversion:
    return wire.parse(text, _CONVERSION)


def _without_foreign(rows: list[Any], places: Ints, numbers: Ints, reading: Reading) -> tuple[list[Any], Ints, Ints]:
    """Counts other experiments' rows and leaves them out. Their times still show how far a partition has come."""
    foreign = numbers == _FOREIGN
    if not foreign.any():
        return rows, places, numbers
    time_ms, plausible = _epoch_ms(list(compress(rows, foreign.tolist())))
    reading.time_ms[places[foreign][plausible]] = time_ms[plausible]
    reading.foreign += len(time_ms)
    return list(compress(rows, (~foreign).tolist())), places[~foreign], numbers[~foreign]


def _suggest_variants(rejected: dict[int, BadEvent]) -> None:
    """Adds "did you mean" for the first and the last few wrong names. `dead-letters` shows the last."""
    unknown = [(place, error) for place, error in rejected.items() if isinstance(error, UnknownVariant)]
    suggested: dict[tuple[int, str], BadEvent] = {}
    for order, most in ((unknown[::-1], _SUGGESTIONS), (unknown, 2 * _SUGGESTIONS)):
        for place, error in order:
            name = (id(error.column), error.variant)
            if name not in suggested and len(suggested) < most:
                suggested[name] = error.with_suggestion()
            rejected[place] = suggested.get(name, error)


def _keys(hash_each: Callable[[list[Any]], Hashes], ids: list[Any], visitors: list[Any]) -> Hashes:
    return np.concatenate([hash_each(ids), hash_each(visitors) ^ VISITOR_SALT])


def _snapshots(given: list[Any]) -> Array | None:
    if given and given[0] is not None:
        with suppress(struct.error):
            if (column := _packed(given, "I")).min() > 1:  # a 1 may have been JSON's true
                return column
    return _optional(given, wire.as_snapshot, np.uint32)


def _packed(numbers: list[Any], code: str) -> Array:
    """Three times as quick as `np.array`. Raises struct.error unless each is a number that fits."""
    return np.frombuffer(bytearray(struct.pack(f"{len(numbers)}{code}", *numbers)), code)


def _optional(given: list[Any], usable: Callable[[Any], float | None], dtype: type) -> Array | None:
    """A column with 0 for each value that is not usable, or None if none is."""
    if given.count(None) == len(given):
        return None
    column: Array = np.array([usable(value) or 0 for value in given], dtype)
    return column if column.any() else None


def _epoch_ms(rows: Sequence[Any]) -> tuple[Ints, Flags]:
    """Each row's time, and whether it is plausible."""
    given = [row.time for row in rows]
    try:
        times = _packed(given, "d")
    except struct.error:
        times = _packed([wire.datetime_ms(time) if type(time) is datetime else time or 0 for time in given], "d")
    plausible = (times >= wire.MIN_TIME_MS) & (times < wire.MAX_TIME_MS)
    return np.where(plausible, times, 0).astype(np.int64), plausible


def _flatten(codes: Iterable[str]) -> Array:
    return np.frombuffer("".join(codes).encode("utf-16-le", "surrogatepass"), "<u2")


@kernel
def _scatter(flat: Codes, numbers: Ints, columns: Ints, codes: Codes) -> None:
    """`flat` has the rows' codes end to end. `columns[number]` says where that experiment's go, and ends with -1."""
    at = 0
    for row in range(len(numbers)):
        place = 0
        while columns[numbers[row], place] >= 0:
            codes[row, columns[numbers[row], place]] = flat[at]
            at += 1
            place += 1
