"""Errors, split by who must act."""

import difflib
from collections.abc import Collection


class InputError(ValueError):
    """The caller must change a file, a setting or a request. The message is one line that says how."""


class UnknownExperiment(InputError):
    """No experiment has that name: it was never applied, or it was deleted."""


class FormatError(InputError):
    """Stored bytes are damaged, or come from a newer release."""


class NewerFormat(FormatError):
    """Stored bytes are intact, but only a newer release can read them."""


class Unavailable(RuntimeError):
    """Kafka did not answer in time. Trying again is safe."""


def suggest(wrong: str, choices: Collection[str]) -> str:
    """The end of a message about a name that is not among `choices`."""
    close = difflib.get_close_matches(wrong[:200].lower(), choices, n=1)
    if close:
        return f"did you mean {close[0]!r}?"
    shown = ", ".join(repr(choice) for choice in list(choices)[:8])
    return f"use one of {shown}{', …' if len(choices) > 8 else ''}" if shown else "none is declared"
