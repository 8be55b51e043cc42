"""The results of simulations, for a terminal."""

from stream.simulate.comparison import ModelComparison
from stream.simulate.planning import ALPHA, POWER, DurationPlan
from stream.simulate.plots import SWEEP_LABELS


def comparison_text(comparison: ModelComparison) -> str:
    parts = [
        f"Regret as a share of random layouts', after {comparison.visitors:,} visitors on 3 slots.\n"
        f"Runs for each figure: {comparison.seeds}; ± is the standard error."
    ]
    tables = {SWEEP_LABELS[name]: sweep for name, sweep in comparison.sweeps.items()}
    for title, series in {**tables, "restarts": comparison.climbing}.items():
        if series is comparison.climbing:
            parts.append("Hill climbing's chance of finding the best layout.")
        rows = [[name, *map(str, line)] for name, line in series.lines.items()]
        parts.append(_table([[title, *(f"{x:g}" for x in series.x)], *rows]))
    return "\n\n".join(parts)


def plan_text(plan: DurationPlan, base: float, effect: float) -> str:
    def figure(value: float) -> str:
        return f"{value:.3g}" if value < 100 or value > 1e12 else f"{value:,.0f}"

    rows = [
        ["", "days", "visitors"],
        [
            "mvt-stream names the best layout",
            f"over {figure(plan.horizon_days)}" if plan.days is None else figure(plan.days),
            "" if plan.visitors is None else figure(plan.visitors),
        ],
        ["Full-factorial A/B test", figure(plan.ab_test_days), figure(plan.ab_test_visitors)],
        ["  corrected for its many comparisons", figure(plan.ab_test_corrected_days), ""],
    ]
    notes = [
        f"The first row is when {POWER:.0%} of {plan.runs} simulated runs have every slot right, "
        "if one variant in each",
        f"has that lift. It is not a significance test. The A/B test has {POWER:.0%} power at the {ALPHA:.0%} level.",
    ]
    if plan.order_spread is not None:
        notes.append("The lift is in value for each visitor: half from the rate, and half from the size of orders.")
        notes.append(f"Orders have a standard deviation of {plan.order_spread:g} times their mean (--order-spread).")
    if plan.signal_rate is not None:
        notes.append(f"{plan.signal_rate * 100:.3g}% of visitors send the first signal (--signal-rate).")
    if plan.simulated_effect > effect:
        notes.append(f"To save time a lift of {plan.simulated_effect:.1%} was simulated, and the result scaled.")
    title = f"{plan.layouts:,} layouts, a base rate of {base * 100:g}%, and a lift of {effect * 100:g}% to find."
    return "\n\n".join([title, _table(rows), "\n".join(notes)])


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
