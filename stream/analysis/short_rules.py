"""Says what a decision tree says in fewer rules.

A tree repeats a condition under every branch: "large baskets, and phones" takes it a rule for each other device.
"""

from itertools import combinations

import numpy as np

from stream.analysis.rates import Rule, first_match
from stream.arrays import Codes, Flags, Ints

_MOST_NODES, _MOST_CONDITIONS = 64, 3


def shortened(rules: list[Rule], tree: list[Rule], contexts: Codes) -> list[Rule]:
    """Rules that give each of these contexts the same layout as `rules`, which came from the nodes `tree`."""
    if len(tree) > _MOST_NODES or not any(np.count_nonzero(rule.context) > 1 for rule in rules):
        return rules
    layouts, layout_of_rule = np.unique([rule.layout for rule in rules], axis=0, return_inverse=True)
    served = layout_of_rule[first_match(rules, contexts)]
    parts = list(
        {(part.context.tobytes(), part.last.tobytes()): part for node in tree for part in _parts(node)}.values()
    )
    matches = np.array([part.matches(contexts) for part in parts])
    for default in range(len(layouts)):
        if (found := _covering(matches, served, default, len(rules) - 2)) is not None:
            rules = [parts[part]._replace(layout=layouts[layout]) for part, layout in found]
            rules.append(Rule.for_everyone(layouts[default]))
    return rules


def _parts(rule: Rule) -> list[Rule]:
    """With each few of its conditions, the fewest first."""
    named = np.flatnonzero(rule.context)
    sets = (keys for size in range(1, _MOST_CONDITIONS + 1) for keys in combinations(named, size))
    kept = (np.isin(np.arange(len(rule.context)), keys) for keys in sets)
    return [Rule(rule.context * own, rule.layout, rule.last * own) for own in kept]


def _covering(matches: Flags, served: Ints, default: int, most: int) -> list[tuple[int, int]] | None:
    """At most `most` conditions with their layouts, after which only the default is left to serve. None if it fails.

    It is greedy: each is the widest whose remaining contexts all get one layout.
    """
    left, found = np.ones(len(served), np.bool_), list[tuple[int, int]]()
    while (served[left] != default).any():
        counts = np.array([(matches & (left & (served == layout))).sum(axis=1) for layout in range(served.max() + 1)])
        counts *= counts == counts.sum(axis=0)
        counts[default] = 0
        if not counts.any() or len(found) == most:
            return None
        layout, part = divmod(int(counts.argmax()), len(matches))
        found.append((part, layout))
        left &= ~matches[part]
    return found
