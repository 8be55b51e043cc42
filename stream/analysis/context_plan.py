"""Which contexts should get a layout of their own: a decision tree, written as a list of rules.

Each split asks whether one key has one value, or lies in one range. The rules of its yes side come before those of its
no side, so a rule needs only the conditions that were met on the way to its leaf.
"""

from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from stream.analysis.audience import Audience
from stream.analysis.plan_rule import PlanRule
from stream.analysis.short_rules import RuleList
from stream.arrays import Codes, Floats, Ints
from stream.experiment.catalog import Catalog
from stream.experiment.readings import number_text
from stream.experiment.shipping import Range, RuleContext
from stream.grouping import group_rows

_LEAST_GAIN = 0.0005  # of the goal, for a rule
# Where contexts could still gain this share of the goal, a split is made even if it gains nothing yet. A layout may
# win only where two or three conditions meet.
_WORTH_SEARCHING = 0.005


def plan_rules(catalog: Catalog, audience: Audience, layouts: Codes, means: Floats) -> list[PlanRule]:
    """`means` has each layout's rate in each of the audience's contexts. The last rule is for everyone."""
    groups = group_rows(codes=audience.codes)
    earned = _one_hot(groups.of_row[:, None], len(groups.first)).T @ (means * audience.impressions[:, None])
    earned /= np.abs(earned).sum(axis=0).max() or 1
    useful = np.union1d(earned.argmax(axis=1), earned.sum(axis=0).argmax())  # the others are best for nobody
    contexts, layouts, earned = audience.codes[groups.first], layouts[useful], earned[:, useful]
    if len(useful) == 1:
        return [PlanRule.for_everyone(layouts[0])]
    rules = _Tree(catalog, contexts, layouts, earned).rules()
    return RuleList(catalog, contexts, layouts, earned).shortened(rules, _LEAST_GAIN)


def named_context(catalog: Catalog, rule: PlanRule) -> RuleContext:
    """In terms that hold whatever the bins are."""
    context: RuleContext = {}
    for column, first, last in zip(catalog.columns, rule.context.tolist(), rule.last.tolist(), strict=True):
        if first and first == column.missing_code:
            context[column.name] = None
        elif first and column.kind == "number":
            ends = [None, *(float(number_text(edge)) for edge in column.edges), None]
            context[column.name] = Range(ends[first - 1], ends[last])
        elif first:
            context[column.name] = column.values[first - 1]
    return context


class _Node(NamedTuple):
    rows: Ints  # of the contexts
    total: Floats  # what each layout earns here; and, in a second row, the stakes of the contexts in which it is best
    if_met: Floats  # the same for each condition, of the rows that meet it

    def gains(self) -> Floats:
        """For each condition, from giving each side its own best layout."""
        yes = self.if_met[:, 0]
        return np.asarray(yes.max(axis=1) + (self.total[0] - yes).max(axis=1) - self.total[0].max())

    def purities(self) -> Floats:
        """For each condition, the fall in Gini's impurity: how well it parts contexts whose best layouts differ."""

        def purity(stakes: Floats) -> Floats:
            return np.asarray((stakes**2).sum(axis=-1) / (np.abs(stakes).sum(axis=-1) + 1e-12))

        yes = self.if_met[:, 1]
        return np.asarray(purity(yes) + purity(self.total[1] - yes) - purity(self.total[1]))


class _Tree:
    """`earned` has each layout's share of the goal in each context."""

    def __init__(self, catalog: Catalog, contexts: Codes, layouts: Codes, earned: Floats) -> None:
        self._contexts, self._layouts, self._best = contexts, layouts, earned.max(axis=1)
        stakes = np.zeros_like(earned)
        stakes[np.arange(len(earned)), earned.argmax(axis=1)] = self._best - earned.mean(axis=1)
        self._outcomes = np.hstack([earned, stakes])
        keys = np.flatnonzero(contexts.any(axis=0))
        starts = np.cumsum([0, *(catalog.sizes[key] + 1 for key in keys)])
        self._levels = _one_hot(contexts[:, keys] + starts[:-1], starts[-1])
        self._conditions, ends = list[tuple[int, int, int]](), []  # the key, and its first and last code
        for key, start in zip(keys.tolist(), starts.tolist(), strict=False):
            column = catalog.columns[key]
            ranges = range(1, len(column.edges) + 2) if column.kind == "number" else ()
            runs = {*((code, code) for code in column.codes.values()), *combinations_with_replacement(ranges, 2)}
            for first, last in sorted(runs, key=lambda run: (run[1] - run[0], run)):
                self._conditions.append((key, first, last))
                ends.append((start + first - 1, start + last))
        self._ends = np.array(ends, np.int64).reshape(-1, 2).T

    def rules(self) -> list[PlanRule]:
        return self._grown(self._node(np.arange(len(self._contexts))), PlanRule.for_everyone(self._layouts[0]))[1]

    def _grown(self, node: _Node, met: PlanRule) -> tuple[float, list[PlanRule]]:
        """The rules for a node that has `met` these conditions, and what they earn beyond their cost.

        It follows the no sides to their end, and on the way back prunes each split that did not pay for itself.
        """

        def leaf(node: _Node) -> tuple[float, list[PlanRule]]:
            return node.total[0].max() - _LEAST_GAIN, [met._replace(layout=self._layouts[node.total[0].argmax()])]

        splits = []
        while (condition := self._best_condition(node)) is not None:
            unsplit, (yes, node) = leaf(node), self._sides(node, condition)
            splits.append((unsplit, self._grown(yes, met.narrowed(*self._conditions[condition]))))
        worth, rules = leaf(node)
        for unsplit, (own_worth, own_rules) in reversed(splits):
            worth, rules = unsplit if unsplit[0] >= worth + own_worth else (worth + own_worth, own_rules + rules)
        return worth, rules

    def _best_condition(self, node: _Node) -> int | None:
        """Of the one that gains most and the one that parts contexts best, whichever gains more with one more split."""
        possible = self._best[node.rows].sum() - node.total[0].max()
        if possible <= _LEAST_GAIN or not self._conditions:
            return None
        gains, found = node.gains(), {}
        for scores in (gains, node.purities()):
            condition = int((scores >= scores.max() - 1e-10).argmax())  # the narrowest of equals
            if scores.max() > 1e-9 and condition not in found:
                found[condition] = gains[condition] + sum(side.gains().max() for side in self._sides(node, condition))
        if not found or (max(found.values()) <= _LEAST_GAIN and possible < _WORTH_SEARCHING):
            return None
        return max(found, key=lambda condition: round(found[condition], 9))

    def _sides(self, node: _Node, condition: int) -> tuple[_Node, _Node]:
        key, first, last = self._conditions[condition]
        codes = self._contexts[node.rows, key]
        yes = self._node(node.rows[meets := (first <= codes) & (codes <= last)])
        return yes, _Node(node.rows[~meets], node.total - yes.total, node.if_met - yes.if_met)

    def _node(self, rows: Ints) -> _Node:
        outcomes = self._outcomes[rows]
        up_to = (self._levels[rows].T @ outcomes).cumsum(axis=0)
        if_met = (up_to[self._ends[1]] - up_to[self._ends[0]]).reshape(-1, 2, len(self._layouts))
        return _Node(rows, outcomes.sum(axis=0).reshape(2, -1), if_met)


def _one_hot(places: Ints, width: int) -> csr_array:
    """With a 1 at each of a row's places."""
    row_starts = np.arange(len(places) + 1) * places.shape[1]
    return csr_array((np.ones(places.size), places.ravel(), row_starts), shape=(len(places), width))
