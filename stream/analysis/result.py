"""What a report says. `--json` prints exactly this. Rates and lifts are fractions: 0.05 is 5%."""

from typing import Literal, TypeAlias

import msgspec

from stream.experiment.file import Layout
from stream.experiment.shipping import ContextLayout, RuleContext

VerdictKind: TypeAlias = Literal["ship", "ship_by_context", "keep_control", "no_difference", "keep_going", "fix_data"]
GuardrailStatus: TypeAlias = Literal["holds", "breaks", "unknown"]


class Estimate(msgspec.Struct, frozen=True):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


class VariantEffect(msgspec.Struct, frozen=True):
    """The counts are raw, from the whole experiment. The estimates are from the trials since the last `change`."""

    slot: str
    variant: str
    impressions: int
    effect: Estimate  # relative to the slot's average, over all choices in the other slots
    chance_best: float  # of being in the best layout
    conversions: int = 0
    value: float | None = None  # in all, if the goal has a value
    in_best: bool = False
    swap: Estimate | None = None  # the best layout with this variant, against the best. None if in it, or not allowed.


class ArmTotals(msgspec.Struct, frozen=True):
    arm: str  # "bandit", "holdout", or "none" for trials that name no arm
    impressions: int
    conversions: int
    value: float | None = None  # in all, if the goal has a value


class ContextRule(msgspec.Struct, frozen=True):
    context: RuleContext
    layout: Layout
    share: float  # of the traffic, for which this is the first rule that matches
    who: str = ""  # `context` in words


class ContextPlan(msgspec.Struct, frozen=True):
    """A layout for each context: that of the first rule that matches. The last rule matches everyone."""

    rules: list[ContextRule]
    gain: Estimate  # over showing `best` to everyone; it holds at every look
    expected_loss: float
    lift_over_control: Estimate | None = None
    gain_over_control: Estimate | None = None
    guardrails: list["GuardrailCheck"] = []


class Change(msgspec.Struct, frozen=True):
    """Variants' effects changed, so the estimates leave out the trials before."""

    since: str  # a time, or the label of a period
    impressions: int  # since then
    best_before: Layout | None = None


class Wait(msgspec.Struct, frozen=True):
    """About how much more data a verdict needs. Both are None if it is too far off to say."""

    impressions: int | None
    days: float | None  # at the recent traffic; None also for a table with no dates


class HealthCheck(msgspec.Struct, frozen=True):
    check: str
    ok: bool
    detail: str  # what was seen and, if it is not ok, what to do
    withholds: bool = False  # whether it could change the verdict, which is then "fix_data"


class PairEffect(msgspec.Struct, frozen=True):
    slots: tuple[str, str]
    rows: list[str]
    columns: list[str]
    effects: list[list[float]]  # what the two variants add together, beyond their own effects


class ContextBest(msgspec.Struct, frozen=True):
    key: str
    value: str
    impressions: int
    best: Layout
    rate: Estimate | None  # None only if the goal has a value, and all trials or none converted
    gain: Estimate  # over the layout that is best overall
    best_value: Estimate | None = None  # for each trial


class ContextKey(msgspec.Struct, frozen=True):
    key: str
    matters: bool  # whether the plan names it, or one of its values clearly gains from a layout of its own
    fitted: bool  # otherwise the fit has only its effect on the base rate


class GuardrailCheck(msgspec.Struct, frozen=True):
    """One layout against the control. The estimates are None until the metric has both happened and not happened."""

    metric: str
    at_most: str | None
    at_least: str | None
    status: GuardrailStatus
    change: Estimate | None = None
    rate: Estimate | None = None
    control_rate: Estimate | None = None


class RuledOut(msgspec.Struct, frozen=True):
    slot: str
    variant: str
    withdrawn: bool  # by the learner, or by hand
    breaks: list[str]  # the guardrails that the control would break with this variant


class PassedOver(msgspec.Struct, frozen=True):
    """The layout that would be best if there were no guardrails."""

    layout: Layout
    guardrails: list[GuardrailCheck]


class ValueSummary(msgspec.Struct, frozen=True, kw_only=True):
    """What became of the amounts before the fit."""

    total: float  # as recorded
    counted: float  # after rescaling and capping
    cap: float | None = None  # the most that one order counts for, either side of zero
    capped: int = 0  # orders beyond it; a row that sums several is one
    rescaled: int = 0  # orders that came in another unit than most, such as cents, and were converted
    summed: int = 0  # conversions whose amounts are known only as sums
    spread_assumed: bool = False  # whether there are too few such sums to measure how much amounts vary


class HoldoutLift(msgspec.Struct, frozen=True):
    """Counts are from the periods that had both arms."""

    bandit_impressions: int
    bandit_conversions: int
    holdout_impressions: int
    holdout_conversions: int
    lift: Estimate | None  # its interval holds at every look; None until both arms have converted
    # If the goal has a value, `lift` is in value, and None until the holdout's can be told from zero.
    bandit_value: float | None = None
    holdout_value: float | None = None
    gain: Estimate | None = None  # in value for each trial
    earned: Estimate | None = None  # conversions, or value, beyond what the bandit's traffic would have had if held out


class RatioTest(msgspec.Struct, frozen=True):
    p_value: float | None
    statistic: float | None = None
    degrees_of_freedom: int | None = None
    note: str = ""  # why there is no statistic


class Timeline(msgspec.Struct, frozen=True):
    """Each list has an entry for each period; None where there was no traffic."""

    dated: bool
    periods: list[str]
    impressions: list[int]
    rates: dict[str, list[float | None]]  # for "all", and for each arm
    shares: dict[str, dict[str, list[float | None]]]  # by slot and variant
    values: dict[str, list[float | None]] = {}  # for each trial, as `rates`, if the goal has a value


class DelayCurve(msgspec.Struct, frozen=True):
    window_ms: int
    curve: list[tuple[int, float]]  # delay in ms, and the share of counted conversions that had come by then
    median_ms: float
    cut_off: float | None  # the share of all conversions that seems to come later; None if they are not tailing off


class Serving(msgspec.Struct, frozen=True):
    """What the latest snapshot of a live experiment says."""

    leader: Layout | None  # the serving model's best, as `status` names it; None until something has converted
    shipped: Layout | None = None  # for everyone who matches no rule of `shipped_by_context`
    shipped_by_context: tuple[ContextLayout, ...] = ()
    shipped_since: str | None = None
    paused: bool = False  # everyone sees the control, whatever is shipped
    share: float = 1.0  # of visitors who take part while it runs


class OpenArm(msgspec.Struct, frozen=True):
    arm: str
    impressions: int
    conversions: int


class OpenVariant(msgspec.Struct, frozen=True):
    slot: str
    variant: str
    impressions: int
    conversions: int


class Provisional(msgspec.Struct, frozen=True):
    """From windows that are still open. The counts are raw, and more conversions will come. No verdict rests on it."""

    impressions: int
    conversions: int
    arms: list[OpenArm]
    variants: list[OpenVariant]
    # From the serving model, which has seen the settled trials too, and allows for conversions that are still to come.
    leader: Layout | None = None
    leader_rate: float | None = None
    leader_value: float | None = None  # for each trial, if the goal has a value; the lift is then in value
    lift_over_control: float | None = None


class Report(msgspec.Struct, frozen=True, kw_only=True):
    experiment: str
    impressions: int
    conversions: int
    decision: VerdictKind = "keep_going"
    verdict: str = ""
    wait: Wait | None = None  # while the decision is to keep going
    change: Change | None = None
    health: list[HealthCheck] = []
    best: Layout  # may be served today, but is a winner only if `winner` says so
    layouts_differ: bool = False
    winner: bool = False
    log10_bayes_factor: float | None = None
    best_rate: Estimate | None = None
    best_value: Estimate | None = None  # for each trial. With it, chances, losses, lifts and effects are about value.
    chance_best: float | None = None
    expected_loss: float | None = None  # from shipping `best`, against each context's true best, as a share
    largest_lift: float | None = None  # the most that the true best may still gain on the control, or the average
    context_plan: ContextPlan | None = None  # if contexts clearly gain from layouts of their own
    unseen: list[tuple[str, str]] = []  # slots and variants that nobody saw, and that `best` therefore never has
    lift_over_median: Estimate | None = None
    lift_over_runner_up: Estimate | None = None  # over the second best; it holds at every look
    control: Layout | None = None
    lift_over_control: Estimate | None = None  # it holds at every look, as does the gain
    gain_over_control: Estimate | None = None  # in value for each trial
    arms: list[ArmTotals] = []
    holdout_share: float = 0.0  # as the experiment sets it
    holdout: HoldoutLift | None = None
    value: ValueSummary | None = None  # if the goal has a value
    guardrails: list[GuardrailCheck] = []  # for `best`
    ruled_out: list[RuledOut] = []
    passed_over: PassedOver | None = None
    variants: list[VariantEffect] = []
    pairs: list[PairEffect] = []
    context_keys: list[ContextKey] = []  # those that matter come first, as their values do in `by_context`
    by_context: list[ContextBest] = []
    interactions_p_value: float | None = None
    tests: dict[str, RatioTest] = {}  # "pairs", "triples" and "context", where the experiment has such a thing
    dispersion: float = 1.0
    timeline: Timeline | None = None
    delays: DelayCurve | None = None
    serving: Serving | None = None  # None for a table
    provisional: Provisional | None = None  # None for a table, and while no window is open
    notes: list[str] = []
