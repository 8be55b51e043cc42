"""Visitors and ids as callers give them, and ids for decisions that have none."""

import os
from typing import TypeAlias
from uuid import UUID

import numpy as np

from stream.errors import InputError
from stream.events.ids import canonical

Key: TypeAlias = str | int | UUID  # a visitor or an id; `events.ids` says which spellings are the same

_KEYS = (str, int, UUID, np.integer)
_IDS_AT_A_TIME = 64

_spare_ids: list[str] = []


def spelling(key: Key | None) -> bytes:
    """The one spelling of a visitor or an id. It is empty for none, and for a placeholder."""
    if key is None:
        return b""
    text = canonical(key if type(key) is str else key_text(key, "visitor"))
    return text.encode() if text.isascii() else text.encode("utf-8", "backslashreplace")  # the first is quicker


def key_text(value: object, place: str) -> str:
    if isinstance(value, bool) or not isinstance(value, _KEYS):
        raise InputError(f"{place}: must be text or an integer, not {type(value).__name__}")
    return str(value)


def random_ids(count: int) -> list[str]:
    return os.urandom(16 * count).hex(" ", 16).split()


def random_id() -> str:
    """They are made ahead, since a call to the system for each would be a fifth of a decision's time."""
    try:
        return _spare_ids.pop()
    except IndexError:
        id, *rest = random_ids(_IDS_AT_A_TIME)
        _spare_ids.extend(rest)
        return id


def drop_spare_ids() -> None:
    """A forked process must not give out the same ids as its parent."""
    _spare_ids.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=drop_spare_ids)
