"""Where every record went."""

import msgspec


class Counts(msgspec.Struct, kw_only=True):
    """Each record read is in exactly one of the first four sections."""

    # An experiment's impressions
    open: int = 0
    converted: int = 0
    unconverted: int = 0
    duplicate: int = 0  # copies and reloads that belong to another's trial
    late: int = 0
    unknown: int = 0  # left out, because conversions were lost, stopped or came too late
    off: int = 0  # shown the control, during a pause or beyond the share; with their copies, however late
    forced: int = 0  # the same for those whose caller chose the layout

    # Conversions, over all of a learner's experiments
    waiting: int = 0
    matched: int = 0
    unmatched: int = 0
    late_conversions: int = 0
    duplicate_conversions: int = 0  # copies of one that has an id or a value
    unheeded: int = 0  # of a metric that their experiments do not name

    # Aliases, over all of a learner's experiments
    aliases: int = 0  # that linked two ids, or renewed their link
    duplicate_aliases: int = 0  # said again within a week
    refused_aliases: int = 0  # would have merged a crowd, or too old

    # Records of either topic, over all of a learner's experiments
    rejected: int = 0
    foreign: int = 0

    # Remarks on an experiment's impressions that are counted above, and rows that came from tables
    open_converted: int = 0
    capped: int = 0  # settled, but beyond their visitor's daily weight
    ignored: int = 0  # settled or imported, but in a span that `ignore` leaves out
    without_context: int = 0
    imported: int = 0
    value: float = 0.0  # of the goal, over the converted and unconverted trials that are not ignored

    @property
    def trials(self) -> int:
        """Open and settled."""
        return self.open + self.converted + self.unconverted + self.unknown

    @property
    def has_outcomes(self) -> bool:
        """Whether the serving model has had anything to tell layouts apart by."""
        return bool(self.converted or self.open_converted or self.imported or self.value)

    @property
    def tallied(self) -> int:
        """How many impressions the tallies of 0.1.0 held."""
        return self.converted + self.unconverted - self.capped + self.imported


class CappedValues(msgspec.Struct, frozen=True):
    """What was done to the amounts of a goal with a value, so that a few of them do not decide the experiment."""

    orders: int = 0  # that count for less than their amount; a row of a table is one
    cap: float | None = None  # the most that one order counts for, above or below zero; None before the first
    rescaled: int = 0  # orders that came in another unit than most, such as cents, and were converted
