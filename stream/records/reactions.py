"""What the learner is doing about a fall in conversions, and what it stores to decide that. See learn/reactor.py."""

from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec.structs import replace

from stream.arrays import Packed
from stream.experiment.catalog import Catalog
from stream.experiment.file import spell
from stream.experiment.spans import MAX_TIME_MS, Span, format_second

ReactionStep: TypeAlias = Literal["probe_started", "probe_ended", "demoted", "taken_back", "forgot"]
Choice: TypeAlias = tuple[str, str]  # a slot and a variant
_Share = Annotated[float, msgspec.Meta(ge=0, lt=1)]

NEXT_TO_NONE = 0.1  # a ratio below this is spoken of as no conversions


class Segment(msgspec.Struct, frozen=True, array_like=True):
    """The visitors with a listed context value, or with certain numbers or texts.

    Bins are fitted anew now and then, so it holds the readings themselves.
    """

    key: str
    value: str  # for numbers or texts, only a name
    bounds: tuple[int, ...] = ()  # of their readings; see `within_bounds`

    def codes(self, catalog: Catalog) -> list[int]:
        """Of the key's values or bins that have any of these visitors."""
        if (column := catalog.context_columns.get(self.key)) is None:
            return []
        if column.is_binned:
            return column.bins_within(self.bounds)
        return [column.codes[self.value]] if self.value in column.codes else []

    def describe(self) -> str:
        return spell({self.key: self.value})


class LayoutProbe(msgspec.Struct, frozen=True):
    """Each of these variants is kept from a share of the visitors, who get the best layout without it."""

    reason: str
    start_ms: int
    variants: tuple[Choice, ...]
    share: _Share
    context: Segment | None = None  # if the fall is in one segment, only its trials are judged

    def describe(self) -> str:
        listed = ", ".join(spell({slot: variant}) for slot, variant in self.variants)
        return self.reason + f"; trying {self.share:.0%} of visitors without each of {listed}" * bool(listed)


class Fall(msgspec.Struct, frozen=True):
    """Conversions are well below what the model expects. A variant with a fall is said to be demoted."""

    kind: Literal["variant", "context", "page"]
    slot: str  # this and the next are empty unless it is a variant's
    variant: str
    start_ms: int
    ratio: float  # of its conversions to those expected
    retest_share: _Share = 0.0  # of visitors, who are shown a demoted variant to find out when it is mended
    context: Segment | None = None  # the only visitors that it affects

    @property
    def choice(self) -> Choice:
        return self.slot, self.variant

    @property
    def subject(self) -> str:
        variant = [spell({self.slot: self.variant})] if self.slot else []
        return " for ".join([*variant, self.context.describe()] if self.context else variant) or "the page"

    @property
    def is_stop(self) -> bool:
        return self.ratio < NEXT_TO_NONE

    def describe(self) -> str:
        amount = "next to none" if self.is_stop else f"about {self.ratio:.0%}"
        found = f"{self.subject} has had {amount} of its usual conversions since {format_second(self.start_ms)}"
        if self.kind == "variant":
            return f"{found}, while layouts without it have had theirs"
        return f"{found}, whatever the layout; check the {'tracking' if self.is_stop else 'tracking and the traffic'}"


class BrokenSpan(msgspec.Struct, frozen=True, array_like=True):
    """Trials that the model leaves out: those dated in this span that have these codes and readings."""

    subject: str  # of the fall
    codes: tuple[tuple[int, int], ...]  # the catalog's column and code of a variant, a listed context value or both
    start_ms: int
    end_ms: int
    readings: tuple[int, tuple[int, ...]] | None = None  # a place among the binned keys, and a segment's bounds

    def is_of(self, fall: Fall) -> bool:
        return (self.subject, self.end_ms) == (fall.subject, MAX_TIME_MS)


class Reactions(msgspec.Struct, frozen=True):
    """A worker that does not know this field still demotes, since that is in the posterior, but does not probe."""

    probe: LayoutProbe | None = None
    falls: tuple[Fall, ...] = ()
    left_out: tuple[BrokenSpan, ...] = ()
    forgot_ms: int | None = None  # the date of the trials at which the model last forgot evidence
    steps: dict[ReactionStep, int] = {}  # how many of each it has taken

    @property
    def demoted(self) -> list[Fall]:
        return [fall for fall in self.falls if fall.kind == "variant"]

    def is_demoted(self, slot: str, variant: str) -> bool:
        return any(fall.choice == (slot, variant) for fall in self.demoted)

    def in_state(self, state: str) -> "Reactions":
        """As visitors meet them. While the experiment is paused or shipped, nobody is in a probe or a retest."""
        if state == "running":
            return self
        return replace(self, probe=None, falls=tuple(replace(fall, retest_share=0.0) for fall in self.falls))

    def lines(self) -> list[str]:
        """How things stand, in words."""
        lines = [f"probing: {self.probe.describe()}"] if self.probe else []
        for fall in self.falls:
            retest = f"; {fall.retest_share:.1%} of visitors see it, to find out when it is mended"
            retest = retest if fall.retest_share else "; it is tried again once the experiment is running"
            lines.append(f"demoted: {fall.describe()}{retest}" if fall.kind == "variant" else fall.describe())
        if self.forgot_ms:
            when = format_second(self.forgot_ms)
            lines.append(f"the model last forgot evidence at the trials of {when}, when the effects changed")
        return lines


class ReactorState(msgspec.Struct):
    """Unlike the model's evidence, it outlives relearning."""

    reactions: Reactions = Reactions()
    stops: list[Span] = []
    measured: dict[str, tuple[float, float, int]] = {}  # by fall, as of the last step
    suspect_ms: int | None = None  # when the fall that is being probed began; None if the model asked for the probe
    seen_at: int = 0  # trials by the last look at which that probe had any to judge
    probe_wanted: bool = False  # by the model, at the last look
    rows_read: int = 0  # the furthest that any trainer has read; what one forgets before that is no news
    held_news: list[str] = []  # of outages, kept until the probe has shown whether a variant was the cause


class FallWatchState(msgspec.Struct):
    """See learn/fall_watch.py."""

    cursor_ms: int = 0  # earlier trials are in `evidence`, or were before the last step
    looked_at: int = 0  # trials by the last look
    settled: bytes = b""  # a page, which samples the trials that have settled since then
    sampling: tuple[int, int] = (1, 0)  # its stride, and the trials that it was drawn from
    features: int = 0  # a hash of the weights' names, for which `evidence` and `held_weights` hold
    evidence: dict[str, Packed] = {}
    held_weights: Packed | None = None
    hours: dict[str, Packed] = {}
    caution: float = 0.0


class LatenessState(msgspec.Struct):
    """See learn/lateness.py."""

    counts: list[float] = []  # of conversions, by lateness; they fade with time
    watermark_ms: int = 0  # as of which they have faded
