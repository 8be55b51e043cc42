"""What the analysis process sends back about one experiment."""

import msgspec

from stream.analysis.result import Report, Timeline


class ServedValue(msgspec.Struct, frozen=True):
    value: str | None  # or a range of numbers; None for visitors who lack the key
    traffic: float | None  # its share of the recent trials; None while there are too few of those
    layout: dict[str, str]  # the variant that is chosen most often in each slot
    shares: dict[str, float]  # by slot, how often that is


class ServedKey(msgspec.Struct, frozen=True):
    key: str
    differs: list[str]  # the slots in which its values get clearly different variants
    values: list[ServedValue]  # the commonest, then the others together


class Findings(msgspec.Struct, frozen=True):
    report: Report
    traffic: Timeline | None  # of all settled trials, also those that the report leaves out
    served: list[ServedKey]  # the keys that make most difference come first; empty while layouts are pinned


class StillReading(msgspec.Struct, frozen=True):
    """The trials are still being read. Ask again."""

    share: float


class Failure(msgspec.Struct, frozen=True):
    message: str
