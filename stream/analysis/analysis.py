"""From trials to a report."""

import math
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from stream.analysis.comparison import Comparison
from stream.analysis.design import Design
from stream.analysis.fits import Fits
from stream.analysis.health_checks import health_checks
from stream.analysis.lift import holdout_lift, holdout_value_lift
from stream.analysis.pace import covered_ms, daily_impressions
from stream.analysis.prepared import prepare
from stream.analysis.result import ArmTotals, Change, RatioTest, Report
from stream.analysis.stopping import Circumstances
from stream.analysis.tallies import Tallies
from stream.analysis.timeline import delay_curve, timeline
from stream.analysis.verdict import judged
from stream.experiment.arm import Arm
from stream.experiment.catalog import Catalog
from stream.experiment.durations import DAY_MS
from stream.experiment.features import Group
from stream.experiment.file import Experiment
from stream.grouping import sums
from stream.records.snapshot import Summary
from stream.records.trials import Trials, period_text
from stream.records.withdrawals import Withdrawal

_MAX_CHANGES = 3
_MUCH_DISPERSION = 1.5  # from here on the report mentions it
_PAST_A_WEEKEND_MS = 4 * DAY_MS


def analyse(
    experiment: Experiment,
    catalog: Catalog,
    trials: Tallies | Trials | Callable[[], Iterable[Trials]],
    live: Summary | None = None,
    withdrawn: Sequence[Withdrawal] = (),
) -> Report:
    """The same input always gives the same report. `live` is the learner's summary, unless the trials are a table's.

    `trials` may be a function that reads their pages, and is called once or twice. That needs the least memory.
    """
    prepared = prepare(experiment, catalog, trials, live.shipped_spans if live else ())
    catalog, given = prepared.catalog, prepared.tallies
    everything = Fits.of(experiment, catalog, given, prepared.selection)
    rows, values = everything.tallies.rows, everything.values
    # While layouts are shipped, each context sees only one. A context's own drift would pass for its layout's effect.
    whole = everything.outside(live.shipped_spans if live else ())
    now, since = since_last_change(whole)
    comparison = Comparison(now, withdrawn)
    report = Report(
        experiment=experiment.name,
        impressions=int(rows.impressions.sum()),
        conversions=int(rows.conversions.sum()),
        best=comparison.layouts.named(comparison.best),
        control=experiment.control_layout,
        holdout_share=experiment.holdout.share if experiment.holdout else 0.0,
        value=values.summary if values else None,
        arms=_arms(rows, experiment.goal.value),
        tests={"pairs": RatioTest(None, note="too little data")},
        timeline=timeline(catalog, rows, given.labels),
        delays=delay_curve(live.delays if live else [], experiment.window_ms),
    )
    report = comparison.reported(report, rows)
    if goal := now.goal:
        tests = now.ratio_tests()
        report = replace(report, tests=tests, interactions_p_value=tests["pairs"].p_value)
        report = replace(report, pairs=comparison.pairs(report), dispersion=goal.dispersion.factor)
        report = replace(report, notes=[*_notes(now.design, report.dispersion), *prepared.notes, *report.notes])
    if since is not None:
        before = Comparison(whole.before(since), withdrawn)
        name = given.labels[-since - 1] if since < 0 else period_text(since)
        change = Change(name, int(now.tallies.rows.impressions.sum()), before.layouts.named(before.best))
        report = replace(report, change=change)

    dispersion = max(report.dispersion, whole.goal.dispersion.of_visitors if whole.goal else 1.0)
    holdout = holdout_lift(rows, dispersion)
    if values and holdout:
        holdout = holdout_value_lift(holdout, rows, values.squares, dispersion)
    report = replace(report, holdout=holdout)

    least_ms, counted = experiment.min_duration_ms(live=live is not None), whole
    if since is not None and report.change and (report.change.best_before != report.best or report.context_plan):
        # What looks like a new winner may be a weekend's or a sale's, even in a table. So it must outlast a
        # weekend or, in a short experiment, hold for three fifths of the time.
        least_ms, counted = max(least_ms, min(_PAST_A_WEEKEND_MS, (covered_ms(whole.tallies) or 0) * 3 // 5)), now
    circumstances = Circumstances(
        covered_ms=covered_ms(counted.tallies),
        least_ms=least_ms,
        may_be_changing=now.changes is not None and now.changes.chance > 0.5,
        loss_of_reference=comparison.loss_of_reference,
        unproven_plan=comparison.unproven_plan,
        daily_impressions=daily_impressions(whole.tallies),
        layouts=math.prod(map(len, experiment.slots.values())),
    )
    health = health_checks(experiment, prepared, live, judged(report, circumstances))
    return judged(replace(report, health=health), circumstances)


def since_last_change(whole: Fits) -> tuple[Fits, int | None]:
    """The fits of the trials that hold now, and the period in which the last change came, if there was one."""
    now, since = whole, None
    for _ in range(_MAX_CHANGES):
        if now.changes and now.changes.since is not None:
            since = now.changes.since
            now = whole.since(since)
    return now, since


def _arms(rows: Trials, with_value: bool) -> list[ArmTotals]:
    shown, won, value = (sums(rows.arm, each, len(Arm)) for each in (rows.impressions, rows.conversions, rows.values))
    return [
        ArmTotals(arm.name.lower(), int(shown[arm]), int(won[arm]), float(value[arm]) if with_value else None)
        for arm in (Arm.BANDIT, Arm.HOLDOUT, Arm.NONE)
        if shown[arm]
    ]


def _notes(design: Design, dispersion: float) -> list[str]:
    notes = [
        f"The fit leaves out {what}: with them it would be too large."
        for group, what in ((Group.PAIR, "pairs of variants"), (Group.VARIANT_CONTEXT, "variants in a context"))
        if group not in design.groups
    ]
    if dispersion >= _MUCH_DISPERSION:
        notes.append(
            f"Outcomes vary {dispersion:.1f} times as much as independent visitors would make them, "
            "as they do when visitors return. The intervals are widened to match."
        )
    return notes
