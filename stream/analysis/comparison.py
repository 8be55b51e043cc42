"""Sets layouts against each other: which is best, what shipping it may lose, and how it stands against the control."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from stream.analysis.audience import Audience
from stream.analysis.context_plan import named_context, plan_rules
from stream.analysis.effects import EffectEstimates, declared_codes
from stream.analysis.families import Sinh
from stream.analysis.fits import Fits
from stream.analysis.guardrail_estimates import GuardrailEstimates
from stream.analysis.intervals import at_every_look, estimate, gain_at_every_look
from stream.analysis.layouts import Layouts
from stream.analysis.plan_rule import PlanRule, first_match
from stream.analysis.rates import Rates
from stream.analysis.result import (
    ContextKey,
    ContextPlan,
    ContextRule,
    Estimate,
    PairEffect,
    PassedOver,
    Report,
    RuledOut,
)
from stream.analysis.stopping import CLEAR_P, CONVINCING_BAYES_FACTOR
from stream.arrays import Codes, Floats
from stream.errors import InputError
from stream.experiment.shipping import describe_context
from stream.grouping import sums
from stream.records.trials import Trials
from stream.records.withdrawals import Withdrawal, as_served


class Comparison:
    """`best` never has a variant that nobody saw, unless every layout has one."""

    def __init__(self, fits: Fits, withdrawn: Sequence[Withdrawal]) -> None:
        self._fits, self.layouts, self._guardrails = fits, fits.layouts, None
        if fits.experiment.guardrails:
            rates = {name: fits.rates(joint) for name in fits.experiment.guardrails if (joint := fits.guardrail(name))}
            self._guardrails = GuardrailEstimates(fits.experiment, fits.layouts, rates, withdrawn)
            self.layouts = fits.layouts.restricted(self._guardrails.allows, self._guardrails.avoided)
        elif withdrawn:  # by hand
            self.layouts = _without_withdrawn(fits, withdrawn)
        self._withdrawn = [RuledOut(each.slot, each.variant, True, []) for each in withdrawn]
        self._joint = fits.goal_without(self.layouts.retired)
        self._unseen = fits.unseen
        if self._joint is None:
            layouts = self.layouts.typical
            layouts = layouts if self.layouts.control is None else np.vstack([self.layouts.control, layouts])
            self.best = layouts[self.layouts.having(layouts, self._unseen).argmin()]
            return
        self._rates = goal = fits.rates(self._joint)
        weights = np.vstack([goal.mean.T, goal.weights.T])
        self._contenders = self.layouts.contenders(weights, goal.audience, self._unseen)
        self._compared = goal.compared(self._contenders)
        seen = ~self.layouts.having(self._contenders, self._unseen)
        self._advisable = np.flatnonzero(seen if seen.any() else ~seen)
        means = goal.audience.impressions @ self._compared.means
        self._ranked = self._advisable[np.argsort(-means[self._advisable], stable=True)]
        self.best = self._contenders[self._ranked[0]]

    @property
    def loss_of_reference(self) -> float | None:
        """What keeping the control is expected to lose or, with no control, an average layout."""
        return self._loss(self._reference) if self._joint else None

    @property
    def unproven_plan(self) -> ContextPlan | None:
        """A layout for each context, if that seems to gain but has yet to show it."""
        plan = self._plan if self._joint else None
        return plan if plan and plan.gain.low <= 0 < plan.gain.value and not _broken(plan) else None

    def reported(self, report: Report, rows: Trials) -> Report:
        """The report with all that follows from the comparison. `rows` give the raw counts."""
        slots = self._fits.experiment.slots
        unseen = [
            (s, name) for s, names in slots.items() for name in names if self._unseen[self.layouts.level(s, name)]
        ]
        report = replace(report, unseen=unseen, ruled_out=self._withdrawn)
        if self._guardrails:
            checks = self._guardrails.checks([PlanRule.for_everyone(self.best)])
            report = replace(report, guardrails=checks, ruled_out=self._guardrails.ruled_out)
        if self._joint is None:
            return report
        draws, ratio, index = self._compared.draws, self._rates.ratio, self._ranked[0]
        own, typical, winners = draws[index], draws[: len(self.layouts.typical)], draws.argmax(axis=0)
        median = np.median(typical, axis=0)
        others = self._ranked[(self._contenders[self._ranked] != self.best).any(axis=1)]
        differ, (candidates, means) = self._layouts_differ, self._candidates
        lift, gain = self._over_control(own)
        plan = self._plan if self._plan and self._plan.gain.low > 0 else None
        notes = self._notes(own, median, self._reference)
        if plan and (broken := _broken(plan)):
            plan, self._compared = None, self._compared._replace(by_context=draws.max(axis=0))
            notes.append(f"A layout for each context would do better on the goal, but break the guardrail on {broken}.")
        largest = estimate(ratio(self._compared.by_context, self._reference) - 1)
        planned = {key for rule in (plan.rules if plan else ()) for key in rule.context}
        by_context = self._effects.by_context(self.best, candidates, means, rows, planned)
        matter = planned | {each.key for each in by_context if differ and each.gain.low > 0}
        fitted = self._fits.design.catalog.context_columns
        keys = [ContextKey(key, key in matter, key in fitted) for key in self._fits.experiment.context]
        return replace(
            report,
            layouts_differ=differ,
            # Layouts can differ with none ahead: in opposite ways by context, or only where rules forbid them.
            winner=differ and estimate(own - typical.mean(axis=0)).low > 0,
            log10_bayes_factor=self._joint.log_bayes_factor / math.log(10),
            best_rate=estimate(self._of_rate.of_layouts(self.best[None])[0]) if self._of_rate else None,
            best_value=estimate(own) if report.value else None,
            chance_best=float((self._contenders[winners] == self.best).all(axis=1).mean()),
            expected_loss=self._loss(own),
            largest_lift=max(largest.high, lift.high if lift else 0.0),
            lift_over_median=estimate(ratio(own, median) - 1),
            lift_over_runner_up=at_every_look(ratio(own, draws[others[0]]) - 1) if len(others) else None,
            lift_over_control=lift,
            gain_over_control=gain,
            context_plan=plan,
            passed_over=self._passed_over(),
            variants=self._effects.variants(self.best, self._contenders[winners], rows),
            context_keys=sorted(keys, key=lambda each: not each.matters),
            by_context=sorted(by_context, key=lambda each: each.key not in matter),
            notes=notes,
        )

    def pairs(self, report: Report) -> list[PairEffect]:
        return self._effects.pairs(report.interactions_p_value is not None and report.interactions_p_value < CLEAR_P)

    @property
    def _layouts_differ(self) -> bool:
        return self._joint is not None and self._joint.log_bayes_factor >= math.log(CONVINCING_BAYES_FACTOR)

    @cached_property
    def _candidates(self) -> tuple[Codes, Floats]:
        """The layouts that may be advised, and their `Rates.means`."""
        return self._contenders[self._advisable], self._compared.means[:, self._advisable]

    @cached_property
    def _of_rate(self) -> Rates | None:
        if not self._fits.values:
            return self._rates
        return self._fits.rates(joint) if (joint := self._fits.rate()) else None

    @cached_property
    def _effects(self) -> EffectEstimates:
        return EffectEstimates(self._fits.experiment, self.layouts, self._rates, self._of_rate)

    @cached_property
    def _reference(self) -> Floats:
        draws = self._compared.draws
        return np.asarray(
            draws[: len(self.layouts.typical)].mean(axis=0) if self.layouts.control is None else draws[-1]
        )

    def _loss(self, draws: Floats) -> float:
        """Against serving each context its true best."""
        return max(0.0, float(self._rates.ratio(self._compared.by_context.mean(), draws.mean()) - 1))

    def _over_control(self, draws: Floats) -> tuple[Estimate | None, Estimate | None]:
        if self.layouts.control is None:
            return None, None
        lifts = self._rates.ratio(draws, self._reference) - 1
        return at_every_look(lifts), gain_at_every_look(draws - self._reference, lifts) if self._fits.values else None

    def _declared_audience(self) -> Audience:
        """Rare texts, and values that an edit has removed, count as absent, since no rule can name them."""
        audience = self._rates.audience
        codes = audience.codes.copy()
        for column, own in zip(self._fits.design.catalog.columns, codes.T, strict=True):
            own[~np.isin(own, declared_codes(self._fits.experiment, column))] = 0
            if column.kind == "text":
                own[own == len(column.edges) + 1] = 0
        return Audience(codes, audience.impressions)

    @cached_property
    def _plan(self) -> ContextPlan | None:
        """Whether or not its gain is clear. None if one layout seems best for everyone."""
        if not self._layouts_differ:
            return None
        rules = plan_rules(self._fits.design.catalog, self._declared_audience(), *self._candidates)
        if len(rules) == 1:
            return None
        draws, audience = self._rates.of_rules(rules), self._rates.audience
        gain = at_every_look(self._rates.ratio(draws, self._compared.draws[self._ranked[0]]) - 1)
        shares = sums(first_match(rules, audience.codes), audience.impressions, len(rules))
        contexts = (named_context(self._fits.design.catalog, rule) for rule in rules)
        named = [
            ContextRule(context, self.layouts.named(rule.layout), share, describe_context(context) or "everyone else")
            for context, rule, share in zip(contexts, rules, shares.tolist(), strict=True)
        ]
        checks = self._guardrails.checks(rules) if self._guardrails else []
        return ContextPlan(named, gain, self._loss(draws), *self._over_control(draws), checks)

    def _passed_over(self) -> PassedOver | None:
        if self._guardrails is None:
            return None
        every, rates = self._fits.layouts, self._rates
        contenders = every.contenders(rates.mean.T, rates.audience, self._unseen)
        leader = contenders[(rates.audience.impressions @ rates.means(contenders)).argmax()]
        if self._guardrails.allows(leader[None])[0]:
            return None
        return PassedOver(every.named(leader), self._guardrails.checks([PlanRule.for_everyone(leader)]))

    def _notes(self, *references: Floats) -> list[str]:
        family = self._rates.family
        if isinstance(family, Sinh) and any(abs(np.median(each)) < family.least_size for each in references):
            return [
                f"Some layouts' value is near zero, so changes from it are shares of {family.least_size:.3g} a trial."
            ]
        return []


def _without_withdrawn(fits: Fits, withdrawn: Sequence[Withdrawal]) -> Layouts:
    layouts, gone = fits.layouts, np.zeros(len(fits.layouts.retired), np.bool_)
    gone[[layouts.level(each.slot, each.variant) for each in withdrawn]] = True
    if layouts.control is not None or not layouts.having(layouts.typical, gone).all():
        return layouts.restricted(lambda rows: ~layouts.having(rows, gone), gone)
    # What is left has a variant that nobody saw, or is too small a part of the page to be in its sample.
    try:
        return Layouts.seen(as_served(fits.experiment, withdrawn), fits.design, fits.unseen)
    except InputError:  # the rules forbid it all, so workers too serve withdrawn variants
        return layouts


def _broken(plan: ContextPlan) -> str:
    """The metrics whose guardrails it breaks, in words."""
    return " and ".join(each.metric for each in plan.guardrails if each.status == "breaks")
