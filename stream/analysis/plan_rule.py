"""The rules of a plan by context, in the catalog's codes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stream.arrays import Codes, Flags, Ints


class PlanRule(NamedTuple):
    """Of a list of rules, a visitor gets the layout of the first whose context they match. Code 0 matches any value."""

    context: Codes
    layout: Codes
    last: Codes  # each key matches the codes from `context` to this one; they differ only for a number's ranges

    @classmethod
    def for_everyone(cls, layout: Codes) -> "PlanRule":
        return cls(0 * layout, layout, 0 * layout)

    def narrowed(self, key: int, first: int, last: int) -> "PlanRule":
        """For those of its visitors whose code in this column also lies from `first` to `last`."""
        own = self._replace(context=self.context.copy(), last=self.last.copy())
        own.context[key], own.last[key] = max(first, self.context[key]), min(last, self.last[key] or last)
        return own

    def matches(self, contexts: Codes) -> Flags:
        named = np.flatnonzero(self.context)
        own = contexts[:, named]
        return np.asarray(((self.context[named] <= own) & (own <= self.last[named])).all(axis=1))


def first_match(rules: Sequence[PlanRule], contexts: Codes) -> Ints:
    """For each context, the number of the rule that serves it."""
    chosen = np.zeros(len(contexts), np.int64)
    for index, rule in reversed(list(enumerate(rules))):
        chosen[rule.matches(contexts)] = index
    return chosen
