"""`mvt-stream demo`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import asdict

from stream.cli.options import Json, print_json
from stream.errors import InputError

_VISITORS, _REPORT = 50_000, Path("demo-report.html")


def demo(
    console: Annotated[
        bool, typer.Option("--console", help="Also run the web console, and keep visitors coming until Ctrl-C.")
    ] = False,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="The console's. Default: any free one.")] = None,
    visitors: Annotated[
        int | None, typer.Option(min=1, max=10_000_000, help=f"How many come. Default: {_VISITORS:,}.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Chooses the page's true rates and values.")] = 1,
    experiment: Annotated[Path | None, typer.Option(metavar="FILE", help="Simulate this page instead.")] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="OUT", help=f"Where the report goes. Default: {_REPORT}.")
    ] = None,
    json: Json = False,
) -> None:
    """Run the whole system with a simulated shop, on an embedded broker."""
    if console and (visitors or html):
        option = "--visitors" if visitors else "--html"
        raise InputError(f"{option}: is for a demo that ends; with --console it runs until Ctrl-C")
    if port is not None and not console:
        raise InputError("--port: is the console's, so add --console")

    from stream.demo.run import run_demo
    from stream.demo.with_console import run_with_console

    def announce(console_url: str, worker_url: str) -> None:
        if json:
            print_json({"console": console_url, "worker": worker_url})
        else:
            print(f"\nOpen the console at {console_url}\nThe worker is at {worker_url}. Ctrl-C ends it all.")
        sys.stdout.flush()

    if console:
        run_with_console(experiment, seed, port or 0, announce)
    outcome = run_demo(experiment, visitors or _VISITORS, seed, html or _REPORT)
    if json:
        print_json(asdict(outcome))
        return
    print(f"\n{outcome.text()}")
