"""Says what a decision tree says in fewer rules, and with fewer conditions.

A tree repeats itself: "large baskets, and phones" may take it a rule for phones under each range of baskets.
"""

import numpy as np

from stream.analysis.plan_rule import PlanRule, first_match
from stream.arrays import Codes, Flags, Floats, Ints
from stream.experiment.catalog import Catalog
from stream.experiment.shipping import MAX_CONTEXT_RULES


class RuleList:
    """`earned` has what each of `layouts` earns in each of `contexts`."""

    def __init__(self, catalog: Catalog, contexts: Codes, layouts: Codes, earned: Floats) -> None:
        self._catalog, self._contexts, self._layouts, self._earned = catalog, contexts, layouts, earned
        self._places = {layout.tobytes(): place for place, layout in enumerate(layouts)}

    def shortened(self, rules: list[PlanRule], least: float) -> list[PlanRule]:
        """Each rule that is left gains more than `least`."""
        rules = self._needed(self._widened(self._needed(rules, least), least / 4), least)
        return self._needed(self._ending_with_the_best(rules), least)

    def _needed(self, rules: list[PlanRule], least: float) -> list[PlanRule]:
        """Drops the rule that gains least on the rules below it, again and again. The last always stays."""
        matches, places = np.array([rule.matches(self._contexts) for rule in rules]), self._places_of(rules)
        kept, rows = np.ones(len(rules), np.bool_), np.arange(len(self._contexts))
        first, second = _first_two(matches)
        while kept.sum() > 1:
            gains = np.bincount(
                first, self._earned[rows, places[first]] - self._earned[rows, places[second]], len(kept)
            )
            rule = int(np.where(kept, gains, np.inf)[:-1].argmin())
            if gains[rule] > least and kept.sum() <= MAX_CONTEXT_RULES:
                break
            kept[rule] = matches[rule] = False
            moved = (first == rule) | (second == rule)
            first[moved], second[moved] = _first_two(matches[:, moved])
        return [rule for rule, is_kept in zip(rules, kept, strict=True) if is_kept]

    def _widened(self, rules: list[PlanRule], least: float) -> list[PlanRule]:
        """Without the conditions that gain no more than `least`."""
        rules, places, served = list(rules), self._places_of(rules), first_match(rules, self._contexts)
        for number, rule in enumerate(rules):
            for key in np.flatnonzero(rule.context):
                others = np.arange(len(rule.context)) != key
                wider = rules[number]._replace(context=rules[number].context * others, last=rules[number].last * others)
                taken = np.flatnonzero(wider.matches(self._contexts) & (served > number))
                loss = (self._earned[taken, places[served[taken]]] - self._earned[taken, places[number]]).sum()
                if loss <= least and wider.context.any():
                    rules[number], served[taken] = wider, number
        return rules

    def _ending_with_the_best(self, rules: list[PlanRule]) -> list[PlanRule]:
        """A visitor of whom nothing is known should get the best layout for all traffic.

        So the contexts that reach the last rule are named, if they all have some key. Where a plan has numbers or
        texts, gaps are usual and have been weighed, so this is done only if one rule names them all.
        """
        last, best = rules[-1], PlanRule.for_everyone(self._layouts[self._earned.sum(axis=0).argmax()])
        rest = self._contexts[first_match(rules, self._contexts) == len(rules) - 1]
        named = {key: self._catalog.columns[key] for rule in rules for key in np.flatnonzero(rule.context).tolist()}
        ways = []
        for key, column in named.items():
            codes = np.unique(rest[:, key]).tolist()
            if codes and not {0, column.missing_code} & set(codes):
                runs = [(codes[0], codes[-1])] if column.kind == "number" else zip(codes, codes, strict=True)
                ways.append([last.narrowed(key, *run) for run in runs])
        room = 1 if any(column.is_binned for column in named.values()) else MAX_CONTEXT_RULES - len(rules)
        if not ways or len(way := min(ways, key=len)) > room:
            return rules
        return [*rules[:-1], *way, best]

    def _places_of(self, rules: list[PlanRule]) -> Ints:
        return np.array([self._places[rule.layout.tobytes()] for rule in rules])


def _first_two(matches: Flags) -> tuple[Ints, Ints]:
    """For each column, the first two rules that match. The last rule matches all, and may be both."""
    first = matches.argmax(axis=0)
    later = matches & (np.arange(len(matches))[:, None] > first)
    later[-1] = True
    return first, later.argmax(axis=0)
