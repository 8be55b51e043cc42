"""Dotted paths into a decoded record."""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from stream.errors import InputError

Path: TypeAlias = tuple[str, ...]

MAX_DEPTH = 16
_MAX_LENGTH = 1_000
_DOT = re.compile(r"(?<!\\)\.")


def parse_path(text: object, place: str) -> Path:
    """A dot that is part of a key has a backslash before it."""
    if not isinstance(text, str):
        raise InputError(
            f'{place}: must be a path in quotes, such as "properties.total"; fixed values go in `constants`'
        )
    path = tuple(key.replace("\\.", ".") for key in _DOT.split(text))
    if not all(path) or not text.isprintable() or re.search(r"\[\d*\]|^\$\.", text):
        raise InputError(
            f'{place}: {text[:60]!r} is not a path; write keys with dots between, as in "products.0.price"'
        )
    if len(path) > MAX_DEPTH or len(text) > _MAX_LENGTH:
        raise InputError(f"{place}: a path may have {MAX_DEPTH} keys and {_MAX_LENGTH:,} characters")
    return path


def spell_path(path: Path) -> str:
    return ".".join(key.replace(".", "\\.") for key in path)


def lookup(node: Any, path: Path) -> Any:
    """None if the record has nothing there. A number takes an item of a list, counting from 0."""
    for key in path:
        if type(node) is dict or isinstance(node, Mapping):
            node = node.get(key)
        elif type(node) is list and key.isdecimal() and int(key) < len(node):
            node = node[int(key)]
        else:
            return None
    return node
