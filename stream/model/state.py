"""Storing the states of a model's parts as one."""

from stream.arrays import Packed


def under(**parts: dict[str, Packed]) -> dict[str, Packed]:
    """Each part's arrays, named after the part."""
    return {f"{part}.{name}": array for part, state in parts.items() for name, array in state.items()}


def part_of(state: dict[str, Packed], part: str) -> dict[str, Packed]:
    """What `under` was given for this part."""
    return {name.removeprefix(f"{part}."): array for name, array in state.items() if name.startswith(f"{part}.")}
