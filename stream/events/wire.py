"""The events as JSON, and what makes one unusable."""

import math
import re
from datetime import datetime
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import msgspec

from stream.errors import InputError, suggest
from stream.events.ids import PLACEHOLDERS
from stream.experiment.arm import ArmName
from stream.experiment.catalog import Catalog
from stream.experiment.columns import Column
from stream.experiment.file import Experiment
from stream.experiment.spans import MAX_TIME_MS as MAX_TIME_MS
from stream.experiment.spans import MIN_TIME_MS as MIN_TIME_MS

MAX_ID_LENGTH = 512
MAX_VALUE = 1e15
MAX_EVENT_BYTES = 131_072  # of one that we write

Id: TypeAlias = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_ID_LENGTH)] | int
Visitor: TypeAlias = Annotated[str, msgspec.Meta(max_length=MAX_ID_LENGTH)] | int | None  # a placeholder is none
Time: TypeAlias = float | Annotated[datetime, msgspec.Meta(tz=True)]
Reason: TypeAlias = Literal[
    "tombstone",
    "not_json",
    "invalid_field",
    "invalid_time",
    "future_time",
    "unknown_variant",
    "missing_slot",
    "missing_key",
    "invalid_value",
]
IngestReason: TypeAlias = Literal["wrong_format", "too_large"]

T = TypeVar("T")


class BadEvent(InputError):
    """The message names the field and the cause, and never an id or a visitor."""

    def __init__(self, reason: Reason | IngestReason, message: str) -> None:
        self.args = (message,)
        self.reason: Reason | IngestReason = reason


class UnknownVariant(BadEvent):
    """Its message suggests no other name, since finding one costs as much as reading hundreds of events."""

    def __init__(self, column: Column, variant: str) -> None:
        self.column, self.variant = column, variant
        self._cause = f"layout.{column.name}: unknown variant {variant[:60]!r}"
        super().__init__("unknown_variant", f"{self._cause}; correct the name, or apply it")

    def with_suggestion(self) -> BadEvent:
        return BadEvent(self.reason, f"{self._cause}; {suggest(self.variant, self.column.values)}")


class Impression(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A layout was shown."""

    id: Id
    experiment: str
    time: Time | None = None  # required on the topic; HTTP and the client fill in the present
    layout: dict[str, str | int | None]
    visitor: Visitor = None
    context: dict[str, Any] | None = None
    arm: ArmName | None = None
    # These two take any content, because a producer may have had fields of its own by these names.
    snapshot: Annotated[Any, msgspec.Meta(description="The decision's `snapshot`. Anything else is ignored.")] = None
    propensity: Annotated[Any, msgspec.Meta(description="The decision's `propensity`. Anything else is ignored.")] = (
        None
    )

    def __post_init__(self) -> None:
        self.visitor = None if self.visitor in PLACEHOLDERS else self.visitor
        if self.snapshot is not None or self.propensity is not None:
            self.snapshot, self.propensity = as_snapshot(self.snapshot), as_propensity(self.propensity)

    def check(self, experiment: Experiment, catalog: Catalog) -> None:
        """Raises BadEvent unless the experiment can learn from it. Retired names are still valid."""
        epoch_ms(self.time)
        if self.visitor is None if experiment.attribution == "visitor" else self.id in PLACEHOLDERS:
            raise missing_key(experiment, "id")
        for column in catalog.columns:
            variant = self.layout.get(column.name) if column.is_slot else None
            if variant is None:
                if column.required:
                    raise BadEvent("missing_slot", f"layout.{column.name}: missing; give a variant for every slot")
            elif f"{variant}" not in column.codes:
                raise UnknownVariant(column, str(variant))


class Conversion(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A visitor did something: what the page is for, or the `metric` that it names."""

    impression: Visitor = None
    visitor: Visitor = None
    experiment: str | None = None
    time: Time | None = None  # as for an impression
    # These take any content, because a producer may have had fields of its own by these names.
    metric: Annotated[Any, msgspec.Meta(description="Its name, such as `purchase`.")] = None
    value: Annotated[Any, msgspec.Meta(description="A number. Below zero, it is a refund.")] = None
    id: Annotated[Any, msgspec.Meta(description="Such as the order's. Copies of an id count once.")] = None
    alias: Annotated[Visitor, msgspec.Meta(description="With this, the record is an `Alias` and no conversion.")] = None

    def __post_init__(self) -> None:
        self.impression = None if self.impression in PLACEHOLDERS else self.impression
        self.visitor = None if self.visitor in PLACEHOLDERS else self.visitor
        self.experiment = self.experiment or None  # some languages write an unset field as ""
        if self.metric is not None and type(self.metric) is not str:
            self.metric = msgspec.json.encode(self.metric).decode()

    def check(self, experiment: Experiment | None = None) -> None:
        """Raises BadEvent if it could match nothing. Pass the experiment that it names, if any."""
        epoch_ms(self.time)
        if self.impression is None and self.visitor is None:
            raise missing_key(None)
        if experiment is not None and getattr(self, experiment.attribution) is None:
            raise missing_key(experiment)


class Alias(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Two visitor ids are one person, such as a user's id and the anonymous one from before they logged in."""

    visitor: Visitor
    alias: Visitor
    time: Time | None = None  # as for an impression

    def check(self) -> None:
        """Raises BadEvent unless it has two real ids."""
        epoch_ms(self.time)
        for field, id in (("visitor", self.visitor), ("alias", self.alias)):
            if id is None or id in PLACEHOLDERS:
                raise missing_id(field)


AnyEvent: TypeAlias = Impression | Conversion | Alias


def missing_id(field: str) -> BadEvent:
    return BadEvent("missing_key", f"{field}: {_NO_KEY}; an alias joins two real visitor ids")


def missing_key(experiment: Experiment | None, id_field: str = "impression") -> BadEvent:
    """For an event without the key that `experiment` attributes by, or with None, for a conversion with no key."""
    if experiment is None:
        return BadEvent("missing_key", f"impression: {_NO_KEY}; a conversion names an impression or a visitor")
    by = experiment.attribution
    field = "visitor" if by == "visitor" else id_field
    return BadEvent("missing_key", f"{field}: {_NO_KEY}, and {experiment.name!r} attributes by {by}")


def as_value(value: object) -> float:
    """NaN unless it is a number that can be summed."""
    return value if (type(value) is float or type(value) is int) and abs(value) <= MAX_VALUE else math.nan


def invalid_value(value: object, experiment: Experiment) -> BadEvent:
    if value is None:
        cause = "missing"
    elif type(value) in (int, float) or value in _NOT_FINITE:
        cause = f"not finite, or beyond {MAX_VALUE:g}"
    else:
        cause = "text, not a number" if isinstance(value, str) else "not a number"
    return BadEvent("invalid_value", f"value: {cause}, and the goal of {experiment.name!r} needs one, such as 59.9")


def as_snapshot(value: object) -> int | None:
    """None unless it could be a snapshot's number. OpenFeature's metadata makes a float of it in some languages."""
    if (type(value) is int or (type(value) is float and value.is_integer())) and 0 < value < 2**32:
        return int(value)
    return None


def as_propensity(value: object) -> float | None:
    """None unless it is a chance that 32 bits can hold."""
    return value if (type(value) is float or type(value) is int) and 1e-37 < value <= 1 else None


def epoch_ms(time: float | datetime | None) -> int:
    """Raises BadEvent unless this is a plausible time."""
    if time is None:
        raise BadEvent("invalid_time", "time: missing; give RFC 3339 with an offset, or epoch milliseconds")
    if isinstance(time, datetime):
        if time.tzinfo is None:
            raise BadEvent("invalid_time", _NO_OFFSET)
        if not MIN_TIME_MS <= (ms := datetime_ms(time)) < MAX_TIME_MS:
            raise BadEvent("invalid_time", f"time: the year {time.year} is not plausible")
        return math.floor(ms)
    if not MIN_TIME_MS <= time < MAX_TIME_MS:
        unit = "seconds" if time < MIN_TIME_MS else "microseconds" if time < 10**17 else "nanoseconds"
        raise BadEvent("invalid_time", f"time: looks like epoch {unit}; send epoch milliseconds")
    return math.floor(time)


def datetime_ms(time: datetime) -> float:
    return time.timestamp() * 1000 + 0.0005  # half a microsecond, so that rounding never loses a millisecond


def unframed(record: bytes | str | None) -> bytes:
    """The JSON in a record, without Schema Registry's zero byte and schema id. Raises BadEvent."""
    if record is None:
        raise BadEvent("tombstone", "the record is a tombstone: it has no value")
    if not isinstance(record, bytes):
        record = record.encode(errors="backslashreplace") if isinstance(record, str) else bytes(record)
    if record[:1] != b"\0":
        return record.removeprefix(b"\xef\xbb\xbf")
    if (text := record[5:]).lstrip()[:1] != b"{":
        raise BadEvent("not_json", _BINARY)
    return text


def parse(text: bytes, decoder: "msgspec.json.Decoder[T]") -> T:
    """Raises BadEvent, whatever is wrong with the text."""
    try:
        return decoder.decode(text)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at `$.")
        if place == "time`":
            raise BadEvent("invalid_time", _NO_OFFSET if "timezone" in cause else _NOT_A_TIME) from None
        raise BadEvent("invalid_field", (f"{place[:-1]}: {cause}" if place else cause)[:200]) from None
    except RecursionError:
        raise BadEvent("not_json", "the JSON is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if b"\\u" in text and (mended := _ESCAPES.sub(_spell_out_surrogate, text)) != text:
            return parse(mended, decoder)
        if (b"NaN" in text or b"Infinity" in text) and (mended := _BARE_VALUE.sub(rb'\1"\2"', text)) != text:
            return parse(mended, decoder)
        cause = str(error) if isinstance(error, msgspec.DecodeError) else "it is not UTF-8"
        raise BadEvent("not_json", f"not JSON ({cause}); `mvt-stream ingest` reads other formats") from None


def _spell_out_surrogate(escape: re.Match[bytes]) -> bytes:
    """JavaScript leaves half a surrogate pair when it cuts text in an emoji. That is JSON, but msgspec refuses it.

    The half is read as the six characters of its escape, so that texts that differ stay different.
    """
    return b"\\" + escape[0].lower() if escape["lone"] else escape[0]


# An escaped backslash, a whole surrogate pair, or half of one.
_ESCAPES = re.compile(
    rb"\\(?:\\|u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|(?P<lone>u(?i:d[89a-f][0-9a-f]{2})))"
)
# Python's json writes these bare, which is not JSON. Read as text, they are refused only where a value is needed.
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_BARE_VALUE = re.compile(rb'("value"\s*:\s*)(NaN|-?Infinity)')
_NO_KEY = "missing or a placeholder"
_NO_OFFSET = "time: has no UTC offset; end it with Z or an offset such as +02:00"
_NOT_A_TIME = "time: not RFC 3339 with an offset, nor a number of epoch milliseconds"
_BINARY = "Schema Registry framing around Avro or Protobuf; send JSON, or read it with `mvt-stream ingest`"
