"""The `mvt-stream` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import atexit
import gc
import logging
import sys
from typing import Annotated

import typer

from stream.cli import (
    console,
    dead_letters,
    demo,
    export,
    history,
    ingest,
    learn,
    manage,
    report,
    serve,
    simulate,
    status,
    traffic,
)
from stream.cli.interrupts import ending_on_interrupt
from stream.errors import InputError, Unavailable

app = typer.Typer(
    help="Optimise a page's layout while it serves traffic.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # its tracebacks can show secrets
    rich_markup_mode=None,
)
app.command("demo")(demo.demo)
app.command("traffic")(traffic.traffic)
app.command("apply")(manage.apply)
app.command("learn")(learn.learn)
app.command("ingest")(ingest.ingest)
app.command("retire")(ingest.retire)
app.command("serve")(serve.serve)
app.command("console")(console.console)
app.command("status")(status.status)
app.command("history")(history.history)
app.command("dead-letters")(dead_letters.dead_letters)
app.command("pause")(manage.pause)
app.command("resume")(manage.resume)
app.command("share")(manage.share)
app.command("ship")(manage.ship)
app.command("withdraw")(manage.withdraw)
app.command("restore")(manage.restore)
app.command("ignore")(manage.ignore)
app.command("relearn")(manage.relearn)
app.command("reset")(manage.reset)
app.command("delete")(manage.delete)
app.command("import")(manage.import_table)
app.command("simulate")(simulate.simulate)
app.command("report")(report.report)
app.command("export")(export.export)


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        from importlib import metadata

        print(f"mvt-stream {metadata.version('mvt-stream')}")
        raise typer.Exit


def main() -> None:
    # Imports make many objects and no garbage. Going through them again and again, and at the end, is a tenth of a
    # short command's time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("stream").setLevel(logging.INFO)
    try:
        with ending_on_interrupt():
            app()
    except (InputError, Unavailable) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
