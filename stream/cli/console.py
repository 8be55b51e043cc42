"""`mvt-stream console`."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from stream.cli.options import read_key, with_kafka
from stream.errors import InputError
from stream.kafka.settings import Settings


@with_kafka
def console(
    settings: Settings,
    host: Annotated[str, typer.Option(help="Beyond loopback, a key is required.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8090,
    key_file: Annotated[
        Path | None,
        typer.Option(
            help="A file that holds the console's key. Default: the key in MVT_CONSOLE_KEY.",
            envvar="MVT_CONSOLE_KEY_FILE",
        ),
    ] = None,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Refuse every change.", envvar="MVT_CONSOLE_READ_ONLY")
    ] = False,
    worker_url: Annotated[
        str, typer.Option(help="A worker's address, for the examples that pages show.", envvar="MVT_WORKER_URL")
    ] = "http://127.0.0.1:8080",
) -> None:
    """Run the web console: see and control every experiment."""
    from stream.console.server import run_console

    if not re.fullmatch(r"https?://[!-~]+", worker_url):
        raise InputError("--worker-url: give an address such as http://127.0.0.1:8080")
    key = read_key(key_file, "MVT_CONSOLE_KEY", "--key-file")
    if key and key in _workers_keys():
        raise InputError("console key: must not be the workers' API key, which every caller of a worker has")
    run_console(settings, host, port, key=key, read_only=read_only, worker_url=worker_url)


def _workers_keys() -> list[str | None]:
    """As far as this process can know them."""
    keys = [read_key(None, "MVT_API_KEY", "")]
    if path := os.environ.get("MVT_API_KEY_FILE"):
        with suppress(InputError):  # the console does not need that file
            keys.append(read_key(Path(path), "MVT_API_KEY", ""))
    return keys
