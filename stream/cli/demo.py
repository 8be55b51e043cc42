from pathlib import Path
from typing import Annotated

import typer

from stream.cli.options import Json, print_json
from stream.experiment.file import spell


def demo(
    visitors: Annotated[int, typer.Option(min=1, max=10_000_000, help="How many come.")] = 50_000,
    seed: Annotated[int, typer.Option(min=0, help="Chooses the page's true conversion rates.")] = 1,
    experiment: Annotated[Path | None, typer.Option(metavar="FILE", help="Simulate this page instead.")] = None,
    html: Annotated[Path, typer.Option(metavar="OUT", help="Where the report goes.")] = Path("demo-report.html"),
    json: Json = False,
) -> None:
    """Run the whole system with simulated visitors, on an embedded broker."""
    import signal

    from msgspec.structs import asdict

    from stream.demo.run import run_demo

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    outcome = run_demo(experiment, visitors, seed, html)
    if json:
        print_json(asdict(outcome))
        return
    print(f"\nFound      {spell(outcome.best)}  ({outcome.best_rate:.2%})")
    print(f"True best  {spell(outcome.true_best)}  ({outcome.true_best_rate:.2%})")
    print(f"Regret     {outcome.regret:.0%} of what random layouts ({outcome.random_rate:.2%}) would have lost")
    print(f"Counted    {outcome.converted:,} converted + {outcome.unconverted:,} unconverted = all {visitors:,}")
    if outcome.report:
        print(f"Report     {outcome.report} (each second is shown as an hour)")
