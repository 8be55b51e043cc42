"""What `ingest` tells the learner about records that gave no event. Notes travel among the events, and count once."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Literal, TypeAlias

import msgspec

PAST_ORDERS_MS = 63 * 86_400_000  # the join remembers no order for longer


class Rejection(msgspec.Struct, tag_field="note", tag="rejection", omit_defaults=True):
    """Ingest has written a dead letter. The health checks need to know, since it may have been a purchase."""

    time_ms: int  # the record's own time if that could be read, and otherwise its Kafka timestamp
    kind: Literal["impressions", "conversions", "aliases"] | None = None  # None if no rule could read it
    experiment: str | None = None
    metric: str | None = None


class PastOrder(msgspec.Struct, tag_field="note", tag="past_order"):
    """A conversion from before the start. It converts nothing, but its refund must not be charged to a later trial."""

    event: msgspec.Raw


Note: TypeAlias = Rejection | PastOrder

_NOTE = msgspec.json.Decoder(Note)


def read_notes(values: Iterable[bytes | None]) -> list[Note]:
    """Leaves out whatever is not one."""
    notes: list[Note] = []
    for value in values:
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            notes.append(_NOTE.decode(value or b""))
    return notes
