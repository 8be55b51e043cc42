from pathlib import Path
from typing import Annotated

import typer

from stream.cli.options import Json, print_json


def demo(
    visitors: Annotated[int, typer.Option(min=1, max=10_000_000, help="How many come.")] = 50_000,
    seed: Annotated[int, typer.Option(min=0, help="Chooses the page's true rates and values.")] = 1,
    experiment: Annotated[Path | None, typer.Option(metavar="FILE", help="Simulate this page instead.")] = None,
    html: Annotated[Path, typer.Option(metavar="OUT", help="Where the report goes.")] = Path("demo-report.html"),
    json: Json = False,
) -> None:
    """Run the whole system with a simulated shop, on an embedded broker."""
    from msgspec.structs import asdict

    from stream.demo.run import run_demo

    outcome = run_demo(experiment, visitors, seed, html)
    if json:
        print_json(asdict(outcome))
        return
    print(f"\n{outcome.text()}")
