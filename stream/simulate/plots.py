"""PNG plots of simulations. They hold none of the user's text."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter, StrMethodFormatter

from stream.simulate.comparison import Curves, ModelComparison
from stream.simulate.planning import POWER, DurationPlan

_COLOURS = ("#3b6fb6", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#9aa3ad")
REGRET = "regret, as a share of random's"
SWEEP_LABELS = {
    "interactions": "strength of interactions",
    "variants": "variants in each slot",
    "context": "strength of context",
}


def plot_comparison(comparison: ModelComparison, folder: Path) -> list[Path]:
    figure = Figure((6.4, 4), layout="constrained")
    draw(figure.subplots(), comparison.over_time, "visitors", REGRET + ", in each batch", log=True).legend(fontsize=8)
    paths = [save(figure, folder / "regret-over-time.png")]

    figure = Figure((11, 3.6), layout="constrained")
    for axes, (name, sweep) in zip(figure.subplots(1, 3, sharey=True), comparison.sweeps.items(), strict=True):
        draw(axes, sweep, SWEEP_LABELS[name], REGRET, log=True).label_outer()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    paths.append(save(figure, folder / "regret-sweeps.png"))

    figure = Figure((6.4, 3.6), layout="constrained")
    axes = draw(figure.subplots(), comparison.climbing, "restarts", "chance of finding the best layout", log=False)
    axes.set_xscale("log")
    axes.set_xticks(comparison.climbing.x, [f"{x:g}" for x in comparison.climbing.x])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.legend()
    return [*paths, save(figure, folder / "hill-climbing.png")]


def plot_plan(plan: DurationPlan, folder: Path) -> list[Path]:
    figure = Figure((6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(*np.array(plan.curve).T, color=_COLOURS[0])
    axes.axhline(POWER, color=_COLOURS[-1], linestyle="--")
    axes.set(xlabel="days", ylabel="runs that name the best layout", xlim=(0, None), ylim=(0, 1.02))
    axes.set_title(f"A full-factorial A/B test takes {plan.ab_test_days:,.4g} days", fontsize=10)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return [save(figure, folder / "plan.png")]


def draw(axes: Axes, series: Curves, x_label: str, y_label: str, *, log: bool) -> Axes:
    """Lines with a band of one standard error."""
    for (name, line), colour in zip(series.lines.items(), _COLOURS, strict=False):
        mean, error = np.array([(point.mean, point.error or 0) for point in line]).T
        axes.plot(series.x, mean, color=colour, label=name, marker="." if len(line) < 10 else "")
        axes.fill_between(series.x, mean - error, mean + error, color=colour, alpha=0.15, linewidth=0)
    axes.set(xlabel=x_label, ylabel=y_label)
    if log:
        axes.set_yscale("log")
        axes.set_ylim(3e-4, 1.5)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    axes.locator_params(axis="x", nbins=5)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def save(figure: Figure, path: Path) -> Path:
    figure.savefig(path, dpi=100)
    return path
