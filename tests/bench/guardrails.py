"""How soon a harmful variant is withdrawn, how often a harmless one is, and what guardrails cost.

python -m tests.bench.guardrails [harm] [harmless] [cost] [--runs N] [--first-seed N] [--only TEXT]
"""

import argparse
import itertools
import time
from dataclasses import replace

import numpy as np

from stream.simulate.run import Average
from tests.bench.decide_traffic import table
from tests.support.guarded_site import HOUR_MS, MINUTE_MS, Page, Visits, as_control, tripled

VISITORS = 100_000


def wins(codes):
    return 0.7 * (codes[:, 0] == 2)


def win_together(codes):
    """s0=v1 and s1=v1 convert well only as a pair, so the bandit shows them together."""
    first, second = codes[:, 0] == 2, codes[:, 1] == 2
    return 1.0 * (first & second) - 0.7 * (first ^ second)


def wins_by_context(codes):
    return np.where((codes[:, 0] == 2) == (codes[:, -1] == 1), 0.5, -0.5)


def on_the_bound(codes, hours):
    return 1.2 ** (codes > 1).sum(axis=1)


def swinging(codes, hours):
    """A daily cycle, a rise through the first day, and an hour at ten times the rate in every 17."""
    return np.exp(0.7 * np.sin(hours * np.pi / 12)) * np.minimum(0.3 + hours / 12, 2) * np.where(hours % 17 > 16, 10, 1)


HARM = Page(ratio=tripled, appeal=wins)
HARMFUL = {
    "Converts as others do": Page(ratio=tripled),
    "Converts twice as well": HARM,
    "The same, with a window of 24 hours": replace(HARM, window="24h"),
    "The same, with a window of 7 days": replace(HARM, window="7d"),
    "7 days, and errors come after 30 minutes": replace(HARM, window="7d", delay_ms=lambda codes: 30 * MINUTE_MS),
    "One slot of two variants": replace(HARM, sizes=(2,)),
    "Mostly shown beside a harmless variant": replace(HARM, appeal=win_together),
    "15 guardrails": replace(HARM, guardrails=15),
    "Six slots of 8, and 15 guardrails": replace(HARM, sizes=(8,) * 6, guardrails=15),
    "Visitors come 5 times, and differ widely": replace(HARM, regulars=20_000),
}
LATE = "Breaks after 50,000 visitors"
HARMLESS = {
    "No variant differs": Page(),
    "Every variant is on the bound": Page(ratio=on_the_bound),
    "One winning variant, on the bound": Page(sizes=(2,), ratio=on_the_bound, appeal=wins, window="24h"),
    "Six slots of 8 and 15 guardrails, all on the bound": Page(
        sizes=(8,) * 6, guardrails=15, rate=0.004, ratio=on_the_bound, others_ratio=on_the_bound
    ),
    "On the bound, and the base rate swings": Page(
        ratio=lambda codes, hours: on_the_bound(codes, hours) * swinging(codes, hours), rate=0.005, appeal=wins
    ),
    "On the bound, and served to the context with 5 times the rate": Page(
        keys=(3, 2),
        appeal=wins_by_context,
        ratio=lambda codes, hours: on_the_bound(codes[:, :5], hours) * np.where(codes[:, -1] == 1, 2.5, 0.5),
    ),
    "On the bound, and visitors come 20 times": Page(ratio=on_the_bound, regulars=5_000),
    "On a lower bound, 7 days, events after 6 hours or twice that": Page(
        window="7d",
        bound={"at_least": "-10%"},
        rate=0.1,
        appeal=wins,
        ratio=lambda codes, hours: 0.9 ** (codes > 1).sum(axis=1),
        delay_ms=lambda codes: np.where(codes[:, 0] == 2, 12, 6) * HOUR_MS,
    ),
}


def exposed(page, seed, healthy=0):
    """How many saw s0=v1 while it did harm, and whether any other variant was withdrawn."""
    visits = Visits(replace(page, ratio=as_control), seed).run(healthy, batch=1_000, growth=0.1)
    visits.page, visits.shown = page, []
    visits.run(VISITORS, growth=0.02, until=lambda visits: "s0=v1" in visits.withdrawn)
    return sum(int((codes[:, 0] == 2).sum()) for codes in visits.shown), bool(set(visits.withdrawn) - {"s0=v1"})


def harm(seeds, only):
    for name, page, healthy in [*((name, page, 0) for name, page in HARMFUL.items()), (LATE, HARM, 50_000)]:
        if only in name:
            seen, blamed = np.array([exposed(page, seed, healthy) for seed in seeds]).T
            error = np.median(np.random.default_rng(0).choice(seen, (1_000, len(seen))), axis=1).std()
            median, most = f"{np.median(seen):,.0f} ± {error:,.0f}", f"{np.quantile(seen, 0.9):,.0f}"
            yield name, median, most, f"{blamed.sum()} of {len(seeds)}"


def harmless(seeds, only):
    for name, page in HARMLESS.items():
        if only in name:
            runs = (Visits(page, seed).run(VISITORS, 500, 0.1, lambda visits: visits.withdrawn) for seed in seeds)
            yield name, f"{sum(bool(visits.withdrawn) for visits in runs)} of {len(seeds)}"


def lost(page, seed):
    """The share of the best layout's conversions that was lost, and CPU milliseconds for the last snapshots."""
    visits = Visits(page, seed).run(VISITORS, 500, 0.1)
    layouts = np.array(list(itertools.product(*(range(1, size + 1) for size in page.sizes))))
    share = 1 - visits.goal_rate(np.concatenate(visits.shown)).mean() / visits.goal_rate(layouts).max()
    started = time.process_time()
    visits.run(4_000, batch=1_000)
    return 100 * share, 1e3 * (time.process_time() - started) / 4


def cost(seeds, only):
    without = None
    for guardrails in (0, 1, 15):
        share, taken = np.array([lost(Page(guardrails=guardrails), seed) for seed in seeds]).T
        without = share if without is None else without
        yield str(guardrails), str(Average.of(share)), str(Average.of(share - without)), f"{np.median(taken):.0f} ms"


PARTS = {
    "harm": (harm, ["The variant that triples a 1% rate", "Seen by (median)", "90th percentile", "Another withdrawn"]),
    "harmless": (harmless, ["No harmful variant", "Runs with a withdrawal"]),
    "cost": (cost, ["Guardrails", "Conversions lost, %", "More than with none", "1,000 visitors and a snapshot"]),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=30_000, help="tune on seeds below the default only")
    parser.add_argument("--only", default="", help="the cases whose name has this text")
    options = parser.parse_args()
    for measure, titles in map(PARTS.__getitem__, options.parts):
        table(titles, *measure(range(options.first_seed, options.first_seed + options.runs), options.only))
