"""Impressions that are off or forced, against the brute-force rules."""

import random

from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.events import T0, conversion, experiment, impression, reference_trials
from tests.support.group import Group

W, G = 6, 2
KINDS = st.sampled_from(["bandit", "off", "forced", "order", "order"])
EVENTS = st.lists(st.tuples(KINDS, st.sampled_from("ab"), st.integers(0, 24)), max_size=14, unique_by=lambda e: e[1:])


def expected(events):
    def of(*kinds):
        return [(key, time) for kind, key, time in events if kind in kinds]

    outside, forced, trials = reference_trials(of("off", "forced"), [], W, G), of("forced"), {}
    for key, start in sorted(reference_trials(of("bandit"), [], W, G)):
        earliest = max([start - G, *(time + W + 1 for other, time in trials if other == key)])
        orders = [time for other, time in of("order") if other == key and earliest <= time <= start + W]
        for other, shown in outside:
            if other == key:
                taken = [t for t in orders if (key, shown) in forced or max(shown, t) < start]
                orders = [t for t in orders if t not in taken or not shown - G <= t <= shown + W]
        trials[key, start] = bool(orders)
    return sum(trials.values()), len(trials), len(of("off")), len(forced)


@settings(max_examples=150)
@given(EVENTS, st.integers(0, 999))
@example([("bandit", "a", 0), ("off", "a", 2), ("order", "a", 4)], 0)  # a pause takes nothing from an open trial
@example([("bandit", "a", 0), ("forced", "a", 2), ("order", "a", 4)], 0)
@example([("forced", "a", 0), ("order", "a", 6), ("bandit", "a", 5), ("order", "a", 12), ("off", "b", 10)], 3)
def test_they_open_no_trial_and_a_forced_one_keeps_its_conversions(events, seed):
    group = Group(experiment(window=f"{W}ms", grace=f"{G}ms", attribution="visitor", model={"preset": "paper"}))
    rng = random.Random(seed)
    for arrival, (kind, key, time) in sorted((event[2] + rng.randint(-8, G), event) for event in events):
        group.advance(T0 + arrival)
        if rng.random() < 0.2:
            group.restart()
        if kind == "order":
            group.add_conversions([conversion(None, T0 + time, visitor=key)])
        else:
            group.add_impressions([impression(f"{key}{time}", T0 + time, visitor=key, arm=kind)])
    group.advance(T0 + 10**6)
    counts = group.counts("page")
    assert (counts.converted, counts.converted + counts.unconverted, counts.off, counts.forced) == expected(events)
    assert counts.matched + counts.unmatched == sum(kind == "order" for kind, _, _ in events)
