"""The search's kernels: branch and bound, and hill climbing.

The served variants are numbered from 0, slot by slot; slot s has those from `bounds[s]` up to `bounds[s + 1]`.
`pair[u, v]` is the weight of two variants together. `gain[v]` is what variant v would add to the score: its own
weight, plus its pair weights with the variants that the other slots have now.

Forbid rules are tracked in `state` as variants are placed and taken away, so that checking a variant is one look-up:

- `state[v]` counts the reasons why variant v may not be placed now: it is excluded, or it would complete a rule.
- After the variants, each rule has two entries: how many of its variants are not placed, and the sum of their
  numbers. When only one is left, that sum is its number, and it is the variant to block.
- `links[links[v]:links[v + 1]]` are the places in `state` of the rules that mention v.

Hot loops count in unsigned integers, which spares numba a test for negative indexes.
"""

from typing import NamedTuple, TypeAlias

import numpy as np

from stream.arrays import Array, Codes, Hashes, Ints, Singles
from stream.hashing import next_seed, pick_below
from stream.jit import kernel

Count: TypeAlias = int | np.int64  # constants are passed as np.int64, or numba would compile a copy for each

_START_STEPS = 500  # to find one random allowed layout
_GROUP_STEPS = 20_000  # to search a group of slots as one
_UNIFORM_TRIES = 20_000
_NEVER = np.float32(-np.inf)


class Plan(NamedTuple):
    """All that `search` needs to know of a page. `Search` makes it."""

    bounds: Ints
    links: Ints
    groups: Ints  # a row for each group of slots that rules tie together, which marks its slots
    singles: Array  # where each variant's own weight is, and in the later rows its weight in each context
    context_rows: Ints  # for each column of the catalog, the row of `singles` before its first value's; -1 for a slot
    pairs: Array  # where the weight of each variant with each of an earlier slot is
    pair: Singles  # scratch space; threads may share it, because kernels keep the GIL
    restarts: int
    enough: int
    rounds: int


@kernel
def mark(variant: Count, step: Count, links: Ints, state: Ints) -> None:
    """Tells the rules that a variant was placed (step 1) or taken away (step -1)."""
    for link in range(links[variant], links[variant + 1]):
        rule = links[link]
        if state[rule] == 1:
            state[state[rule + 1]] -= 1
        state[rule] -= step
        state[rule + 1] -= step * variant
        if state[rule] == 1:
            state[state[rule + 1]] += 1


@kernel
def _fill(layout: Ints, gain: Singles, pair: Singles, bounds: Ints, links: Ints, state: Ints, steps: Count) -> bool:
    """Gives the empty slots (-1) their best allowed variants by branch and bound, and says whether it found any.

    It places at most `abs(steps)` variants. With negative `steps` it stops at the first allowed layout.
    `state` ends as it began.

    A branch is dropped when an upper bound on its score is no better than the best layout so far. The bound is the
    score of the variants placed, plus the highest optimistic gain in each empty slot. For variant v that is

        gain[v] + Σ over the empty slots s after v's own of max(pair[v, u] for u in s)

    Only later slots count, so that each pair of empty slots is counted once.
    """
    slots, variants, width = len(layout), len(gain), pair.shape[1]
    # Row d of `gains` has the optimistic gains at depth d, and then the score of the variants placed.
    # Row `slots + s` has each variant's max(pair[v, u] for u in s), which is taken out again once slot s is filled.
    # `work[trial]` is the layout being built, and `work[path]` the slot that was filled at each depth.
    gains, work = np.zeros((2 * slots, variants + 1), np.float32), np.empty((2, slots), np.int64)
    trial, path, last = 0, 1, -1
    for v in range(variants):
        gains[0, v] = gain[v]
    for slot in range(slots):
        work[trial, slot] = layout[slot]
        if layout[slot] < 0:
            last += 1
            for v in range(bounds[slot] if width else 0):
                most = _NEVER
                for u in range(np.uint64(bounds[slot]), np.uint64(bounds[slot + 1])):
                    most = max(most, pair[v, u])
                gains[slots + slot, v] = most
                gains[0, v] += most
    best, depth, first_only, steps = _NEVER, 0, steps < 0, max(steps, -steps)
    while True:
        # The slot with the fewest variants left goes next, so that dead ends show early.
        bound, fewest, chosen, peak = gains[depth, variants], variants + 1, -1, _NEVER
        for slot in range(slots):
            if work[trial, slot] < 0:
                count, top = 0, _NEVER
                for u in range(np.uint64(bounds[slot]), np.uint64(bounds[slot + 1])):
                    offer = _NEVER if state[u] else gains[depth, u]
                    count += 1 if offer > _NEVER else 0
                    top = max(top, offer)
                bound += top
                if count < fewest:
                    fewest, chosen, peak = count, slot, top
        if bound > best and steps > 0:
            pick = np.int64(0)
            for u in range(np.uint64(bounds[chosen]), np.uint64(bounds[chosen + 1])):
                pick = max(pick, np.int64(u) * ((gains[depth, u] == peak) & (state[u] == 0)))
            if depth < last:
                steps -= 1
                gains[depth, pick] = _NEVER  # so that it is not picked again on coming back to this depth
                for v in range(variants + 1):
                    gains[depth + 1, v] = gains[depth, v]
                for v in range(width):
                    gains[depth + 1, v] += pair[pick, v] - gains[slots + chosen, v]
                for slot in range(slots):
                    if work[trial, slot] < 0:
                        peak -= gains[slots + slot, pick]
                gains[depth + 1, variants] += peak
                work[trial, chosen], work[path, depth] = pick, chosen
                if len(state) > variants:
                    mark(pick, np.int64(1), links, state)
                depth += 1
                continue
            best, steps = bound, 0 if first_only else steps  # with one slot left, the bound is the score
            for slot in range(slots):
                layout[slot] = work[trial, slot]
            layout[chosen] = pick
        if depth == 0:
            return bool(best > _NEVER)
        depth -= 1
        if len(state) > variants:
            mark(work[trial, work[path, depth]], np.int64(-1), links, state)
        work[trial, work[path, depth]] = -1


@kernel
def random_allowed(
    seed: np.uint64, layout: Ints, bounds: Ints, links: Ints, state: Ints, tries: Count, steps: Count
) -> bool:
    """Fills `layout` with a random allowed one, and says whether it found any.

    It draws up to `tries` layouts and takes the first that the rules allow, which is uniform. Failing that it
    backtracks for up to `steps`, trying variants in a random order, which is not.
    """
    slots = len(layout)
    for _ in range(tries):
        placed = 0
        while placed < slots:
            seed = next_seed(seed)
            v = bounds[placed] + pick_below(seed, bounds[placed + 1] - bounds[placed])
            if state[v]:
                break
            layout[placed] = v
            mark(v, np.int64(1), links, state)
            placed += 1
        for slot in range(placed):
            mark(layout[slot], np.int64(-1), links, state)
        if placed == slots:
            return True
    random_gain = np.empty(bounds[slots], np.float32)
    for v in range(len(random_gain)):
        seed = next_seed(seed)
        random_gain[v] = seed >> np.uint64(40)
    for slot in range(slots):
        layout[slot] = -1
    return _fill(layout, random_gain, np.empty((0, 0), np.float32), bounds, links, state, -steps)


@kernel
def uniform(seeds: Hashes, bounds: Ints, links: Ints, state: Ints, known: Ints, out: Ints) -> None:
    """A uniformly random allowed layout for each seed. `known` is one allowed layout."""
    for row in range(len(seeds)):
        seed = next_seed(next_seed(seeds[row]))
        if not random_allowed(seed, out[row], bounds, links, state, np.int64(_UNIFORM_TRIES), np.int64(_START_STEPS)):
            for slot in range(len(known)):
                out[row, slot] = known[slot]


@kernel
def _ascend(layout: Ints, gain: Singles, pair: Singles, bounds: Ints, links: Ints, state: Ints, rounds: int) -> None:
    """Sets each slot in turn to its best variant given the others, until none would change."""
    slots, width, ruled = len(layout), pair.shape[1], len(state) > len(gain)
    slot = settled = 0
    for _ in range(rounds * slots):
        now = layout[slot]
        first, end, top = np.uint64(bounds[slot]), np.uint64(bounds[slot + 1]), _NEVER
        in_rules = ruled and links[now] < links[now + 1]
        if in_rules:
            mark(now, np.int64(-1), links, state)
        # One loop finds the highest gain and another its variant. Doing both in one would need a branch that the
        # processor cannot predict.
        for u in range(first, end):
            top = max(top, _NEVER if state[u] else gain[u])
        settled += 1
        if top > gain[now]:
            pick = np.int64(0)
            for u in range(first, end):
                pick = max(pick, np.int64(u) * ((gain[u] == top) & (state[u] == 0)))
            for v in range(width):
                gain[v] += pair[pick, v] - pair[now, v]
            layout[slot], settled, in_rules = pick, 1, ruled
        if in_rules:
            mark(layout[slot], np.int64(1), links, state)
        if settled == slots:
            break
        slot = slot + 1 if slot + 1 < slots else 0


@kernel
def search(plan: Plan, weights: Singles, seeds: Hashes, contexts: Codes, state: Ints, known: Ints, out: Ints) -> None:
    """The best layout found for each seed's row of weights. `known` is one allowed layout.

    It climbs from `restarts` random layouts, or until `enough` climbs have ended on the best so far. Then it searches
    each group of slots that rules tie together by branch and bound, with the other slots as they are in the best
    layout, and climbs once more. Changing one slot at a time cannot cross the gaps that rules leave.
    """
    bounds, links, groups, singles, context_rows, pairs, pair, restarts, enough, rounds = plan
    slots, variants, width = len(known), singles.shape[1], pair.shape[1]
    ruled = len(state) > variants
    base, gain = np.empty(variants, np.float32), np.empty(variants, np.float32)
    layout = np.empty(slots, np.int64)
    for row in range(len(seeds)):
        for v in range(variants):
            base[v] = weights[row, singles[0, v]]
        for column in range(len(context_rows)):
            if context_rows[column] >= 0 and contexts[row, column]:
                at = context_rows[column] + contexts[row, column]
                for v in range(variants):
                    base[v] += weights[row, singles[at, v]]
        k = np.uint64(0)
        for slot in range(1, slots if width else 0):
            for later in range(np.uint64(bounds[slot]), np.uint64(bounds[slot + 1])):
                for earlier in range(np.uint64(bounds[slot])):
                    pair[later, earlier] = pair[earlier, later] = weights[row, pairs[k + earlier]]
                k += np.uint64(bounds[slot])

        seed, best, agreeing = next_seed(next_seed(seeds[row])), -np.inf, 0
        for attempt in range(restarts + len(groups)):
            group = attempt - restarts
            if group < 0 and agreeing == enough:
                continue
            if group >= 0:
                for slot in range(slots):
                    layout[slot] = -1 if groups[group, slot] else out[row, slot]
            elif ruled:
                seed = next_seed(seed + np.uint64(attempt + 1))
                if not random_allowed(seed, layout, bounds, links, state, np.int64(3), np.int64(_START_STEPS)):
                    for slot in range(slots):
                        layout[slot] = known[slot]
            else:
                for slot in range(slots):
                    while True:
                        seed = next_seed(seed)
                        layout[slot] = bounds[slot] + pick_below(seed, bounds[slot + 1] - bounds[slot])
                        if state[layout[slot]] == 0:
                            break

            for v in range(variants):
                gain[v] = base[v]
            for slot in range(slots):
                now = layout[slot]
                if now >= 0:
                    for v in range(width):
                        gain[v] += pair[now, v]
                    if ruled:
                        mark(now, np.int64(1), links, state)
            if group >= 0:
                _fill(layout, gain, pair, bounds, links, state, np.int64(_GROUP_STEPS))
                if restarts == 0 and layout[0] >= 0:  # the group was the whole page, so this is the best
                    for slot in range(slots):
                        out[row, slot] = layout[slot]
                    break
                for slot in range(slots):
                    if groups[group, slot]:
                        if layout[slot] < 0:
                            layout[slot] = out[row, slot] if attempt else known[slot]
                        now = layout[slot]
                        for v in range(width):
                            gain[v] += pair[now, v]
                        mark(now, np.int64(1), links, state)

            _ascend(layout, gain, pair, bounds, links, state, rounds)

            score, same = 0.0, attempt > 0
            for slot in range(slots):
                score += gain[layout[slot]] + base[layout[slot]]  # twice the score: each pair is in two gains
                same &= layout[slot] == out[row, slot]
                if ruled:
                    mark(layout[slot], np.int64(-1), links, state)
            if same:
                agreeing += 1
            elif score > best or attempt == 0:
                best, agreeing = score, 1
                for slot in range(slots):
                    out[row, slot] = layout[slot]
