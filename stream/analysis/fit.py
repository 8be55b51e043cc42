"""One outcome's posterior: the goal's rate, its value, or a guardrail's rate."""

import numpy as np

from stream.analysis.design import Design
from stream.analysis.joint import fit_joint
from stream.analysis.outcomes import Outcomes
from stream.analysis.rates import Audience, Rates
from stream.arrays import Codes, Flags, Floats


class Fit:
    """`outcomes` must have a row."""

    def __init__(self, design: Design, outcomes: Outcomes, retired: Flags, *, shrink_variants: bool = True) -> None:
        self.outcomes = outcomes
        self.joint = fit_joint(design, outcomes, retired, np.random.default_rng(0), shrink_variants)
        self.audience, self.rates = Audience.of(design, outcomes), Rates(design, self.joint, outcomes)

    def draws(self, layouts: Codes) -> Floats:
        """A row for each layout: its mean outcome, had all the traffic seen it."""
        return self.rates.of_layouts(layouts, self.audience)
