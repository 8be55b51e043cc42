"""Which layouts keep the guardrails, which break one, and of which the data cannot tell yet.

Each guardrail's metric gets a fit of its own. There, variants' effects are not shrunk towards each other: one harmful
variant among many harmless ones would be pulled in, and a guardrail would seem to hold for lack of data.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from stream.analysis.intervals import at_every_look, estimate, every_look_bounds
from stream.analysis.layouts import Layouts
from stream.analysis.plan_rule import PlanRule
from stream.analysis.rates import Rates
from stream.analysis.result import GuardrailCheck, GuardrailStatus, RuledOut
from stream.arrays import Codes, Flags, Floats
from stream.experiment.file import Experiment
from stream.experiment.goal import Guardrail
from stream.records.withdrawals import Withdrawal


class GuardrailEstimates:
    """`ruled_out` lists the variants that were withdrawn, or that break a guardrail when swapped into the control.

    `avoided` marks the same variants among the design's levels. `rates` lacks a metric that has no outcomes to compare.
    """

    def __init__(
        self, experiment: Experiment, layouts: Layouts, rates: Mapping[str, Rates], withdrawn: Sequence[Withdrawal]
    ) -> None:
        assert layouts.control is not None  # an experiment with guardrails has one
        self._bounds, self._layouts, self._control, self._rates = experiment.guardrails, layouts, layouts.control, rates
        self._of_control = {metric: own.of_layouts(self._control[None])[0] for metric, own in rates.items()}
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

    def checks(self, rules: Sequence[PlanRule]) -> list[GuardrailCheck]:
        """Of serving by these rules."""
        found, is_control = [], all((rule.layout == self._control).all() for rule in rules)
        for metric, bounds in self._bounds.items():
            figures, held, broken = [], is_control, False
            if metric in self._rates:
                own, control = self._rates[metric].of_rules(rules), self._of_control[metric]
                figures = [at_every_look(own / control - 1), estimate(own), estimate(control)]
                if not is_control:
                    held, broken = (each[0] for each in _against(bounds, own[None] / control))
            status: GuardrailStatus = "holds" if held else "breaks" if broken else "unknown"
            found.append(GuardrailCheck(metric, bounds.at_most, bounds.at_least, status, *figures))
        return found

    def _judge(self, layouts: Codes) -> tuple[Flags, Flags]:
        """For each guardrail and layout: whether the interval is wholly within the bounds, and wholly beyond one."""
        holds, breaks = np.zeros((2, len(self._bounds), len(layouts)), np.bool_)
        for index, (metric, bounds) in enumerate(self._bounds.items()):
            if metric in self._rates:
                ratios = self._rates[metric].of_layouts(layouts) / self._of_control[metric]
                holds[index], breaks[index] = _against(bounds, ratios)
        is_control = (layouts == self._control).all(axis=1)
        return holds | is_control, breaks & ~is_control


def _against(bounds: Guardrail, ratios: Floats) -> tuple[Flags, Flags]:
    low, _, high = every_look_bounds(ratios - 1) + 1
    lowest, highest = bounds.lowest_ratio or 0.0, bounds.highest_ratio or np.inf
    return (low >= lowest) & (high <= highest), (low > highest) | (high < lowest)
