"""What the health checks found, and the counts that the learner keeps for them."""

from typing import Literal, TypeAlias

import msgspec

from stream.arrays import Packed

Check: TypeAlias = Literal[
    "holdout_share",
    "traffic",
    "unmatched",
    "late",
    "rejected",
    "no_conversions",
    "several_layouts",
    "context",
    "capped",
    "silent_variant",
]
# A warning cannot change the verdict, and a fault can. A doubt is something that could change it, and that the data
# cannot yet tell from a harmless cause. It withholds the verdict only once there is one to withhold.
Severity: TypeAlias = Literal["ok", "warning", "doubt", "fault"]
SEVERITIES: tuple[Severity, ...] = ("ok", "warning", "doubt", "fault")


class Finding(msgspec.Struct, frozen=True):
    check: str
    level: Severity
    detail: str  # what was seen and, unless it is ok, what to do

    @property
    def ok(self) -> bool:
        return self.level == "ok"

    def withholds(self, *, has_verdict: bool) -> bool:
        return self.level == "fault" or (has_verdict and self.level == "doubt")


class OpenCounts(msgspec.Struct, frozen=True):
    """Trials whose window is open, and how many of them have converted so far."""

    by_arm: list[tuple[int, int]] = []  # in the order of `Arm`
    by_variant: list[tuple[int, int, int, int]] = []  # the catalog's column and code, then the two counts


class HealthState(msgspec.Struct):
    """See learn/health.py."""

    step_ms: int = 0  # the length of a period
    evidence: dict[str, Packed] = {}
    variants: list[tuple[int, int]] = []  # the catalog's column and code of each variant that is counted
    first_ms: int = 0  # of its impressions
    latest_ms: int = 0
    shares: tuple[float, float] | None = None  # the least and the most that the holdout has been meant to get
    sampled: float = 0.0  # impressions that were sampled, less those that traffic and time have since allowed
