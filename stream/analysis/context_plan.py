"""Which contexts should get a layout of their own: a decision tree, written as a short list of rules."""

import heapq
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from stream.analysis.audience import Audience
from stream.analysis.rates import Rule, first_match
from stream.arrays import Codes, Floats, Ints
from stream.experiment.shipping import MAX_CONTEXT_RULES

_LEAST_GAIN = 0.0005  # of the goal, for a split


class _Node(NamedTuple):
    context: Codes
    rows: Ints  # of the audience
    layout: int


def plan_rules(audience: Audience, layouts: Codes, means: Floats) -> list[Rule]:
    """`means` has each layout's rate in each of the audience's contexts. The split that gains most is made first."""
    earned = means * audience.impressions[:, None]
    least = _LEAST_GAIN * np.abs(earned).sum(axis=0).max()
    root = _Node(0 * layouts[0], np.arange(len(means)), int(earned.sum(axis=0).argmax()))
    useful = np.union1d(means.argmax(axis=1), root.layout)  # the others are best for nobody
    earned, root = earned[:, useful], root._replace(layout=int(np.searchsorted(useful, root.layout)))
    nodes, waiting = [root], list[tuple[float, int, list[_Node]]]()

    def offer(number: int) -> None:
        gain, children = _best_split(nodes[number], audience.codes, earned)
        if gain > least:
            heapq.heappush(waiting, (-gain, number, children))

    offer(0)
    while waiting:
        _, number, (remainder, *children) = heapq.heappop(waiting)
        nodes[number] = remainder
        for child in children[: MAX_CONTEXT_RULES - len(nodes)]:
            nodes.append(child)
            offer(len(nodes) - 1)
    # A node comes after its parent, so in reverse the narrower rule is met first.
    return _needed([Rule(node.context, layouts[useful[node.layout]]) for node in reversed(nodes)], audience.codes)


def _best_split(node: _Node, contexts: Codes, earned: Floats) -> tuple[float, list[_Node]]:
    """By one key: the node itself, left with the visitors who lack the key; then its children, by gain."""
    own, codes = earned[node.rows], contexts[node.rows]
    keys = np.flatnonzero(codes.any(axis=0) & (node.context == 0))
    if not len(keys):
        return 0.0, []
    size = int(codes.max()) + 1
    places = (codes[:, keys] + size * np.arange(len(keys))).ravel()
    parts = np.ones(len(places)), places, np.arange(0, len(places) + 1, len(keys))
    totals = (csr_array(parts, shape=(len(own), size * len(keys))).T @ own).reshape(len(keys), size, -1)
    gains = totals.max(axis=2) - totals[:, :, node.layout]
    best = int(gains.sum(axis=1).argmax())
    chosen = np.where(gains[best] > 0, totals[best].argmax(axis=1), node.layout)
    nodes = [node._replace(layout=int(chosen[0]))]
    for code in np.argsort(-gains[best], stable=True):
        if code and len(rows := node.rows[codes[:, keys[best]] == code]):
            context = node.context.copy()
            context[keys[best]] = code
            nodes.append(_Node(context, rows, int(chosen[code])))
    return float(gains[best].sum()), nodes


def _needed(rules: list[Rule], contexts: Codes) -> list[Rule]:
    """Without the rules that serve nobody, or that say what the next wider rule says."""
    used, kept = set(first_match(rules, contexts).tolist()), [rules[-1]]
    for index in reversed(range(len(rules) - 1)):
        rule = rules[index]
        wider = kept[first_match(kept, rule.context[None])[0]]
        if index in used and (wider.layout != rule.layout).any():
            kept.insert(0, rule)
    return sorted(kept, key=lambda rule: (-np.count_nonzero(rule.context), rule.context.tolist()))
