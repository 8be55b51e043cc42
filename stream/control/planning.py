"""Turns what a caller asks for into a command, having checked all that can be checked before it is sent."""

import getpass
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import TypedDict

from stream.control.sending import Planned
from stream.decide.feasible import check_a_layout_is_left
from stream.errors import InputError, UnknownExperiment, suggest
from stream.experiment.actions import Action, Apply, Command, Withdraw, version_after
from stream.experiment.revisions import carry_out, controls_kept
from stream.records.command_log import ReplayedCommands
from stream.records.commands import Queued

MAX_REASON = 500
MAX_BY = 100


class Options(TypedDict, total=False):
    """What any change may be given."""

    reason: str  # for the history
    by: str | None  # the same; by default, the account that runs this program
    if_version: int | None  # raise Conflict if it has changed since it had this `Admin.version`; 0 if it was absent
    dry_run: bool


def plan(name: str, action: Action, group: str, now: ReplayedCommands, options: Options) -> Planned:
    """Raises InputError for whatever would be refused if no other command came first."""
    for key in options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {key!r}")
    if_version = options.get("if_version")
    if if_version is not None and (type(if_version) is not int or not 0 <= if_version <= now.version):
        raise InputError(f"if_version: {name!r} has had no version {if_version!r:.40}; its latest is {now.version}")
    if if_version == 0 and now.definition is None:
        if_version = now.version  # a deleted experiment of this name is no obstacle
    who, why = author(options.get("by")), checked_reason(options.get("reason", ""))
    command = Command(name, action, uuid.uuid4().hex, group, who, why, if_version)
    version_after(command, now.version, now.version)
    definition, changes = carry_out(command, now.definition)
    if definition and isinstance(action, Apply | Withdraw):
        check_a_layout_is_left(definition)
    if definition and isinstance(action, Apply) and if_version is None:
        return Planned(Queued(command), changes, controls_kept(definition, action.experiment))
    return Planned(Queued(command), changes)


def checked_reason(reason: str) -> str:
    if not isinstance(reason, str):
        raise InputError(f"reason: must be text, not {type(reason).__name__}")
    if len(reason) > MAX_REASON:
        raise InputError(f"--reason: has {len(reason):,} characters; keep to {MAX_REASON}")
    return _storable(reason)


def account() -> str:
    """The one that runs this program."""
    with suppress(KeyError, OSError):  # a container's user may have no name
        return getpass.getuser()[:MAX_BY]
    return "unknown"


def author(by: str | None) -> str:
    if by is not None and (not isinstance(by, str) or not by.strip() or len(by) > MAX_BY or by == "learner"):
        raise InputError(f"--by: give a name of 1 to {MAX_BY} characters, other than 'learner'")
    return _storable(by or account())


def check_known(name: str, known: Mapping[str, object]) -> None:
    if name not in known:
        hint = suggest(name, known) if known else "start it with `mvt-stream apply`"
        raise UnknownExperiment(f"no experiment is called {name!r}; {hint}")


def _storable(text: str) -> str:
    """A terminal that is not set to UTF-8 gives text that cannot be encoded, and that must not stop a pause."""
    return text.encode(errors="replace").decode()
