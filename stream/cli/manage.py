"""The commands that change experiments."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stream.cli.options import Json, Name, print_json, with_column_titles, with_kafka, with_options
from stream.errors import InputError
from stream.kafka.settings import INPUT_PARTITIONS, Settings

if TYPE_CHECKING:
    from stream.control.admin import Admin, Options, Result
    from stream.tables.header import ColumnTitles

Reason = Annotated[str, typer.Option(metavar="TEXT", help="Why, for `history`.")]
By = Annotated[
    str | None, typer.Option(metavar="NAME", envvar="MVT_BY", help="Who, for `history`. Default: your account.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
SlotVariant = Annotated[str, typer.Argument(metavar="SLOT=VARIANT")]

QUEUED_STATUS = 3

_OPTIONS = {
    "dry_run": Annotated[bool, typer.Option("--dry-run", help="Only print what would change.")],
    "reason": Reason,
    "by": By,
    "if_version": Annotated[
        int | None, typer.Option(metavar="N", help="Refuse if it has changed since `history --json` gave this version.")
    ],
    "queue": Annotated[bool, typer.Option("--queue", help="Exit with status 0 even if it has to wait for a learner.")],
    "json": Json,
}
_REMARKS = {
    "queued": ", and NOT in effect until a learner runs (`mvt-stream learn`)",
    "relearning": "; the report shows the change now, and `status` says when the posterior does",
}


def changes(command: Callable[..., Sequence["Result"]]) -> Callable[..., None]:
    """Turns a command's `options` parameter into those that every change takes, and prints its results."""

    @functools.wraps(command)
    def run(*, dry_run: bool | None, reason: str | None, queue: bool, json: bool, **given: Any) -> None:
        by, version = given.pop("by"), given.pop("if_version")
        options: Options = {"dry_run": bool(dry_run), "reason": reason or "", "by": by, "if_version": version}
        results = command(options=options, **given)
        _show(results, json)
        queued = {result.name for result in results if result.state == "queued"}
        if queued and not queue and command.__name__ in ("apply", "import_table"):
            queued &= _served(given["settings"])  # these two also set an experiment up, before its first learner
        if queued and not queue:
            raise typer.Exit(QUEUED_STATUS)

    return with_kafka(with_options(run, "options", _OPTIONS))


@changes
def apply(
    files: Annotated[list[Path], typer.Argument(metavar="FILE", help="Experiment files.")],
    settings: Settings,
    options: "Options",
    partitions: Annotated[int, typer.Option(min=1, help="For input topics that do not exist yet.")] = INPUT_PARTITIONS,
    if_changed: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Remember each file there, and skip it until it changes."),
    ] = None,
) -> list["Result"]:
    """Start or change experiments, and create or check the topics."""
    from stream.control.applied import apply_changed
    from stream.experiment.file import Experiment

    experiments = [Experiment.load(file) for file in files]
    if if_changed:
        return apply_changed(_admin(settings), experiments, if_changed, partitions, options)
    return _admin(settings).apply(experiments, partitions=partitions, **options)


@changes
def pause(name: Name, settings: Settings, options: "Options") -> list["Result"]:
    """Show everyone the control, at once. It needs no learner."""
    return [_admin(settings).pause(name, **options)]


@changes
def resume(name: Name, settings: Settings, options: "Options") -> list["Result"]:
    """End a pause."""
    return [_admin(settings).resume(name, **options)]


@changes
def share(
    name: Name,
    share: Annotated[float, typer.Argument(metavar="SHARE", help="From 0 to 1; write 10% as 0.1.")],
    settings: Settings,
    options: "Options",
) -> list["Result"]:
    """Change the share of visitors who take part. The rest see the control."""
    return [_admin(settings).set_share(name, share, **options)]


@changes
def ship(
    name: Name,
    settings: Settings,
    options: "Options",
    choices: Annotated[
        list[str] | None, typer.Argument(metavar="SLOT=VARIANT", help="The layout. Default: what the report advises.")
    ] = None,
    by_context: Annotated[bool, typer.Option("--by-context", help="Give each context its own best layout.")] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Go back to learning.")] = False,
) -> list["Result"]:
    """Stop the bandit, and serve what the report advises or the layout that you name."""
    if undo and choices:
        raise InputError("--undo takes no layout")
    admin = _admin(settings)
    layout = _layout(admin, name, choices) if choices else None if undo else ...
    return [admin.ship(name, layout, by_context=by_context, **options)]


@changes
def withdraw(name: Name, choice: SlotVariant, settings: Settings, options: "Options") -> list["Result"]:
    """Stop serving a variant, until it is restored."""
    admin = _admin(settings)
    return [admin.withdraw(name, *_layout(admin, name, [choice]).popitem(), **options)]


@changes
def restore(name: Name, choice: SlotVariant, settings: Settings, options: "Options") -> list["Result"]:
    """Bring back a variant that a person or a guardrail withdrew, or that was demoted."""
    admin = _admin(settings)
    return [admin.restore(name, *_layout(admin, name, [choice]).popitem(), **options)]


@changes
def ignore(
    name: Name,
    settings: Settings,
    options: "Options",
    start: Annotated[str, typer.Option("--from", metavar="TIME", help="Such as 2027-01-31T14:00:00Z. Included.")],
    end: Annotated[str, typer.Option("--to", metavar="TIME", help="Not included.")],
    undo: Annotated[bool, typer.Option("--undo", help="Take those trials back.")] = False,
) -> list["Result"]:
    """Leave a span of trials out of the posterior and the report."""
    return [_admin(settings).ignore(name, start, end, undo=undo, **options)]


@changes
def relearn(
    name: Name,
    settings: Settings,
    options: "Options",
    start: Annotated[str | None, typer.Option("--from", metavar="TIME", help="Count unknown trials from then.")] = None,
    end: Annotated[str | None, typer.Option("--to", metavar="TIME", help="And until then.")] = None,
) -> list["Result"]:
    """Learn the stored trials again. This takes back an experiment that was set aside."""
    if bool(start) != bool(end):
        raise InputError("give both --from and --to, or neither")
    return [_admin(settings).relearn(name, (start, end) if start and end else None, **options)]


@changes
def reset(name: Name, settings: Settings, options: "Options", yes: Yes = False) -> list["Result"]:
    """Forget all that an experiment has learned, and start it afresh."""
    question = f"Forget all that {name} has learned, and its trials?"
    return [_confirmed(settings, name, yes or options["dry_run"], question).reset(name, **options)]


@changes
def delete(name: Name, settings: Settings, options: "Options", yes: Yes = False) -> list["Result"]:
    """End an experiment. Workers then answer 404 for it."""
    question = f"Delete {name}, what it has learned and its trials?"
    return [_confirmed(settings, name, yes or options["dry_run"], question).delete(name, **options)]


@with_column_titles
@changes
def import_table(
    name: Name,
    table: Annotated[Path, typer.Argument(metavar="TABLE", help="A CSV file of past outcomes.")],
    settings: Settings,
    options: "Options",
    titles: "ColumnTitles",
) -> list["Result"]:
    """Fold a past test into an experiment. The same table counts once."""
    return [_admin(settings).warm_start(name, table, **options, **titles)]


def _served(settings: Settings) -> set[str]:
    from stream.control.read import read_experiments

    return set(read_experiments(settings))


def _layout(admin: "Admin", name: str, choices: Sequence[str]) -> dict[str, str]:
    for choice in choices:
        if "=" not in choice:
            raise InputError(f"{choice!r}: write each choice as slot=variant")
    # A slot's name may itself hold "=", so the experiment's own names are tried before the first "=".
    slots = admin.definition(name).experiment.slots
    known = {f"{slot}={variant}": (slot, variant) for slot, variants in slots.items() for variant in variants}
    layout: dict[str, str] = {}
    for slot, variant in (known.get(choice) or choice.partition("=")[::2] for choice in choices):
        if layout.setdefault(slot, variant) != variant:
            raise InputError(f"{slot!r} is given two variants, {layout[slot]!r} and {variant!r}; name only one")
    return layout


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
        remark = _REMARKS.get(result.state, "")
        if (result.state, result.changes) == ("queued", ["delete"]):
            remark = "; workers have stopped serving it, but its trials stay until a learner runs (`mvt-stream learn`)"
        print(f"{result.name}: {result.state}{remark}")
        for change in result.changes:
            print(f"  {change}")
