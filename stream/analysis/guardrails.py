"""Which layouts keep the guardrails, which break one, and of which the data cannot tell yet.

Each guardrail's metric gets a fit of its own. There, variants' effects are not shrunk towards each other: one harmful
variant among many harmless ones would be pulled in, and a guardrail would seem to hold for lack of data.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from stream.analysis.design import Design
from stream.analysis.fit import Fit
from stream.analysis.layouts import Layouts
from stream.analysis.outcomes import Outcomes
from stream.analysis.rates import estimate
from stream.analysis.result import GuardrailCheck, RuledOut
from stream.arrays import Codes, Flags, Floats
from stream.experiment.file import Experiment
from stream.experiment.goal import Guardrail
from stream.records.withdrawals import Withdrawal


class Guardrails:
    """`ruled_out` lists the variants that were withdrawn, or that break a guardrail when swapped into the control.

    `avoided` marks the same variants among the design's levels.
    """

    def __init__(
        self,
        experiment: Experiment,
        design: Design,
        layouts: Layouts,
        outcomes: Mapping[str, Outcomes],
        withdrawn: Sequence[Withdrawal],
    ) -> None:
        assert layouts.control is not None  # an experiment with guardrails has one
        self._bounds, self._layouts, self._control = experiment.guardrails, layouts, layouts.control
        self._fits = {
            metric: Fit(design, own, layouts.retired, shrink_variants=False)
            for metric, own in outcomes.items()
            if len(own.cells)
        }
        self.ruled_out: list[RuledOut] = []
        self.avoided, self._withdrawn = np.zeros((2, len(layouts.retired)), np.bool_)
        swaps, gone = list(layouts.swaps(self._control)), {(each.slot, each.variant) for each in withdrawn}
        if swaps:
            _, breaks = self._judge(np.array([codes for _, _, codes in swaps]))
            for (slot, variant, _), broken in zip(swaps, breaks.T, strict=True):
                level, is_withdrawn = layouts.level(slot, variant), (slot, variant) in gone
                self.avoided[level], self._withdrawn[level] = is_withdrawn or broken.any(), is_withdrawn
                if self.avoided[level]:
                    metrics = [metric for metric, found in zip(self._bounds, broken, strict=True) if found]
                    self.ruled_out.append(RuledOut(slot, variant, is_withdrawn, metrics))

    def allows(self, layouts: Codes) -> Flags:
        """Whether each may be advised. With a harmful variant, that takes proof that the rest makes up for it."""
        holds, breaks = self._judge(layouts)
        suspect = self._layouts.having(layouts, self.avoided) & ~holds.all(axis=0)
        return np.asarray(~(breaks.any(axis=0) | suspect | self._layouts.having(layouts, self._withdrawn)))

    def checks(self, layout: Codes) -> list[GuardrailCheck]:
        found = []
        holds, breaks = self._judge(layout[None])
        for (metric, bounds), held, broken in zip(self._bounds.items(), holds[:, 0], breaks[:, 0], strict=True):
            figures = []
            if metric in self._fits:
                own, control = self._rates(metric, layout[None])
                figures = [estimate(own[0] / control - 1), estimate(own[0]), estimate(control)]
            found.append(
                GuardrailCheck(
                    metric,
                    bounds.at_most,
                    bounds.at_least,
                    "holds" if held else "breaks" if broken else "unknown",
                    *figures,
                )
            )
        return found

    def _judge(self, layouts: Codes) -> tuple[Flags, Flags]:
        """For each guardrail and layout: whether the interval is wholly within the bounds, and wholly beyond one."""
        holds, breaks = np.zeros((2, len(self._bounds), len(layouts)), np.bool_)
        for index, (metric, bounds) in enumerate(self._bounds.items()):
            if metric in self._fits:
                own, control = self._rates(metric, layouts)
                holds[index], breaks[index] = _against(bounds, *np.quantile(own / control, [0.025, 0.975], axis=1))
        return holds | (layouts == self._control).all(axis=1), breaks

    def _rates(self, metric: str, layouts: Codes) -> tuple[Floats, Floats]:
        """Draws for the layouts and for the control. A layout gets the same ones whatever it is listed with."""
        fit = self._fits[metric]
        draws = fit.rates.of_layouts(np.vstack([layouts, self._control]), fit.audience, fewest_contexts=True)
        return draws[:-1], draws[-1]


def _against(bounds: Guardrail, low: Floats, high: Floats) -> tuple[Flags, Flags]:
    lowest, highest = bounds.lowest_ratio or 0.0, bounds.highest_ratio or np.inf
    return (low >= lowest) & (high <= highest), (low > highest) | (high < lowest)
