"""What a caller is told."""

from typing import Literal, TypeAlias

import msgspec

from stream.experiment.arm import ArmName
from stream.experiment.file import Layout

TokenStatus: TypeAlias = Literal[
    "kept",  # the decision is the token's
    "replaced",  # it pinned no layout that is allowed now, so the decision has a new one
    "overruled",  # by a pause, shipping, the share or `force`; it is handed back, to hold again afterwards
    "invalid",  # damaged, another experiment's or another visitor's
]


class Decision(msgspec.Struct, omit_defaults=True, gc=False):
    id: str  # for the impression, and for conversions to name
    layout: Layout
    arm: ArmName
    snapshot: int  # the sequence number of the snapshot that decided
    recorded: bool | None = None  # whether Kafka took the impression, if a client was asked to record one
    propensity: float | None = None  # the chance of this layout, if the experiment asks for it
    token: str | None = None  # to pass back for this visitor; None if a learner of 0.1.0 made the snapshot
    token_status: TokenStatus | None = None  # what became of the token that was passed
