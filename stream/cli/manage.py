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
Reason = Annotated[str, typer.Option(metavar="TEXT", help="Why, for `history`.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]

_REMARKS = {
    "queued": " until a learner runs (`mvt-stream learn`)",
    "relearning": "; the report shows the change now, and `status` says when the posterior does",
}


@with_kafka
def apply(
    files: Annotated[list[Path], typer.Argument(metavar="FILE", help="Experiment files.")],
    settings: Settings,
    dry_run: DryRun = False,
    partitions: Annotated[int, typer.Option(min=1, help="For input topics that do not exist yet.")] = INPUT_PARTITIONS,
    reason: Reason = "",
    json: Json = False,
) -> None:
    """Start or change experiments, and create or check the topics."""
    from stream.experiment.file import Experiment

    experiments = [Experiment.load(file) for file in files]
    _show(_admin(settings).apply(experiments, dry_run=dry_run, partitions=partitions, reason=reason), json)


@with_kafka
def ship(
    name: Name,
    settings: Settings,
    choices: Annotated[
        list[str] | None, typer.Argument(metavar="SLOT=VARIANT", help="The layout. Default: what the report advises.")
    ] = None,
    by_context: Annotated[bool, typer.Option("--by-context", help="Give each context its own best layout.")] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Go back to learning.")] = False,
    reason: Reason = "",
    json: Json = False,
) -> None:
    """Stop the bandit, and serve what the report advises or the layout that you name."""
    if undo and choices:
        raise InputError("--undo takes no layout")
    admin = _admin(settings)
    layout = _layout(admin, name, choices) if choices else None if undo else ...
    _show([admin.ship(name, layout, by_context=by_context, reason=reason)], json)


@with_kafka
def restore(
    name: Name,
    choice: Annotated[str, typer.Argument(metavar="SLOT=VARIANT", help="As `status` lists it.")],
    settings: Settings,
    reason: Reason = "",
    json: Json = False,
) -> None:
    """Bring back a variant that a guardrail withdrew."""
    admin = _admin(settings)
    ((slot, variant),) = _layout(admin, name, [choice]).items()
    _show([admin.restore(name, slot, variant, reason=reason)], json)


@with_kafka
def ignore(
    name: Name,
    settings: Settings,
    start: Annotated[str, typer.Option("--from", metavar="TIME", help="Such as 2027-01-31T14:00:00Z. Included.")],
    end: Annotated[str, typer.Option("--to", metavar="TIME", help="Not included.")],
    undo: Annotated[bool, typer.Option("--undo", help="Take those trials back.")] = False,
    dry_run: DryRun = False,
    reason: Reason = "",
    json: Json = False,
) -> None:
    """Leave a span of trials out of the posterior and the report."""
    _show([_admin(settings).ignore(name, start, end, undo=undo, dry_run=dry_run, reason=reason)], json)


@with_kafka
def relearn(
    name: Name,
    settings: Settings,
    start: Annotated[str | None, typer.Option("--from", metavar="TIME", help="Count unknown trials from then.")] = None,
    end: Annotated[str | None, typer.Option("--to", metavar="TIME", help="And until then.")] = None,
    reason: Reason = "",
    json: Json = False,
) -> None:
    """Learn the stored trials again. This takes back an experiment that was set aside."""
    if bool(start) != bool(end):
        raise InputError("give both --from and --to, or neither")
    _show([_admin(settings).relearn(name, (start, end) if start and end else None, reason=reason)], json)


@with_kafka
def reset(name: Name, settings: Settings, yes: Yes = False, reason: Reason = "", json: Json = False) -> None:
    """Forget all that an experiment has learned, and start it afresh."""
    admin = _confirmed(settings, name, yes, f"Forget all that {name} has learned, and its trials?")
    _show([admin.reset(name, reason=reason)], json)


@with_kafka
def delete(name: Name, settings: Settings, yes: Yes = False, reason: Reason = "", json: Json = False) -> None:
    """End an experiment. Workers then answer 404 for it."""
    admin = _confirmed(settings, name, yes, f"Delete {name}, what it has learned and its trials?")
    _show([admin.delete(name, reason=reason)], json)


@with_kafka
@with_column_titles
def import_table(
    name: Name,
    table: Annotated[Path, typer.Argument(metavar="TABLE", help="A CSV file of past outcomes.")],
    settings: Settings,
    titles: "ColumnTitles",
    dry_run: DryRun = False,
    reason: Reason = "",
    json: Json = False,
) -> None:
    """Fold a past test into an experiment. The same table counts once."""
    _show([_admin(settings).warm_start(name, table, dry_run=dry_run, reason=reason, **titles)], json)


def _layout(admin: "Admin", name: str, choices: Sequence[str]) -> dict[str, str]:
    for choice in choices:
        if "=" not in choice:
            raise InputError(f"{choice!r}: write each choice as slot=variant")
    # A slot's name may itself hold "=", so the experiment's own names are tried before the first "=".
    slots = admin.definition(name).experiment.slots
    known = {f"{slot}={variant}": (slot, variant) for slot, variants in slots.items() for variant in variants}
    return dict(known.get(choice) or choice.partition("=")[::2] for choice in choices)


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
        print(f"{result.name}: {result.state}{_REMARKS.get(result.state, '')}")
        for change in result.changes:
            print(f"  {change}")
