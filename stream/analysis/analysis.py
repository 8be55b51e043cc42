"""From tallies to a report."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from stream.analysis.design import Design
from stream.analysis.effects import EffectEstimates
from stream.analysis.joint import Joint, fit_joint
from stream.analysis.layouts import Layouts
from stream.analysis.lift import holdout_lift
from stream.analysis.outcomes import Outcomes
from stream.analysis.rates import Audience, Rates, estimate
from stream.analysis.ratio_tests import ratio_tests
from stream.analysis.result import RatioTest, Report
from stream.analysis.timeline import delay_curve, timeline
from stream.analysis.verdict import CLEAR_P, CONVINCING_BAYES_FACTOR, decision, verdict
from stream.experiment.catalog import Catalog
from stream.experiment.features import Group
from stream.experiment.file import Experiment
from stream.records.trials import Trials


def analyse(
    experiment: Experiment, catalog: Catalog, tallies: Trials, delays: Sequence[tuple[int, int]] | None = None
) -> Report:
    """The same input always gives the same report. `delays` is a snapshot's `summary.delays`."""
    tallies = replace(tallies, codes=catalog.padded(tallies.codes))
    outcomes = Outcomes.of(tallies)
    design = Design.largest(catalog, len(outcomes.cells))
    layouts = Layouts(experiment, design)
    report = Report(
        experiment=experiment.name,
        impressions=int(tallies.impressions.sum()),
        conversions=int(tallies.conversions.sum()),
        best=layouts.named(layouts.typical[0]),
        tests={"pairs": RatioTest(None, note="too little data")},
        timeline=timeline(catalog, tallies),
        delays=delay_curve(delays or [], experiment.window_ms),
    )
    if len(outcomes.cells):
        active = design.active(outcomes.cells)
        joint = fit_joint(design, outcomes, active, layouts.retired, np.random.default_rng(0))
        guess = joint.weights.mean(axis=1, dtype=np.float64)
        tests = ratio_tests(design, outcomes, active, guess, joint.dispersion.proven)
        report = replace(report, tests=tests, interactions_p_value=tests["pairs"].p_value, notes=_notes(design, joint))
        report = _compare_layouts(report, experiment, design, joint, layouts, outcomes, tallies)
    return replace(report, holdout=holdout_lift(tallies, report.dispersion), verdict=verdict(report))


def _compare_layouts(
    report: Report,
    experiment: Experiment,
    design: Design,
    joint: Joint,
    layouts: Layouts,
    outcomes: Outcomes,
    tallies: Trials,
) -> Report:
    audience, rates = Audience.of(design, outcomes), Rates(design, joint, outcomes, tallies)
    weights = np.vstack([joint.weights.mean(axis=1), joint.weights.T])
    contenders = layouts.contenders(weights, audience.shares(design))
    draws = rates.of_layouts(contenders, audience)
    index, winners = int(draws.mean(axis=1).argmax()), draws.argmax(axis=0)
    best, loss = contenders[index], float(draws.max(axis=0).mean() / draws[index].mean() - 1)
    compared = rates.of_layouts(np.vstack([best, layouts.typical]), audience)
    own, typical = compared[0], compared[1:]
    differ = joint.log_bayes_factor >= math.log(CONVINCING_BAYES_FACTOR)
    # Layouts can differ with none ahead: in opposite ways by context, or only where rules forbid them.
    winner = differ and estimate(own - typical.mean(axis=0)).low > 0
    effects = EffectEstimates(experiment, design, joint, layouts, rates, audience)
    return replace(
        report,
        decision=decision(winner, loss),
        best=layouts.named(best),
        layouts_differ=differ,
        winner=winner,
        log10_bayes_factor=joint.log_bayes_factor / math.log(10),
        best_rate=estimate(rates.of_layouts(best[None], audience)[0]),
        chance_best=float((winners == index).mean()),
        expected_loss=loss,
        lift_over_median=estimate(own / np.median(typical, axis=0) - 1),
        variants=effects.variants(contenders[winners], tallies),
        pairs=effects.pairs(report.interactions_p_value is not None and report.interactions_p_value < CLEAR_P),
        by_context=effects.by_context(best),
        dispersion=joint.dispersion.factor,
    )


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
