"""Which part of an experiment a visitor is in."""

from enum import IntEnum
from typing import Literal, TypeAlias

ArmName: TypeAlias = Literal["bandit", "holdout", "off", "forced"]  # as decisions and impressions have it


class Arm(IntEnum):
    """The arms that a trial can have."""

    NONE = 0  # not given, or imported: learned from, but left out of lift
    BANDIT = 1
    HOLDOUT = 2


class Outside(IntEnum):
    """The arms of impressions that are only counted, and are never trials. Their codes go on from those of `Arm`."""

    OFF = 3  # the control, during a pause or for a visitor beyond the share
    FORCED = 4
