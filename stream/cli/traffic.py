"""`mvt-stream traffic`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from stream.errors import InputError


def traffic(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The file of an experiment that is running.")],
    url: Annotated[str, typer.Option(help="The worker. Its key comes from MVT_API_KEY.")] = "http://127.0.0.1:8080",
    rate: Annotated[int, typer.Option(min=1, max=10_000, help="Visitors a second, at most.")] = 100,
    seed: Annotated[int, typer.Option(min=0, help="Chooses the page's true rates and values.")] = 1,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Accept that the experiment learns made-up rates.")] = False,
) -> None:
    """Send simulated visitors to a running worker, until stopped."""
    from stream.demo.caller import Caller
    from stream.demo.traffic import run_traffic
    from stream.experiment.file import Experiment

    experiment, worker = Experiment.load(file), Caller(url, os.environ.get("MVT_API_KEY"))
    if not yes:
        raise InputError(f"{experiment.name} would learn from made-up visitors as from real ones; --yes accepts that")
    run_traffic(experiment, worker, rate, seed)
