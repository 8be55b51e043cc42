"""Which part of an experiment a visitor is in."""

from enum import IntEnum


class Arm(IntEnum):
    NONE = 0  # not given, or imported: learned from, but left out of lift
    BANDIT = 1
    HOLDOUT = 2
