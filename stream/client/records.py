"""From a caller's events to records that the learner will accept."""

import json
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

import msgspec
import numpy as np

from stream.decide.contexts import Context
from stream.decide.decision import Decision
from stream.decide.policy import Policy
from stream.errors import InputError, UnknownExperiment
from stream.events import wire
from stream.events.dropped import is_missing, shown, undeclared_keys
from stream.events.wire import MAX_EVENT_BYTES, Alias, AnyEvent, Conversion, Impression, UnknownVariant
from stream.experiment.columns import Column
from stream.experiment.durations import format_duration
from stream.experiment.file import MAX_NAME
from stream.experiment.goal import NO_METRIC
from stream.experiment.readings import as_number, as_text, hash_text, text_reading
from stream.records.snapshot import Snapshot

T = TypeVar("T")
Event = TypeVar("Event", Impression, Conversion, Alias)


def _plain(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{type(value).__name__} is not a JSON type")


_encode = msgspec.json.Encoder(enc_hook=_plain, decimal_format="number").encode
_DECODERS: dict[type, Any] = {kind: msgspec.json.Decoder(kind) for kind in (Impression, Conversion, Alias)}


def _json(fields: object) -> bytes:
    try:
        return _encode(fields)
    except UnicodeEncodeError:  # half a surrogate pair, which only the standard library writes as an escape
        return json.dumps(msgspec.to_builtins(fields, enc_hook=_plain)).encode()


def parsed(kind: type[Event], fields: object) -> Event:
    """Goes by way of JSON, so that Python and HTTP callers meet the same rules."""
    try:
        text = _json(fields)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the event cannot be written as JSON: {error}") from None
    event: Event = wire.parse(text, _DECODERS[kind])
    return event


def impression_of(decision: Decision, snapshot: Snapshot, visitor: object, context: Context | None) -> Impression:
    # Only the id and the visitor come from the caller unchecked.
    fields = {"id": decision.id, "experiment": snapshot.experiment.name, "layout": {}, "visitor": visitor}
    event = parsed(Impression, fields)
    event.layout = cast(dict[str, Any], decision.layout)
    event.context = (_recorded_context(context, snapshot) or None) if context else None
    event.arm, event.snapshot, event.propensity = decision.arm, decision.snapshot, decision.propensity
    return event


def decision_record(decision: Decision, snapshot: Snapshot, visitor: object, context: Context | None) -> bytes:
    """The impression that `record` sends. Raises InputError. Its layout needs no check."""
    event = impression_of(decision, snapshot, visitor, context)
    if event.visitor is None and snapshot.experiment.attribution == "visitor":
        raise wire.missing_key(snapshot.experiment)
    event.time = time.time_ns() // 1_000_000
    return _encoded(event)


def _recorded_context(context: Context, snapshot: Snapshot) -> dict[str, str | float | None]:
    """The declared values that the decision used, and just enough of the rest for `status` to name what was dropped.

    A caller's context may hold personal data, so the values of undeclared keys are never sent.
    """
    columns = snapshot.catalog.context_columns
    kept = {
        key: _recorded_value(value, columns[key])
        for key in snapshot.experiment.context
        if not is_missing(value := context.get(key))
    }
    if len(kept) < len(snapshot.experiment.context):
        return dict.fromkeys(undeclared_keys(context, snapshot.catalog)) | kept
    return kept


def _recorded_value(value: object, column: Column) -> str | float | None:
    if column.kind == "number":
        return shown(value) if math.isnan(number := as_number(value)) else number
    if column.kind == "text":  # a long one goes as its hash, which is all that the learner would keep
        text = as_text(value)
        return text if len(text) <= MAX_NAME and text.isprintable() else hash_text(text_reading(text))
    return column.values[code - 1] if (code := column.code_of(value)) else shown(value)


def record_of(event: AnyEvent, snapshot: Snapshot | None, policies: Mapping[str, Policy]) -> bytes:
    """Dates an event that has no time. `snapshot` is that of the experiment it names. Raises InputError."""
    now_ms = time.time_ns() // 1_000_000
    if isinstance(event, Conversion) and event.value is not None and event.time is None and event.id is None:
        event.id = os.urandom(16).hex()  # or two equal orders that are dated in one millisecond would be copies
    event.time = time_ms = now_ms if event.time is None else wire.epoch_ms(event.time)
    if isinstance(event, Alias):
        event.check()
    elif isinstance(event, Conversion):
        event.check(snapshot.experiment if snapshot else None)
        _check_value(event, [snapshot] if snapshot else (policy.snapshot for policy in policies.values()))
    elif snapshot is not None:
        try:
            event.check(snapshot.experiment, snapshot.catalog)
        except UnknownVariant as error:
            raise error.with_suggestion() from None
    if time_ms > now_ms:
        _check_ahead(time_ms - now_ms, [snapshot] if snapshot else [policy.snapshot for policy in policies.values()])
    return _encoded(event)


def _encoded(event: AnyEvent) -> bytes:
    if len(record := _encode(event)) > MAX_EVENT_BYTES:
        raise InputError(f"the event takes {len(record):,} bytes; keep to {MAX_EVENT_BYTES:,}")
    return record


def each(events: Iterable[T], convert: Callable[[T], bytes]) -> list[bytes]:
    """The records of a list. An error names the place of the event at fault."""
    records: list[bytes] = []
    try:
        records.extend(map(convert, events))
    except InputError as error:
        kind = UnknownExperiment if isinstance(error, UnknownExperiment) else InputError
        raise kind(f"[{len(records)}].{error}") from None
    return records


def _check_value(event: Conversion, snapshots: Iterable[Snapshot]) -> None:
    """Refuses it only if no experiment could use it as it is."""
    if math.isnan(wire.as_value(event.value)):
        metric, needing = event.metric or NO_METRIC, None
        for experiment in (snapshot.experiment for snapshot in snapshots):
            if metric == experiment.goal.metric and experiment.goal.value:
                needing = experiment
            elif metric == experiment.goal.metric or metric in experiment.other_metrics:
                return
        if needing:
            raise wire.invalid_value(event.value, needing)


def _check_ahead(ahead_ms: int, snapshots: list[Snapshot]) -> None:
    if snapshots and all(ahead_ms > snapshot.experiment.future_ms for snapshot in snapshots):
        raise InputError(f"time: {format_duration(ahead_ms)} in the future; check the sender's clock")
