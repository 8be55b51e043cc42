"""`mvt-stream simulate`: the paper's comparison, or how long the user's own experiment will take."""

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
    json: Json = False,
) -> None:
    """Compare models on simulated visitors, or with --experiment say how many days yours will take."""
    from stream.simulate import comparison, planning, plots
    from stream.simulate.text import comparison_text, plan_text

    result: ModelComparison | DurationPlan
    if experiment is None:
        if any(given is not None for given in (daily_visitors, base_rate, effect, order_spread, signal_rate)):
            raise InputError("--experiment: missing; planning needs the experiment's file")
        _make_folder(out)
        compared = comparison.compare(visitors or 50_000, range(seed, seed + (seeds or 3)), _track)
        result, text, plot = compared, comparison_text(compared), partial(plots.plot_comparison, compared)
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
        result, text, plot = planned, plan_text(planned, asked.base, asked.effect), partial(plots.plot_plan, planned)
    if json:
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
