"""`mvt-stream report`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from stream.cli.options import Json, print_json, with_column_titles, with_kafka
from stream.errors import InputError
from stream.kafka.settings import Settings

if TYPE_CHECKING:
    from stream.analysis.result import Report
    from stream.tables.header import ColumnTitles


@with_kafka
@with_column_titles
def report(
    file: Annotated[str, typer.Argument(help="An experiment file, or the name of a live experiment.")],
    settings: Settings,
    titles: "ColumnTitles",
    table: Annotated[
        Path | None, typer.Option("--from", metavar="TABLE", help="Analyse this table and not the trials in Kafka.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="OUT", help="Also write a self-contained page.")] = None,
    json: Json = False,
) -> None:
    """Say what won, by how much, and whether to stop."""
    for source in (Path(file), table):
        if html and source and html.exists() and source.exists() and html.samefile(source):
            raise InputError(f"--html: {html} is an input of this report; name another file")
    if titles and not table:
        raise InputError("the options that name columns need a table; give one with --from")
    result = _analyse(file, table, titles, settings)
    if html:
        from stream.report.page import write_page

        write_page(result, html)
        print(f"Wrote {html}", file=sys.stderr)
    if json:
        print_json(msgspec.to_builtins(result))
    else:
        from stream.report.terminal import print_report

        print_report(result)


def _analyse(file: str, table: Path | None, titles: "ColumnTitles", settings: Settings) -> "Report":
    from stream.analysis.analysis import analyse
    from stream.experiment.catalog import Catalog
    from stream.experiment.file import Experiment
    from stream.tables.table import tally_table

    path = Path(file)
    is_file = path.is_file() or path.suffix.lower() == ".toml" or path.name != file
    experiment = Experiment.load(path) if is_file else None
    if experiment and table:
        catalog = Catalog.of(experiment)
        return analyse(experiment, catalog, tally_table(table, catalog, **titles))

    from stream.control.advice import live_report
    from stream.control.read import read_experiment

    # The live revision knows retired names and today's rules, whatever the file says by now.
    snapshot = read_experiment(settings, experiment.name if experiment else file)
    if table:
        tallies = tally_table(table, snapshot.catalog, **titles)
        return analyse(snapshot.experiment, snapshot.catalog, tallies, withdrawn=snapshot.withdrawn)
    if still_open := snapshot.counts.open:
        print(
            f"Left out until their {snapshot.experiment.window} window has passed: {still_open:,} open impressions",
            file=sys.stderr,
        )
    return live_report(settings, snapshot)
