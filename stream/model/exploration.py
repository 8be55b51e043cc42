"""How widely to draw from the posterior.

Plain Thompson sampling explores far more than pays within the traffic that most pages have, so draws start at half of
the posterior's width. That alone would now and then settle on a wrong leader for good. So a few visitors get wider
ones, and all widths grow with the evidence, when trying a runner-up has become cheap.

Evidence is counted as Fisher information, which is about 0.02 for each trial at a rate of 0.2%, 0.16 at 3% and 0.64 at
50%. A page with rare conversions or many variants therefore stays narrow for longer.
"""

import numpy as np

from stream.arrays import Singles

PAIR_WIDTH = 0.85  # pairs are many, and trying them all costs more than it finds
# A draw's spread as a multiple of the posterior's (second list), by log10 of the information per variant (first list).
_WIDTH_BY_DECADE = ([2.0, 3.5, 4.5], [0.45, 0.75, 1.1])
_SPREAD = np.array([1, 1, 1, 1, 1, 1, 1, 2])  # each visitor gets one of these multiples of it


def widths(information: float, variants: int) -> Singles:
    """For `Posterior.widths`."""
    found: Singles = (np.interp(np.log10(1 + information / variants), *_WIDTH_BY_DECADE) * _SPREAD).astype(np.float32)
    return found
