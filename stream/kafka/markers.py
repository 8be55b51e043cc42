"""What `ingest` tells the learner, among the events themselves.

Ingest writes everything to the first partition of an input topic, so the learner reads it in the order of writing.

- Each event's key says which source record it came from, so that the learner can skip what is written again after a
  crash. Transactions would do that too, but sending a consumer's offsets with one can hang for good.
- A note stands in for an event, and is skipped in the same way if it is written again (see events/notes.py).
- A progress marker says how far a source has been read. It is written only once Kafka has all the events that it
  covers, so the learner has read those by the time it reads the marker.
- A retirement says that nothing more is to be expected from a source.
"""

from typing import Annotated, NamedTuple, TypeAlias

import msgspec

KEY_PREFIX = b"mvt-ingest/"
MARKER_KEY = KEY_PREFIX + b"marker"
NOTE_SUFFIX = b"/note"  # after an event's key
EVENTS_PER_RECORD = 1_000
MAX_PARTITIONS = 2_000  # of one source

_Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
_Name: TypeAlias = Annotated[str, msgspec.Meta(max_length=500)]


class Position(msgspec.Struct, array_like=True):
    """In one partition of a source."""

    partition: _Count
    start: _Count  # the offset at which this reader began
    offset: _Count  # the next to read
    time_ms: _Count = 0  # all that the partition had by then has been read; 0 until that is known of some time
    truncated: bool = False  # the partition ended before the stored offset, so later offsets are being used again


class ProgressMarker(msgspec.Struct, tag_field="marker", tag="progress"):
    source: _Name  # a topic
    group: _Name  # the consumer group that reads it
    topic_id: _Name
    edition: _Name  # changes with the rules, after which a record that is read again may give other events
    partitions: Annotated[int, msgspec.Meta(ge=1, le=MAX_PARTITIONS)]
    positions: list[Position]  # of the partitions that the writer reads


class Retirement(msgspec.Struct, tag_field="marker", tag="retirement"):
    source: _Name
    ends: list[_Count] | None = None  # each partition's end offset, if known. Records before those may be unread
    complete: bool = False  # whatever is unread does not matter
    by: _Name = ""
    reason: _Name = ""
    group: _Name | None = None  # None for every group that reads it


Marker: TypeAlias = ProgressMarker | Retirement

_MARKER = msgspec.json.Decoder(Marker)


class EventKey(NamedTuple):
    """Says which source record an event came from."""

    stream: bytes  # an edition and a source partition
    previous: int  # the sequence number of the event that its writer sent before it
    sequence: int


def stream_of(edition: str, partition: int) -> bytes:
    return b"%b%b/%d" % (KEY_PREFIX, edition.encode(), partition)


def sequence_of(offset: int, number: int = 0) -> int:
    """For a source record's event of this number. Sequence numbers rise with the offset."""
    return offset * EVENTS_PER_RECORD + number


def event_key(stream: bytes, previous: int, sequence: int) -> bytes:
    return b"%b/%d/%d" % (stream, previous, sequence)


def read_event_key(key: bytes) -> EventKey | None:
    """None unless `event_key` could have made it."""
    try:
        stream, previous, sequence = key.removesuffix(NOTE_SUFFIX).rsplit(b"/", 2)
        parts = EventKey(stream, int(previous), int(sequence))
    except ValueError:
        return None
    return parts if parts.sequence < 2**63 else None


def read_marker(value: bytes | None) -> Marker | None:
    """None for what is not one."""
    try:
        marker: Marker = _MARKER.decode(value or b"")
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return marker
