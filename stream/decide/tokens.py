"""Tokens, with which a visitor keeps their page while workers remember nobody.

A token is text that needs no quoting in a cookie or a URL. Its parts are separated by dots:

    b42              the arm's first letter and the snapshot that decided; or "o" if it pins no layout
    Xk3fQaB-9wLp     a hash of each slot's name and variant, so that edits to other names do not spoil it
    p0.0375          the propensity, if there is one (written with a "~" for the point)
    s9f1c…           the seed, if there is no visitor: it keeps an anonymous browser on its side of the share
    5be0…            the signature: keyed BLAKE2s, over the experiment's name, all of the above and the visitor
"""

import base64
import re
from array import array
from functools import lru_cache
from hashlib import blake2s
from hmac import compare_digest
from typing import NamedTuple

from xxhash import xxh3_64_digest

from stream.decide.decision import Arm
from stream.decide.search import Search
from stream.experiment.file import MAX_SLOTS
from stream.records.secret import Secret

_NAME_LENGTH = 6  # 36 bits
_SIGNATURE_BYTES = 8  # it can be guessed at only by asking a worker, one request for each guess
_ARMS: dict[str, Arm] = {"b": "bandit", "h": "holdout"}
_TOKEN = re.compile(
    rf"((?:o|([bh])([0-9]{{1,20}})\.([\w-]{{1,{_NAME_LENGTH * MAX_SLOTS}}})(?:\.p([0-9e~-]{{1,30}}))?)"
    rf"(?:\.s([0-9a-f]{{1,16}}))?\.)([0-9a-f]{{{2 * _SIGNATURE_BYTES}}})",
    re.ASCII,
)


class Pin(NamedTuple):
    """An earlier decision."""

    arm: Arm
    snapshot: int
    picks: bytes  # one row
    propensity: float | None


class Ticket(NamedTuple):
    """What a genuine token says."""

    pin: Pin | None  # None if it has no layout, or if an edit has left it incomplete or forbidden
    seed: int | None


class Tokens:
    """For one snapshot. A visitor is given as the bytes of their id's canonical spelling, which are empty for none."""

    def __init__(self, secret: Secret, experiment: str, sequence: int, search: Search) -> None:
        self._signer = blake2s(f"{experiment}\0".encode(), key=secret.key, digest_size=_SIGNATURE_BYTES).copy
        self._starts = {arm: f"{letter}{sequence}." for letter, arm in _ARMS.items()}
        self._names = _names_of(search)

    def pinning(self, arm: Arm, picks: bytes, propensity: float | None, visitor: bytes, seed: int) -> str:
        """`picks` are the bytes of one row."""
        body = self._starts[arm] + self._names.spell(picks)
        if propensity is not None:
            body += f"p{propensity!r}".replace(".", "~") + "."
        if not visitor:
            body += f"s{seed:x}."
        return body + self._signature(body, visitor)

    def blank(self, visitor: bytes, seed: int) -> str:
        """One that pins no layout."""
        body = "o." if visitor else f"o.s{seed:x}."
        return body + self._signature(body, visitor)

    def read(self, token: object, visitor: bytes) -> Ticket | None:
        """None unless this experiment gave it to this visitor."""
        if not isinstance(token, str) or (parts := _TOKEN.fullmatch(token)) is None:
            return None
        body, letter, snapshot, names, propensity, seed, signature = parts.groups()
        if not compare_digest(signature, self._signature(body, visitor)):
            return None
        pin = None
        if letter and (picks := self._names.picks(names)):
            pin = Pin(_ARMS[letter], int(snapshot), picks, float(propensity.replace("~", ".")) if propensity else None)
        return Ticket(pin, int(seed, 16) if seed else None)

    def _signature(self, body: str, visitor: bytes) -> str:
        signer = self._signer()
        signer.update(b"%b\0%b" % (body.encode(), visitor))
        return signer.hexdigest()


class _Names:
    """Between a row of picks and its part of a token."""

    def __init__(self, search: Search) -> None:
        self._of_pick = [_hashed(slot, variant) for slot, variants in search.picks.items() for variant in variants]
        self._pick_of = {name: pick for pick, name in enumerate(self._of_pick)}
        self._search = search
        self.spell = lru_cache(maxsize=512)(self._spell)
        self.picks = lru_cache(maxsize=512)(self._picks)

    def _spell(self, row: bytes) -> str:
        return "".join(map(self._of_pick.__getitem__, memoryview(row).cast("q"))) + "."

    def _picks(self, text: str) -> bytes | None:
        """None unless they are a whole layout that the rules allow. Slots are always in the order of their names."""
        names = (text[start : start + _NAME_LENGTH] for start in range(0, len(text), _NAME_LENGTH))
        picks = array("q", (self._pick_of[name] for name in names if name in self._pick_of))
        is_allowed = len(picks) == len(self._search.slots) and not self._search.is_forbidden(set(picks))
        return picks.tobytes() if is_allowed else None


def _hashed(slot: str, variant: str) -> str:
    return base64.urlsafe_b64encode(xxh3_64_digest(f"{slot}\0{variant}".encode())).decode()[:_NAME_LENGTH]


# Snapshots arrive every second, and their names seldom change.
_names_of = lru_cache(maxsize=1024)(_Names)
