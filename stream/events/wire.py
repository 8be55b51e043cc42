"""The two events as JSON, and what makes one unusable."""

import math
from datetime import datetime
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import msgspec

from stream.errors import InputError, suggest
from stream.experiment.catalog import Catalog, context_text
from stream.experiment.file import Experiment
from stream.experiment.spans import MAX_TIME_MS as MAX_TIME_MS
from stream.experiment.spans import MIN_TIME_MS as MIN_TIME_MS

MAX_ID_LENGTH = 512

Id: TypeAlias = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_ID_LENGTH)] | int
Visitor: TypeAlias = Annotated[str, msgspec.Meta(max_length=MAX_ID_LENGTH)] | int | None  # "" is no visitor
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
]

T = TypeVar("T")


class BadEvent(InputError):
    """The message names the field and the cause, and never an id or a visitor."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason: Reason = reason


class Impression(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A layout was shown."""

    id: Id
    experiment: str
    time: Time | None = None  # required on the topic; HTTP and the client fill in the present
    layout: dict[str, str | int | None]
    visitor: Visitor = None
    context: dict[str, Any] | None = None
    arm: Literal["bandit", "holdout"] | None = None

    def check(self, experiment: Experiment, catalog: Catalog) -> None:
        """Raises BadEvent unless the experiment can learn from it. Retired names are still valid."""
        epoch_ms(self.time)
        if experiment.attribution == "visitor" and self.visitor in (None, ""):
            raise BadEvent("missing_key", f"visitor: missing, and {experiment.name!r} attributes by visitor")
        for column in catalog.columns:
            variant = context_text(self.layout.get(column.name)) if column.is_slot else None
            if variant is None and column.required:
                raise BadEvent("missing_slot", f"layout.{column.name}: missing; give a variant for every slot")
            if variant is not None and variant not in column.values:
                hint = suggest(variant, column.values)
                raise BadEvent("unknown_variant", f"layout.{column.name}: unknown variant {variant[:60]!r}; {hint}")


class Conversion(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A visitor did what the page is for."""

    impression: Visitor = None
    visitor: Visitor = None
    experiment: str | None = None
    time: Time | None = None  # as for an impression

    def __post_init__(self) -> None:
        # Some languages write an unset field as "".
        self.impression = None if self.impression == "" else self.impression
        self.visitor = None if self.visitor == "" else self.visitor
        self.experiment = self.experiment or None

    def check(self, experiment: Experiment | None = None) -> None:
        """Raises BadEvent if it could match nothing. Pass the experiment that it names, if any."""
        epoch_ms(self.time)
        has = {"impression": self.impression is not None, "visitor": self.visitor is not None}
        if not any(has.values()):
            raise BadEvent("missing_key", "impression: missing; a conversion names an impression or a visitor")
        if experiment is not None and not has[experiment.attribution]:
            key = experiment.attribution
            raise BadEvent("missing_key", f"{key}: missing, and {experiment.name!r} attributes by {key}")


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
    return time.timestamp() * 1000 + 0.0005  # half a microsecond, lest rounding drop it a millisecond


def unframed(record: bytes | str | None) -> bytes:
    """The JSON in a record, without Schema Registry's zero byte and schema id. Raises BadEvent."""
    if record is None:
        raise BadEvent("tombstone", "the record is a tombstone: it has no value")
    if not isinstance(record, bytes):
        record = record.encode(errors="replace") if isinstance(record, str) else bytes(record)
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
        cause = str(error) if isinstance(error, msgspec.DecodeError) else "it is not UTF-8"
        raise BadEvent("not_json", f"not JSON ({cause}); Avro and Protobuf are not read") from None


_NO_OFFSET = "time: has no UTC offset; end it with Z or an offset such as +02:00"
_NOT_A_TIME = "time: not RFC 3339 with an offset, nor a number of epoch milliseconds"
_BINARY = "Schema Registry framing around Avro or Protobuf; send JSON"
