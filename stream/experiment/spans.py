"""Spans of time, as people write them and as sets. A span includes its start and not its end."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import TypeAlias

from stream.errors import InputError

Span: TypeAlias = tuple[int, int]  # epoch milliseconds
Time: TypeAlias = datetime | float | str

# 1973 to 5138. Seconds fall below this range and microseconds above it.
MIN_TIME_MS, MAX_TIME_MS = 10**11, 10**14

_SPELLING = "write it as 2027-01-31T14:00:00Z, with Z or an offset such as +02:00, or in epoch milliseconds"


def parse_span(start: Time, end: Time) -> Span:
    span = parse_time(start, "--from"), parse_time(end, "--to")
    if span[0] >= span[1]:
        raise InputError("--to: must be later than --from")
    return span


def format_time(time_ms: int) -> str:
    moment = datetime.fromtimestamp(time_ms // 1000, UTC).strftime("%Y-%m-%dT%H:%M:%S")
    return f"{moment}.{time_ms % 1000:03}Z" if time_ms % 1000 else f"{moment}Z"


def spoken_time(text: str) -> str:
    """RFC 3339 as people read it. A period's label stays as it is."""
    try:
        moment = datetime.strptime(text, "%Y-%m-%dT%H:%M:%S%z")
    except ValueError:
        return text
    return f"{moment.day} {moment:%b %Y, %H:%M} UTC"


def format_second(time_ms: int) -> str:
    return format_time(time_ms // 1000 * 1000)


def format_span(start_ms: int, end_ms: int) -> str:
    if end_ms >= MAX_TIME_MS:
        return f"since {format_time(start_ms)}"
    if start_ms < MIN_TIME_MS:
        return f"before {format_time(end_ms)}"
    return f"from {format_time(start_ms)} to {format_time(end_ms)}"


def union(spans: Iterable[Span]) -> list[Span]:
    """In order, with no two touching."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined


def without(spans: Iterable[Span], cuts: Iterable[Span]) -> list[Span]:
    """What is left of each span once the cuts are taken out."""
    left = list(spans)
    for cut in cuts:
        left = [part for span in left for part in _outside(span, cut)]
    return left


def _outside(span: Span, cut: Span) -> Iterator[Span]:
    for start, end in ((span[0], min(span[1], cut[0])), (max(span[0], cut[1]), span[1])):
        if start < end:
            yield start, end


def parse_time(time: Time, place: str) -> int:
    shown = f"{place}: {str(time)[:60]!r}"
    if isinstance(time, str):
        text = time.strip().upper().replace(" UTC", "Z")
        try:
            time = int(text) if text.isdecimal() else datetime.fromisoformat(text)
        except ValueError:
            raise InputError(f"{shown} is not a time; {_SPELLING}") from None
    if isinstance(time, datetime):
        if time.utcoffset() is None:  # a guess at the zone would leave out the wrong hours
            raise InputError(f"{shown} has no UTC offset; {_SPELLING}")
        time = round(time.timestamp() * 1000)
    if not MIN_TIME_MS <= time < MAX_TIME_MS:
        raise InputError(f"{shown} is not a plausible time; {_SPELLING}")
    return int(time)
