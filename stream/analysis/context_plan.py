"""Which contexts should get a layout of their own: a decision tree, written as a short list of rules."""

import heapq
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from stream.analysis.audience import Audience
from stream.analysis.rates import Rule, first_match
from stream.analysis.short_rules import shortened
from stream.arrays import Codes, Floats, Ints
from stream.experiment.catalog import Catalog
from stream.experiment.readings import number_text
from stream.experiment.shipping import MAX_CONTEXT_RULES, Range, RuleContext

_LEAST_GAIN = 0.0005  # of the goal, for a split


class _Node(NamedTuple):
    """The visitors whose codes lie from `first` to `last` in each key that is not 0 there."""

    first: Codes
    last: Codes
    rows: Ints  # of the audience
    layout: int


def plan_rules(catalog: Catalog, audience: Audience, layouts: Codes, means: Floats) -> list[Rule]:
    """`means` has each layout's rate in each of the audience's contexts. The split that gains most is made first."""
    earned = means * audience.impressions[:, None]
    least = _LEAST_GAIN * np.abs(earned).sum(axis=0).max()
    overall = int(earned.sum(axis=0).argmax())
    useful = np.union1d(means.argmax(axis=1), overall)  # the others are best for nobody
    earned, anyone = earned[:, useful], 0 * layouts[0]
    nodes = [_Node(anyone, anyone, np.arange(len(means)), int(np.searchsorted(useful, overall)))]
    parents, waiting = [0], list[tuple[float, int, list[_Node]]]()
    ranges = [len(column.edges) + 1 if column.kind == "number" else 0 for column in catalog.columns]

    def offer(number: int) -> None:
        gain, children = _best_split(nodes[number], audience.codes, earned, ranges, least)
        if gain > least:
            heapq.heappush(waiting, (-gain, number, children))

    offer(0)
    while waiting:
        _, number, (remainder, *children) = heapq.heappop(waiting)
        nodes[number] = remainder
        for child in children[: MAX_CONTEXT_RULES - len(nodes)]:
            nodes.append(child)
            parents.append(number)
            offer(len(nodes) - 1)
    tree = [Rule(node.first, layouts[useful[node.layout]], node.last) for node in nodes]
    return shortened(_needed(tree, parents, audience), tree, audience.codes)


def named_context(catalog: Catalog, rule: Rule) -> RuleContext:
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


def _best_split(
    node: _Node, contexts: Codes, earned: Floats, ranges: list[int], least: float
) -> tuple[float, list[_Node]]:
    """By one key: the node itself, left with the visitors who lack the key; then its children, by gain.

    The first `ranges` codes of each key are in order.
    """
    own, codes = earned[node.rows], contexts[node.rows]
    keys = np.flatnonzero(codes.any(axis=0) & ((node.first == 0) | (node.first < node.last)))
    if not len(keys):
        return 0.0, []
    size = int(codes.max()) + 1
    places = (codes[:, keys] + size * np.arange(len(keys))).ravel()
    parts = np.ones(len(places)), places, np.arange(0, len(places) + 1, len(keys))
    totals = (csr_array(parts, shape=(len(own), size * len(keys))).T @ own).reshape(len(keys), size, -1)
    best = int((totals.max(axis=2) - totals[:, :, node.layout]).sum(axis=1).argmax())
    key, by_code = keys[best], totals[best]
    low, high = int(node.first[key]) or 1, int(node.last[key]) or ranges[key]
    runs = _joined([(code, code) for code in range(low, high + 1)], by_code, least)
    runs = [(0, 0), *runs, *((code, code) for code in range(high + 1, size))]
    nodes, gains = [], []
    for first, last in runs:
        total = by_code[first : last + 1].sum(axis=0)
        rows = node.rows[(first <= codes[:, key]) & (codes[:, key] <= last)]
        gain = float(total.max() - total[node.layout])
        child = _Node(node.first.copy(), node.last.copy(), rows, int(total.argmax()) if gain > 0 else node.layout)
        if first:
            child.first[key], child.last[key] = first, last
        if len(rows) or not first:
            nodes.append(child)
            gains.append(gain)
    return sum(gains), [nodes[0], *(nodes[1 + k] for k in np.argsort(-np.array(gains[1:]), stable=True))]


def _joined(runs: list[tuple[int, int]], earned: Floats, least: float) -> list[tuple[int, int]]:
    """Joins neighbouring runs of codes, for as long as one layout for both loses no more than `least`."""

    def best(first: int, last: int) -> float:
        return float(earned[first : last + 1].sum(axis=0).max())

    while len(runs) > 1:
        losses = [best(*low) + best(*high) - best(low[0], high[1]) for low, high in pairwise(runs)]
        if losses[at := int(np.argmin(losses))] > least:
            break
        runs[at : at + 2] = [(runs[at][0], runs[at + 1][1])]
    return runs


def _needed(rules: list[Rule], parents: list[int], audience: Audience) -> list[Rule]:
    """Narrowest first, without the rules that serve nobody, or that say what the next wider rule says.

    Each of `rules` comes after its parent, and the first is for everyone.
    """
    used = set((len(rules) - 1 - first_match(rules[::-1], audience.codes)).tolist())
    served, depths, kept = [rules[0].layout], [0], [0]
    for index, (rule, parent) in list(enumerate(zip(rules, parents, strict=True)))[1:]:
        is_needed = index in used and bool((served[parent] != rule.layout).any())
        served.append(rule.layout if is_needed else served[parent])
        depths.append(depths[parent] + 1)
        kept += [index] * is_needed
    return [rules[index] for index in sorted(kept, key=lambda index: (-depths[index], rules[index].context.tolist()))]
