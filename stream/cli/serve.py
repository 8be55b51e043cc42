"""`mvt-stream serve`."""

from pathlib import Path
from typing import Annotated

import typer

from stream.cli.options import read_key, with_kafka
from stream.kafka.settings import Settings


@with_kafka
def serve(
    settings: Settings,
    host: Annotated[str, typer.Option(help="Beyond loopback, an API key is required.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8080,
    workers: Annotated[int, typer.Option(min=1, max=256, help="Processes; one for each core is enough.")] = 1,
    api_key_file: Annotated[
        Path | None,
        typer.Option(help="A file that holds the API key. Default: the key in MVT_API_KEY.", envvar="MVT_API_KEY_FILE"),
    ] = None,
) -> None:
    """Run a worker: decisions and events over HTTP."""
    from stream.worker.process import run_worker

    run_worker(settings, host, port, api_key=read_key(api_key_file, "MVT_API_KEY", "--api-key-file"), workers=workers)
