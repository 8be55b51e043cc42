"""The key that signs an experiment's tokens. It travels in the snapshot, so workers need no setting for it."""

from hashlib import blake2s

_BYTES = 16


class Secret:
    """Neither a Struct nor bytes, so that printing or encoding whatever holds one cannot show it."""

    __slots__ = ("key",)

    def __init__(self, key: bytes) -> None:
        self.key = key

    @classmethod
    def derived(cls, group_key: bytes, name: str, started_ms: int) -> "Secret":
        """It outlives a reset. An experiment that is deleted and started again gets another."""
        return cls(blake2s(f"{started_ms} {name}".encode(), key=group_key, digest_size=_BYTES).digest())

    def __repr__(self) -> str:
        return "Secret(…)"
