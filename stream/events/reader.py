"""Reads batches of records into arrays. A record that cannot be used is set aside, never raised."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from operator import attrgetter
from typing import Any, Union

import msgspec
import numpy as np
from msgspec.structs import astuple

from stream.arrays import Array, Codes, Flags, Ints
from stream.events import wire
from stream.events.arrays import ANY_EXPERIMENT, VISITOR_SALT, Conversions, Impressions
from stream.events.ids import NO_ID, hash_as_spelled, hash_ids
from stream.events.schema import Schema, foreign_row
from stream.events.wire import BadEvent, Conversion, Impression
from stream.experiment.arm import Arm
from stream.experiment.durations import format_duration
from stream.experiment.file import is_name
from stream.jit import kernel

NO_TIME = -1
_FOREIGN = 0  # no experiment has this number
_MOST_FOREIGN = 2_000


class _Header(msgspec.Struct):
    experiment: str
    time: Any = None


class _Nothing(msgspec.Struct, tag_field="experiment", tag=""):
    """Keeps the rows a union when there is one experiment: msgspec requires the tag only of unions."""

    def __post_init__(self) -> None:
        raise ValueError("no experiment")


_HEADER = msgspec.json.Decoder(_Header)
_IMPRESSION = msgspec.json.Decoder(Impression)
_CONVERSION = msgspec.json.Decoder(Conversion)
_ARMS = {None: int(Arm.NONE), "bandit": int(Arm.BANDIT), "holdout": int(Arm.HOLDOUT)}


@dataclass
class Reading:
    """What became of a batch's records, by their place in it."""

    time_ms: Ints  # NO_TIME for a record whose time cannot be trusted
    rejected: dict[int, BadEvent]
    foreign: int = 0
    # About how often each (experiment number, key, value) was dropped. The value is None if the key is not declared.
    dropped_context: Counter[tuple[int, str, str | None]] = field(default_factory=Counter)

    @classmethod
    def of(cls, records: Sequence[object]) -> "Reading":
        return cls(np.full(len(records), NO_TIME), {})

    def pass_over(self, place: int, time: object) -> None:
        """Another experiment's record still shows how far its partition has come."""
        self.foreign += 1
        try:
            self.time_ms[place] = wire.epoch_ms(msgspec.convert(time, wire.Time))
        except ValueError:
            return


class Reader:
    """For one set of experiments, by number. An impression appended before `since_ms` is another experiment's."""

    def __init__(self, schemas: Mapping[int, Schema], since_ms: Mapping[int, int], exact_ids_until_ms: int = 0) -> None:
        self._exact_ids_until_ms = exact_ids_until_ms
        self._schemas = dict(schemas)
        self._numbers = {schema.experiment.name: number for number, schema in schemas.items()}
        self._context_codes = {schema.row: schema.context_codes for schema in schemas.values()}
        self._foreign: set[str] = set()  # other experiments that have been met, and are now skipped quickly
        self._remake_decoder()
        self._width = max((len(schema.catalog.columns) for schema in schemas.values()), default=0)
        self._attributions = {schema.experiment.attribution for schema in schemas.values()}
        count = max(schemas, default=0) + 1
        self._future_ms = np.zeros(count, np.int64)
        self._since_ms = np.array([since_ms.get(number, 0) for number in range(count)])
        self._by_visitor = np.zeros(count, np.bool_)
        self._slots, self._context = np.full((2, count, self._width + 1), -1)
        self._declared = np.zeros((self._width, count), np.bool_)
        for number, schema in schemas.items():
            for column in schema.context:
                self._declared[column, number] = schema.catalog.columns[column].name in schema.experiment.context
            self._future_ms[number] = schema.experiment.future_ms
            self._by_visitor[number] = schema.experiment.attribution == "visitor"
            self._slots[number, : len(schema.slots)] = schema.slots
            self._context[number, : len(schema.context)] = schema.context
        self._future_ms[ANY_EXPERIMENT] = self._future_ms.max() if schemas else wire.MAX_TIME_MS

    def impressions(self, records: Sequence[bytes | None], append_ms: Ints | None) -> tuple[Impressions, Reading]:
        reading = Reading.of(records)
        rows, places, numbers = self._own_rows(records, reading)
        time_ms, keep = self._times(rows, places, numbers, append_ms, reading)

        visitors = hash_ids([row.visitor for row in rows])
        anonymous = visitors == NO_ID
        by_visitor = self._by_visitor[numbers]
        for index in np.flatnonzero(by_visitor & anonymous & keep):
            keep[index] = False
            self._read_odd_impression(records[places[index]], int(places[index]), reading)
        keys = visitors ^ VISITOR_SALT
        if not by_visitor.all():
            keys = np.where(by_visitor, keys, hash_ids([row.id for row in rows]))

        short = np.where(anonymous, 0, (visitors >> np.uint64(32)) | np.uint64(1)).astype(np.uint32)
        arms = np.frombuffer(bytes([_ARMS[row.arm] for row in rows]), np.uint8)
        columns = (keys, time_ms, self._codes(rows, numbers), numbers, short, arms)
        reading.time_ms[places[keep]] = time_ms[keep]
        if append_ms is not None and (earlier := keep & (append_ms[places] < self._since_ms[numbers])).any():
            reading.foreign += int(earlier.sum())
            keep &= ~earlier
        return Impressions(*(columns if keep.all() else (column[keep] for column in columns))), reading

    def conversions(self, records: Sequence[bytes | None], append_ms: Ints | None) -> tuple[Conversions, Reading]:
        reading = Reading.of(records)
        events, places = _decode_all(records, self._decode_conversion, self._read_odd_conversion, reading)
        numbers = np.array([self._numbers.get(event.experiment, ANY_EXPERIMENT) for event in events], np.int64)
        time_ms, keep = self._times(events, places, numbers, append_ms, reading)
        reading.time_ms[places[keep]] = time_ms[keep]

        has_id = np.array([event.impression is not None for event in events], np.bool_)
        has_visitor = np.array([event.visitor is not None for event in events], np.bool_)
        by_visitor = keep & has_visitor & (~has_id | ("visitor" in self._attributions))
        by_id = keep & has_id & (~by_visitor | ("impression" in self._attributions))
        first, second = np.flatnonzero(by_id), np.flatnonzero(by_visitor)
        ids = hash_ids([events[index].impression for index in first.tolist()])
        visitors = hash_ids([events[index].visitor for index in second.tolist()]) ^ VISITOR_SALT
        # A record with both keys is counted under the one that its experiment uses.
        prefers_visitor = self._by_visitor[numbers]
        second_key = np.concatenate([(by_visitor & prefers_visitor)[first], (by_id & ~prefers_visitor)[second]])
        both = np.concatenate([first, second])
        keys = np.concatenate([ids, visitors])
        if (time_ms[both] <= self._exact_ids_until_ms).any():
            old_ids = hash_as_spelled([events[index].impression for index in first.tolist()])
            old_visitors = hash_as_spelled([events[index].visitor for index in second.tolist()]) ^ VISITOR_SALT
            old = np.concatenate([old_ids, old_visitors])
            again = (old != keys) & (time_ms[both] <= self._exact_ids_until_ms)
            keys, both = np.concatenate([keys, old[again]]), np.concatenate([both, both[again]])
            second_key = np.concatenate([second_key, again[again]])
        return Conversions(keys, time_ms[both], numbers[both], second_key), reading

    def lack_context(self, codes: Codes, numbers: Ints) -> Flags:
        """Which rows have no usable value for a context key that their experiment declares."""
        lacking = np.zeros(len(codes), np.bool_)
        for column in np.flatnonzero(self._declared.any(axis=1)):
            lacking |= (codes[:, column] == 0) & self._declared[column].take(numbers)
        return lacking

    def _remake_decoder(self) -> None:
        self._number_of_row = {schema.row: number for number, schema in self._schemas.items()}
        self._number_of_row |= dict.fromkeys(map(foreign_row, self._foreign), _FOREIGN)
        self._decode = msgspec.json.Decoder(Union[_Nothing, *self._number_of_row]).decode

    def _own_rows(self, records: Sequence[bytes | None], reading: Reading) -> tuple[list[Any], Ints, Ints]:
        """The usable impressions of these experiments, their places and their experiments' numbers."""
        if len(self._number_of_row) < len(self._schemas) + len(self._foreign):
            self._remake_decoder()
        rows, places = _decode_all(records, self._decode, self._read_odd_impression, reading)
        if len(self._number_of_row) == 1:
            numbers = np.full(len(rows), min(self._number_of_row.values()))
        else:
            numbers = np.fromiter(map(self._number_of_row.__getitem__, map(type, rows)), np.int64, len(rows))
        if (foreign := numbers == _FOREIGN).any():
            time_ms, plausible = _epoch_ms(list(compress(rows, foreign.tolist())))
            reading.time_ms[places[foreign][plausible]] = time_ms[plausible]
            reading.foreign += len(time_ms)
            return list(compress(rows, (~foreign).tolist())), places[~foreign], numbers[~foreign]
        return rows, places, numbers

    def _decode_conversion(self, record: bytes) -> Conversion:
        event = _CONVERSION.decode(record)
        if event.time is None or event.experiment is not None or not (event.impression or event.visitor):
            event.check(None if event.experiment is None else self._schemas[self._numbers[event.experiment]].experiment)
        return event

    def _read_odd_conversion(self, record: bytes | None, place: int, reading: Reading) -> Conversion | None:
        try:
            event = wire.parse(text := wire.unframed(record), _CONVERSION)
            if event.experiment is None or event.experiment in self._numbers:
                return self._decode_conversion(text)
            reading.pass_over(place, event.time)
        except BadEvent as error:
            reading.rejected[place] = error.with_traceback(None)
        return None

    def _read_odd_impression(self, record: bytes | None, place: int, reading: Reading) -> Any:
        try:
            text = wire.unframed(record)
            header = wire.parse(text, _HEADER)
            if header.experiment in self._numbers:
                schema = self._schemas[self._numbers[header.experiment]]
                event = wire.parse(text, _IMPRESSION)
                event.check(schema.experiment, schema.catalog)
                return schema.row_of(event)
            reading.pass_over(place, header.time)
            if len(self._foreign) < _MOST_FOREIGN and is_name(header.experiment):
                self._foreign.add(header.experiment)
        except BadEvent as error:
            reading.rejected[place] = error.with_traceback(None)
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
                reading.rejected[int(places[index])] = error.with_traceback(None)
        if append_ms is not None:
            ahead_ms = time_ms - append_ms[places]
            for index in np.flatnonzero(ahead_ms > self._future_ms[numbers]).tolist():
                keep[index] = False
                message = f"time: {format_duration(ahead_ms[index])} in the future; check the producer's clock"
                reading.rejected[int(places[index])] = BadEvent("future_time", message)
        return time_ms, keep

    def _codes(self, rows: Sequence[Any], numbers: Ints) -> Codes:
        codes = np.zeros((len(rows), self._width), np.uint16)
        layouts = map("".join, map(astuple, map(attrgetter("layout"), rows)))
        _scatter(_flatten(layouts), numbers, self._slots, codes)
        if (self._context[:, 0] >= 0).any():
            read = self._context_codes
            contexts = [read[type(row)](*astuple(row.context) if row.context else ()) for row in rows]
            _scatter(_flatten(contexts), numbers, self._context, codes)
        return codes


_FAULTS = (ValueError, TypeError, KeyError, RecursionError, msgspec.DecodeError)


def _decode_all(
    records: Sequence[Any],
    decode: Callable[[bytes], Any],
    read_odd: Callable[[bytes | None, int, Reading], Any],
    reading: Reading,
) -> tuple[list[Any], Ints]:
    """The usable rows and their places. Runs of ordinary records are decoded with no Python in between."""
    rows: list[Any] = []
    dropped: list[int] = []
    remaining: Iterator[Any] = iter(records)
    unframing = False
    while (place := len(rows) + len(dropped)) < len(records):
        try:
            rows.extend(map(decode, remaining))  # keeps what came before a failure
            continue
        except _FAULTS:
            place = len(rows) + len(dropped)
        if not unframing and records[place] and records[place][0] == 0:  # then the rest are likely framed too
            unframing, remaining = True, map(wire.unframed, records[place:])
        elif (row := read_odd(records[place], place, reading)) is None:
            dropped.append(place)
        else:
            rows.append(row)
    return rows, np.delete(np.arange(len(records)), dropped)


def _epoch_ms(rows: Sequence[Any]) -> tuple[Ints, Flags]:
    """Each row's time, and whether it is plausible."""
    given = [time if type(time := row.time) is float else wire.datetime_ms(time) for row in rows]
    times = np.fromiter(given, np.float64, len(rows))
    plausible = (times >= wire.MIN_TIME_MS) & (times < wire.MAX_TIME_MS)
    return np.where(plausible, times, 0).astype(np.int64), plausible


def _flatten(codes: Iterable[str]) -> Array:
    return np.frombuffer("".join(codes).encode("utf-16-le", "surrogatepass"), "<u2")


@kernel
def _scatter(flat: Codes, numbers: Ints, columns: Ints, codes: Codes) -> None:
    at = 0
    for row in range(len(numbers)):
        place = 0
        while columns[numbers[row], place] >= 0:
            codes[row, columns[numbers[row], place]] = flat[at]
            at += 1
            place += 1
