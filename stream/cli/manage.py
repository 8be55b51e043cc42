"""The commands that change experiments."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stream.cli.options import Json, Name, print_json, with_column_titles, with_kafka
from stream.errors import InputError
from stream.kafka.settings import INPUT_PARTITIONS, Settings

if TYPE_CHECKING:
    from stream.control.admin import Admin, Result
    from stream.tables.header import ColumnTitles

DryRun = Annotated[bool, typer.Option("--dry-run", help="Only print what would change.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]


@with_kafka
def apply(
    files: Annotated[list[Path], typer.Argument(metavar="FILE", help="Experiment files.")],
    settings: Settings,
    dry_run: DryRun = False,
    partitions: Annotated[int, typer.Option(min=1, help="For input topics that do not exist yet.")] = INPUT_PARTITIONS,
    json: Json = False,
) -> None:
    """Start or change experiments, and create or check the topics."""
    from stream.experiment.file import Experiment

    experiments = [Experiment.load(file) for file in files]
    _show(_admin(settings).apply(experiments, dry_run=dry_run, partitions=partitions), json)


@with_kafka
def ship(
    name: Name,
    settings: Settings,
    choices: Annotated[
        list[str] | None, typer.Argument(metavar="SLOT=VARIANT", help="The layout. Default: the best one.")
    ] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Go back to learning.")] = False,
    json: Json = False,
) -> None:
    """Pin every worker to one layout."""
    from stream.control.read import read_experiment
    from stream.decide.policy import Policy

    if undo and choices:
        raise InputError("--undo takes no layout")
    for choice in choices or ():
        if "=" not in choice:
            raise InputError(f"{choice!r}: write each choice as slot=variant")
    layout = None if undo else {slot: variant for slot, _, variant in (c.partition("=") for c in choices or ())}
    if layout == {}:
        snapshot = read_experiment(settings, name)
        counts = snapshot.counts
        if not counts.converted + counts.open_converted + counts.imported:
            raise InputError(f"{name!r} has had no conversion, so no layout is best; name one as slot=variant ...")
        layout = Policy(snapshot).best()
    _show([_admin(settings).ship(name, layout)], json)


@with_kafka
def reset(name: Name, settings: Settings, yes: Yes = False, json: Json = False) -> None:
    """Forget all that an experiment has learned, and start it afresh."""
    _show([_confirmed(settings, name, yes, f"Forget all that {name} has learned, and its tallies?").reset(name)], json)


@with_kafka
def delete(name: Name, settings: Settings, yes: Yes = False, json: Json = False) -> None:
    """End an experiment. Workers then answer 404 for it."""
    _show([_confirmed(settings, name, yes, f"Delete {name}, what it has learned and its tallies?").delete(name)], json)


@with_kafka
@with_column_titles
def import_table(
    name: Name,
    table: Annotated[Path, typer.Argument(metavar="TABLE", help="A CSV file of past outcomes.")],
    settings: Settings,
    titles: "ColumnTitles",
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    """Fold a past test into an experiment. The same table counts once."""
    _show([_admin(settings).warm_start(name, table, dry_run=dry_run, **titles)], json)


def _admin(settings: Settings) -> "Admin":
    from stream.control.admin import Admin

    return Admin(settings)


def _confirmed(settings: Settings, name: str, yes: bool, question: str) -> "Admin":
    admin = _admin(settings)
    admin.definition(name)
    try:
        if yes or typer.confirm(question, err=True):
            return admin
    except typer.Abort:
        typer.echo(err=True)
    raise InputError("not confirmed, so nothing was changed; --yes skips the question")


def _show(results: Sequence["Result"], json: bool) -> None:
    if json:
        print_json({"experiments": [result._asdict() for result in results]})
        return
    for result in results:
        queued = " until a learner runs (`mvt-stream learn`)" if result.state == "queued" else ""
        print(f"{result.name}: {result.state}{queued}")
        for change in result.changes:
            print(f"  {change}")
