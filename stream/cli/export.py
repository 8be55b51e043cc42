"""`mvt-stream export`."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, BinaryIO, Literal

import typer

from stream.cli.options import Name, with_kafka
from stream.errors import InputError
from stream.kafka.settings import Settings


@with_kafka
def export(
    name: Name,
    settings: Settings,
    trials: Annotated[bool, typer.Option("--trials", help="One row for each trial.")] = False,
    out: Annotated[
        Path | None, typer.Option("--out", "--output", "-o", metavar="FILE", help="Default: standard output.")
    ] = None,
    format: Annotated[
        Literal["csv", "parquet"] | None,
        typer.Option(case_sensitive=False, help="Default: Parquet if FILE ends in .parquet, else CSV."),
    ] = None,
) -> None:
    """Write the settled trials: summed by hour, arm, layout and context, or one by one."""
    from stream.control.read import read_experiment, read_sums, read_trials
    from stream.tables.export import check_format, write_sums, write_trials

    format = format or ("parquet" if out and out.suffix.lower() == ".parquet" else "csv")
    check_format(format)
    if format == "parquet" and not trials:
        raise InputError("--trials: missing; only single trials are written as Parquet")
    if format == "parquet" and not out and sys.stdout.isatty():
        raise InputError("--out: missing; Parquet is not for a terminal")
    snapshot = read_experiment(settings, name)
    with _opened(out) as file:
        if trials:
            write_trials(file, snapshot.catalog, read_trials(settings, snapshot), format)
        else:
            write_sums(file, snapshot.catalog, read_sums(settings, snapshot))


@contextmanager
def _opened(out: Path | None) -> Iterator[BinaryIO]:
    if out is None:
        yield sys.stdout.buffer
        return
    try:
        is_device_or_pipe = out.exists() and not out.is_file()
        with open(out, "wb") if is_device_or_pipe else _replacing(Path(os.path.realpath(out))) as file:
            yield file
    except OSError as error:
        raise InputError(f"--out: {out}: {error.strerror}") from None


@contextmanager
def _replacing(target: Path) -> Iterator[BinaryIO]:
    """A file gets its name only once it is whole, so a failure leaves neither half an export nor a lost old one."""
    draft = target.with_name(f"{target.name}.part")
    try:
        with open(draft, "wb") as file:
            if target.exists():  # one that only its owner could read must stay so
                shutil.copymode(target, draft)
            yield file
        draft.replace(target)
    finally:
        if draft.is_file():
            draft.unlink()
