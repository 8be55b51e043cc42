"""`apply --if-changed`: a file that is applied at every start must not undo edits that were made in other ways."""

import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from stream.control.admin import Admin, Options, Result
from stream.errors import InputError
from stream.experiment.file import Experiment


def apply_changed(
    admin: Admin, experiments: Sequence[Experiment], folder: Path, partitions: int, options: Options
) -> list[Result]:
    """Applies those that do not exist, and those that differ from what was last applied with this folder."""
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"--if-changed: {folder} must be a folder that can be written to")

    def copy_of(experiment: Experiment) -> Path:
        return folder / f"{experiment.name}.json"

    def is_changed(experiment: Experiment) -> bool:
        copy = copy_of(experiment)
        return experiment.name not in running or not copy.exists() or copy.read_bytes() != _content(experiment)

    running = admin.definitions()
    changed = list(filter(is_changed, experiments))
    results = {result.name: result for result in admin.apply(changed, partitions=partitions, **options)}
    for experiment in () if options.get("dry_run") else changed:
        copy_of(experiment).write_bytes(_content(experiment))
    return [results.get(each.name) or Result(each.name, [], "unchanged") for each in experiments]


def _content(experiment: Experiment) -> bytes:
    return msgspec.json.encode(experiment)
