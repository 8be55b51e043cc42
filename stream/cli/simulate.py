"""`simulate`: the paper's comparison, or how long the user's own experiment will take."""

import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from stream.cli.options import Json, print_json
from stream.errors import InputError
from stream.experiment.file import Experiment

if TYPE_CHECKING:
    from stream.simulate.comparison import ModelComparison
    from stream.simulate.planning import DurationPlan

_PLANNING = "--daily-visitors 20000 --base-rate 3% --effect 5%"


def simulate(
    experiment: Annotated[Path | None, typer.Option(help="Plan this experiment, instead of comparing models.")] = None,
    daily_visitors: Annotated[float | None, typer.Option(help="Planning: visitors a day.")] = None,
    base_rate: Annotated[str | None, typer.Option(help="Planning: the conversion rate, as 0.03 or 3%.")] = None,
    effect: Annotated[
        str | None, typer.Option(help="Planning: the smallest relative lift worth having, as 0.05 or 5%.")
    ] = None,
    order_spread: Annotated[
        float | None,
        typer.Option(help="Planning a goal with a value: the orders' standard deviation over their mean. Default: 1."),
    ] = None,
    signal_rate: Annotated[
        str | None,
        typer.Option(help="Planning with signals: the share of visitors who send the first, as 0.15 or 15%."),
    ] = None,
    visitors: Annotated[
        int | None, typer.Option(min=100, max=100_000_000, help="Comparing: visitors in each run. Default: 50000.")
    ] = None,
    seeds: Annotated[
        int | None, typer.Option(min=1, max=1_000, help="How many runs. Default: 3 to compare, 40 to plan.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The first run's seed.")] = 0,
    out: Annotated[Path, typer.Option(help="The folder for PNG plots.")] = Path("simulation"),
    as_json: Json = False,
) -> None:
    """Compare models on simulated visitors, or with --experiment say how many days yours will take."""
    from stream.simulate import comparison, planning, plots

    result: ModelComparison | DurationPlan
    if experiment is None:
        if any(given is not None for given in (daily_visitors, base_rate, effect, order_spread, signal_rate)):
            raise InputError("--experiment: missing; planning needs the experiment's file")
        _make_folder(out)
        compared = comparison.compare(visitors or 50_000, range(seed, seed + (seeds or 3)), _track)
        result, text, plot = compared, _comparison_text(compared), partial(plots.plot_comparison, compared)
    else:
        if daily_visitors is None or base_rate is None or effect is None or visitors is not None:
            raise InputError(f"--experiment: takes three figures and no --visitors, as in {_PLANNING}")
        loaded = Experiment.load(experiment)
        asked = planning.Assumptions(
            daily_visitors,
            _share(base_rate, "--base-rate"),
            _share(effect, "--effect"),
            order_spread,
            None if signal_rate is None else _share(signal_rate, "--signal-rate"),
        )
        _make_folder(out)
        planned = planning.plan(loaded, asked, range(seed, seed + (seeds or 40)), _track)
        result, text, plot = planned, _plan_text(planned, asked.base, asked.effect), partial(plots.plot_plan, planned)
    if as_json:
        print_json(msgspec.to_builtins(result))
    else:
        print(text)
    try:
        print("Plots:", *plot(out), file=sys.stderr)
    except OSError as error:
        raise InputError(f"--out: {error.filename}: {error.strerror}") from None


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out: {folder}: {error.strerror}") from None


def _share(text: str, option: str) -> float:
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        raise InputError(f"{option}: {text!r} is not a number; write 5% as 0.05 or 5%") from None


def _track(steps: Iterable[Any]) -> Iterable[Any]:
    from rich.console import Console
    from rich.progress import track

    return track(steps, "Simulating", console=Console(stderr=True), transient=True)


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)


def _comparison_text(comparison: "ModelComparison") -> str:
    from stream.simulate.plots import SWEEP_LABELS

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


def _plan_text(plan: "DurationPlan", base: float, effect: float) -> str:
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
        f"The first row is when 80% of {plan.runs} simulated runs have every slot right, if one variant in each",
        "has that lift. It is not a significance test. The A/B test has 80% power at the 5% level.",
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
