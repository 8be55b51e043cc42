"""Tokens, with which a visitor keeps their page while workers remember nobody.

A token is text that needs no quoting in a cookie or a URL. Its parts are separated by dots:

    b42              the arm's first letter and the snapshot that decided; or "o" if it pins no layout
    Xk3fQaB-9wLp     a hash of each slot's name and variant, so that edits to other names do not spoil it
    p0.0375          the propensity, if there is one (written with a "~" for the point)
    s9f1c…           the seed, if there is no visitor: it keeps an anonymous browser on its side of the share
    5be0…            the signature: keyed BLAKE2s, over the experiment's name, all of the above and the visitor
"""

import base64
from array import array
from functools import lru_cache
from hashlib import blake2s
from hmac import compare_digest

import msgspec
from xxhash import xxh3_64_digest

from stream.decide.layouts import REMEMBERED_LAYOUTS
from stream.decide.search import Search
from stream.experiment.arm import ArmName
from stream.experiment.file import MAX_SLOTS
from stream.records.secret import Secret

_NAME_LENGTH = 6  # 36 bits
_SIGNATURE_BYTES = 8  # it can be guessed at only by asking a worker, one request for each guess
_MAX_LENGTH = 128 + _NAME_LENGTH * MAX_SLOTS
_ARMS: dict[str, ArmName] = {"b": "bandit", "h": "holdout"}


class Pin(msgspec.Struct, gc=False):
    """An earlier decision."""

    arm: ArmName
    snapshot: int
    picks: list[int]  # those of its variants that the experiment still has
    row: bytes | None  # the same as a row; None if an edit has left them incomplete or forbidden
    propensity: float | None


class Ticket(msgspec.Struct, gc=False):
    """What a genuine token says."""

    pin: Pin | None  # None if it has no layout
    seed: int | None


class Tokens:
    """For one snapshot. A visitor is given as the bytes of their id's canonical spelling, which are empty for none."""

    def __init__(self, secret: Secret, experiment: str, sequence: int, search: Search) -> None:
        self._signer = blake2s(f"{experiment}\0".encode(), key=secret.key, digest_size=_SIGNATURE_BYTES).copy
        self._starts = {"bandit": f"b{sequence}.", "holdout": f"h{sequence}.", "off": "o"}
        self._names = _names_of(search)

    def issue(self, arm: ArmName, row: bytes, propensity: float | None, visitor: bytes, seed: int) -> str:
        """`row` has the bytes of the picks, and is empty for the arm "off"."""
        body, shared = self._begun(arm, row)
        signer, more = shared.copy(), ""
        if propensity is not None:
            more = f"p{propensity!r}".replace(".", "~") + "."
        if not visitor:
            more += f"s{seed:x}."
        signer.update(more.encode() + b"\0" + visitor)
        return body + more + signer.hexdigest()

    def read(self, token: object, visitor: bytes) -> Ticket | None:
        """None unless this experiment gave it to this visitor. Nothing is parsed until that is known."""
        if not isinstance(token, str) or len(token) > _MAX_LENGTH or not token.isascii() or "\0" in token:
            return None
        body, signature = token[: -2 * _SIGNATURE_BYTES], token[-2 * _SIGNATURE_BYTES :]
        signer = self._signer()
        signer.update(body.encode() + b"\0" + visitor)
        return self._names.ticket(body) if compare_digest(signature, signer.hexdigest()) else None

    @lru_cache(REMEMBERED_LAYOUTS)  # noqa: B019
    def _begun(self, arm: ArmName, row: bytes) -> tuple[str, blake2s]:
        """The start that many visitors' tokens share, and a signer that has been given it."""
        body, signer = self._starts[arm] + self._names.spell(row), self._signer()
        signer.update(body.encode())
        return body, signer


class _Names:
    """Between picks and their part of a token."""

    def __init__(self, search: Search) -> None:
        self._of_pick = [_hashed(slot, variant) for slot, variants in search.picks.items() for variant in variants]
        self._pick_of = {name: pick for pick, name in enumerate(self._of_pick)}
        self._search = search

    def ticket(self, body: str) -> Ticket:
        start, *parts, _ = body.split(".")
        seed = int(parts.pop()[1:], 16) if len(parts) > (start != "o") and parts[-1][0] == "s" else None
        if start == "o":
            return Ticket(None, seed)
        propensity = float(parts[1][1:].replace("~", ".")) if len(parts) > 1 else None
        return Ticket(Pin(_ARMS[start[0]], int(start[1:]), *self._layout(parts[0]), propensity), seed)

    def spell(self, row: bytes) -> str:
        return "".join(map(self._of_pick.__getitem__, array("q", row))) + "."

    @lru_cache(REMEMBERED_LAYOUTS)  # noqa: B019
    def _layout(self, text: str) -> tuple[list[int], bytes | None]:
        """Slots are always in the order of their names."""
        names = (text[start : start + _NAME_LENGTH] for start in range(0, len(text), _NAME_LENGTH))
        picks = [self._pick_of[name] for name in names if name in self._pick_of]
        is_allowed = len(picks) == len(self._search.slots) and not self._search.is_forbidden(set(picks))
        return picks, array("q", picks).tobytes() if is_allowed else None


def _hashed(slot: str, variant: str) -> str:
    return base64.urlsafe_b64encode(xxh3_64_digest(f"{slot}\0{variant}".encode())).decode()[:_NAME_LENGTH]


# Snapshots arrive every second, and their names seldom change.
_names_of = lru_cache(maxsize=1024)(_Names)
