"""From tallies to a report."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from stream.analysis.amounts import counted_values
from stream.analysis.design import Design
from stream.analysis.effects import EffectEstimates
from stream.analysis.families import Sinh
from stream.analysis.fit import Fit
from stream.analysis.guardrails import Guardrails
from stream.analysis.joint import Joint
from stream.analysis.layouts import Layouts
from stream.analysis.lift import holdout_lift, holdout_value_lift
from stream.analysis.outcomes import Outcomes
from stream.analysis.rates import estimate
from stream.analysis.ratio_tests import ratio_tests
from stream.analysis.result import PassedOver, RatioTest, Report
from stream.analysis.tallies import Tallies
from stream.analysis.timeline import delay_curve, timeline
from stream.analysis.verdict import CLEAR_P, CONVINCING_BAYES_FACTOR, decision, verdict
from stream.arrays import Codes
from stream.experiment.catalog import Catalog
from stream.experiment.features import Group
from stream.experiment.file import Experiment
from stream.records.snapshot import Summary
from stream.records.trials import Trials
from stream.records.withdrawals import Withdrawal


def analyse(
    experiment: Experiment,
    catalog: Catalog,
    trials: Tallies | Trials,
    live: Summary | None = None,
    withdrawn: Sequence[Withdrawal] = (),
) -> Report:
    """The same input always gives the same report. `live` is the learner's summary, unless the trials are a table's."""
    tallies = (Tallies.of([trials], len(catalog.columns)) if isinstance(trials, Trials) else trials).rows
    tallies = replace(
        tallies, codes=catalog.padded(tallies.codes), value=tallies.value if experiment.goal.value else None
    )
    values = counted_values(tallies) if experiment.goal.value else None
    tallies = values.tallies if values else tallies
    of_rate = Outcomes.of(tallies)
    of_goal = Outcomes.of_values(tallies, values.squares) if values else of_rate
    guarded = {name: Outcomes.of(tallies.of_metric(catalog.metrics.index(name))) for name in experiment.guardrails}
    design = Design.largest(catalog, max(len(each.cells) for each in (of_rate, of_goal, *guarded.values())))
    every = layouts = Layouts(experiment, design)
    guardrails = Guardrails(experiment, design, every, guarded, withdrawn) if guarded else None
    if guardrails:
        layouts = every.restricted(guardrails.allows, guardrails.avoided)
    best = layouts.typical[0]
    report = Report(
        experiment=experiment.name,
        impressions=int(tallies.impressions.sum()),
        conversions=int(tallies.conversions.sum()),
        best=layouts.named(best),
        control=experiment.control_layout,
        value=values.summary if values else None,
        tests={"pairs": RatioTest(None, note="too little data")},
        timeline=timeline(catalog, tallies),
        delays=delay_curve(live.delays if live else [], experiment.window_ms),
    )
    if len(of_goal.cells):
        goal = Fit(design, of_goal, layouts.retired)
        rate: Fit | None = goal
        if values:
            rate = Fit(design, of_rate, layouts.retired) if len(of_rate.cells) else None
        guess = goal.joint.weights.mean(axis=1, dtype=np.float64)
        tests = ratio_tests(design, of_goal, guess, goal.joint.dispersion.proven)
        report = replace(report, tests=tests, interactions_p_value=tests["pairs"].p_value)
        report, best = _compare_layouts(report, experiment, design, layouts, goal, rate, tallies)
        report = replace(report, notes=[*_notes(design, goal.joint), *report.notes])
        if guardrails:
            report = replace(report, passed_over=_passed_over(design, every, goal, guardrails))
    if guardrails:
        report = replace(report, guardrails=guardrails.checks(best), ruled_out=guardrails.ruled_out)
    holdout = holdout_lift(tallies, report.dispersion)
    if values and holdout:
        holdout = holdout_value_lift(holdout, tallies, values.squares, report.dispersion)
    report = replace(report, holdout=holdout, decision=decision(report))
    return replace(report, verdict=verdict(report))


def _compare_layouts(
    report: Report,
    experiment: Experiment,
    design: Design,
    layouts: Layouts,
    goal: Fit,
    rate: Fit | None,
    tallies: Trials,
) -> tuple[Report, Codes]:
    """The report with all that follows from the goal's posterior, and the best layout."""
    joint, ratio = goal.joint, goal.rates.ratio
    weights = np.vstack([joint.weights.mean(axis=1), joint.weights.T])
    contenders = layouts.contenders(weights, goal.audience.shares(design))
    draws = goal.draws(contenders)
    index, winners = int(draws.mean(axis=1).argmax()), draws.argmax(axis=0)
    best, loss = contenders[index], float(ratio(draws.max(axis=0).mean(), draws[index].mean()) - 1)
    compared = goal.draws(np.vstack([best, layouts.typical]))
    own, typical = compared[0], compared[1:]
    differ = joint.log_bayes_factor >= math.log(CONVINCING_BAYES_FACTOR)
    effects = EffectEstimates(experiment, design, layouts, goal, rate)
    report = replace(
        report,
        best=layouts.named(best),
        layouts_differ=differ,
        # Layouts can differ with none ahead: in opposite ways by context, or only where rules forbid them.
        winner=differ and estimate(own - typical.mean(axis=0)).low > 0,
        log10_bayes_factor=joint.log_bayes_factor / math.log(10),
        best_rate=estimate(rate.draws(best[None])[0]) if rate else None,
        chance_best=float((winners == index).mean()),
        expected_loss=loss,
        lift_over_median=estimate(ratio(own, np.median(typical, axis=0)) - 1),
        variants=effects.variants(contenders[winners], tallies),
        pairs=effects.pairs(report.interactions_p_value is not None and report.interactions_p_value < CLEAR_P),
        by_context=effects.by_context(best),
        dispersion=joint.dispersion.factor,
    )
    references, family = [np.median(typical, axis=0), own], goal.outcomes.family
    if layouts.control is not None:
        own, control = goal.draws(np.stack([best, layouts.control]))
        references.append(control)
        gain = estimate(own - control) if report.value else None
        report = replace(report, lift_over_control=estimate(ratio(own, control) - 1), gain_over_control=gain)
    if isinstance(family, Sinh):
        report = replace(report, best_value=estimate(goal.draws(best[None])[0]))
        if any(abs(np.median(reference)) < family.least_size for reference in references):
            note = (
                f"Some layouts' value is near zero, so changes from it are shares of {family.least_size:.3g} a trial."
            )
            report = replace(report, notes=[note])
    return report, best


def _passed_over(design: Design, every: Layouts, goal: Fit, guardrails: Guardrails) -> PassedOver | None:
    contenders = every.contenders(goal.joint.weights.mean(axis=1)[None], goal.audience.shares(design))
    leader = contenders[goal.draws(contenders).mean(axis=1).argmax()]
    return None if guardrails.allows(leader[None])[0] else PassedOver(every.named(leader), guardrails.checks(leader))


def _notes(design: Design, joint: Joint) -> list[str]:
    notes = [
        f"The fit leaves out {what}: with them it would be too large."
        for group, what in ((Group.PAIR, "pairs of variants"), (Group.VARIANT_CONTEXT, "variants in a context"))
        if group not in design.groups
    ]
    if joint.dispersion.factor >= 1.5:
        notes.append(
            f"Outcomes vary {joint.dispersion.factor:.1f} times as much as independent visitors would make them, "
            "as they do when visitors return. The intervals are widened to match."
        )
    return notes
