"""A rule of the sources file: which records it takes, and the event that it makes of one."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import tzinfo
from decimal import Decimal
from typing import Any, Literal, NamedTuple, TypeAlias

from stream.events.ids import canonical
from stream.events.notes import Rejection
from stream.events.wire import MAX_ID_LENGTH, BadEvent, as_propensity, as_snapshot
from stream.ingest import values
from stream.ingest.paths import Path, lookup, spell_path

Kind: TypeAlias = Literal["impressions", "conversions", "aliases"]
Conditions: TypeAlias = Mapping[Path, frozenset[str]]  # the values that each path may have, as `values.as_text`

FIELDS: dict[Kind, tuple[str, ...]] = {
    "impressions": ("id", "experiment", "time", "layout", "visitor", "context", "arm", "snapshot", "propensity"),
    "conversions": ("impression", "visitor", "experiment", "time", "metric", "value", "id"),
    "aliases": ("visitor", "alias", "time"),
}
TABLES = ("layout", "context")  # one path may give the whole table, or "layout.title" one of its entries
_IDS = ("id", "impression", "visitor", "alias")
_MAX_ENTRIES = 200


class Field(NamedTuple):
    """Where one field of an event comes from."""

    name: str
    paths: tuple[Path, ...]
    constant: object  # used if no path has a value
    is_missing: Callable[[object], bool]

    @classmethod
    def of(cls, name: str, paths: tuple[Path, ...], constant: object) -> "Field":
        # A variant may well be called "none", which as an id would be a placeholder.
        blank = values.is_unset if name in (*_IDS, "time") else values.is_blank if name == "value" else _is_empty
        return cls(name, paths, constant, blank)

    def find(self, record: object) -> Any:
        for path in self.paths:
            if (value := lookup(record, path)) is not None and not self.is_missing(value):
                return value
        return self.constant

    def describe(self) -> str:
        return " or ".join(map(spell_path, self.paths))


@dataclass(frozen=True)
class Rule:
    name: str  # such as "conversions[2]", the file's second of that kind
    kind: Kind
    topic: str
    format: str
    when: Conditions
    unless: Conditions
    fields: Mapping[str, Field]
    factor: Decimal
    time_unit: str
    time_zone: tzinfo | None

    def accepts(self, texts: Mapping[Path, str | None]) -> bool:
        """Takes the record's value at each path of the conditions."""
        return all(texts[path] in allowed for path, allowed in self.when.items()) and not any(
            texts[path] in refused for path, refused in self.unless.items()
        )

    def has_both_ids(self, record: object) -> bool:
        """For an alias. Most records of a visitor who has not logged in lack one, and that is no fault."""
        return self.fields["visitor"].find(record) is not None and self.fields["alias"].find(record) is not None

    def missing(self, record: object) -> Iterator[Field]:
        return (field for field in self.fields.values() if field.find(record) is None)

    def time_ms(self, record: object, kafka_ms: int) -> int:
        """Raises BadEvent. `kafka_ms` is the record's timestamp, for a rule that has no path to a time."""
        if "time" not in self.fields:
            return values.read_time(kafka_ms, "ms", None)
        if (found := self.fields["time"].find(record)) is None:
            raise self._lacks("time")
        return values.read_time(found, self.time_unit, self.time_zone)

    def event(self, record: object, time_ms: int) -> dict[str, Any] | None:
        """None if there is nothing to tell. Raises BadEvent."""
        event: dict[str, Any] = {"time": time_ms}
        for name, field in self.fields.items():
            if name != "time" and (found := field.find(record)) is not None:
                table, _, key = name.partition(".")
                if key:
                    event.setdefault(table, {})[key] = values.read_text(found, name)
                elif name in TABLES:
                    event[name] = _read_table(found, name) | event.get(name, {})
                else:
                    event[name] = self._read(name, found)
        if self.kind == "aliases":
            return event if canonical(event.get("visitor", "")) != canonical(event.get("alias", "")) else None
        self._check_complete(event)
        # The learner would take a refund of nothing for an order of nothing, which converts.
        return None if self.factor < 0 and event["value"] == 0 else event

    def rejection(self, record: object, time_ms: int) -> Rejection:
        """Says whom a record that this rule cannot use was meant for, as far as can be told."""
        found = (self.fields[name].find(record) if name in self.fields else None for name in ("experiment", "metric"))
        experiment, metric = (text and text[:MAX_ID_LENGTH] for text in map(values.as_text, found))
        return Rejection(time_ms, self.kind, experiment, metric)

    def _read(self, name: str, found: object) -> object:
        if name == "value":
            return values.read_amount(found, self.factor)
        if name in ("snapshot", "propensity"):
            return as_snapshot(found) if name == "snapshot" else as_propensity(found)
        return values.read_text(found, name)

    def _check_complete(self, event: Mapping[str, object]) -> None:
        # Without its metric or experiment, a conversion would count for others than were meant.
        for name in ("id", "experiment", "layout") if self.kind == "impressions" else ("metric", "experiment", "value"):
            if name not in event and (name in self.fields or name == "layout"):
                raise self._lacks(name)
        if self.kind == "conversions" and not event.keys() & {"visitor", "impression"}:
            raise self._lacks("visitor" if "visitor" in self.fields else "impression")

    def _lacks(self, name: str) -> BadEvent:
        paths = " or ".join(each.describe() for each in self.fields.values() if each.name.partition(".")[0] == name)
        message = f"{name}: the record has nothing at {paths}"
        if name in ("time", "value"):
            return BadEvent("invalid_time" if name == "time" else "invalid_value", message)
        return BadEvent("missing_key" if name in _IDS else "invalid_field", message)


def _is_empty(value: object) -> bool:
    return value == ""


def _read_table(found: object, name: str) -> dict[str, str]:
    """Its plain values. Tables and lists within it are left behind."""
    if not isinstance(found, Mapping) or len(found) > _MAX_ENTRIES:
        raise BadEvent("invalid_field", f"{name}: not an object of up to {_MAX_ENTRIES} keys")
    return {str(key): text for key, value in found.items() if (text := values.as_text(value)) is not None}
