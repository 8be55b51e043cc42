"""How often the health checks withhold a verdict, looking daily: on healthy sites, and on sites with a fault.

python -m tests.bench.health [healthy runs] [runs of each fault] [first seed]
"""

import sys
from collections import Counter

import numpy as np
from msgspec.structs import replace

from stream.analysis.analysis import analyse
from stream.experiment.file import Holdout
from tests.support.health_site import HELD, PAGE, Faults, Habits, Site

DAYS = 14
BY_VISITOR = replace(PAGE, attribution="visitor")
FAULTS = {
    "v=b loses 20% of its impressions, no holdout": (PAGE, Habits(), Faults(lost_b=0.2), 0.0),
    "The same, with loyal visitors and stale workers": (PAGE, Habits(0.3, stale_steps=1), Faults(lost_b=0.2), 0.0),
    "v=b loses 10%": (PAGE, Habits(), Faults(lost_b=0.1), 0.0),
    "The bandit's arm loses 20%, 10% holdout": (HELD, Habits(), Faults(lost_bandit=0.2), 0.0),
    "30% of v=b's impressions are sent twice": (PAGE, Habits(), Faults(doubled_b=0.3), 0.2),
    "v=b is 20% better, and 40% of its buyers log in": (BY_VISITOR, Habits(), Faults(login_b=0.4), 0.2),
    "The same, and 20% of buyers never saw the page": (BY_VISITOR, Habits(outsiders=0.25), Faults(login_b=0.4), 0.2),
}  # fmt: skip


def withheld(site):
    """The checks that withhold the verdict now. Only a doubt depends on the rest of the report, which is slow."""
    findings = site.findings().values()
    if any(each.level == "doubt" for each in findings):
        return {each.check for each in site.report().health if each.withholds}
    return {each.check for each in findings if each.level == "fault"}


def healthy_site(seed):
    """Each habit comes in about a third of the sites."""
    rng = np.random.default_rng([seed, 1])
    has = dict(zip(Habits._fields, rng.random(len(Habits._fields)) < 0.35, strict=True))
    has["monitor"] &= not has["anonymous"]  # a bot that cannot be capped, and that keeps its arm, is a fault
    sizes = {"loyal": 0.5, "stale_steps": 2, "excluded": 0.3, "outsiders": rng.choice([0.05, 0.25, 3])}
    habits = Habits(**{name: sizes.get(name, True) for name, on in has.items() if on})
    experiment = HELD if rng.random() < 0.5 else PAGE
    if rng.random() < 0.5 and not habits.anonymous:
        experiment = replace(experiment, attribution="visitor")
    return Site(experiment, habits, seed, lift_b=rng.choice([0, 0.1, 0.3, 1])), rng


def healthy_run(seed):
    """The checks that ever withheld the verdict, and those that would on a table of the last day's trials."""
    site, rng = healthy_site(seed)
    event, checks = rng.choice(["none", "share", "forbid", "ship"]), set()
    for day in range(DAYS):
        if day == 4 and event == "share":
            site.apply(replace(site.experiment, holdout=Holdout(0.3, PAGE.control)))
        if day == 4 and event == "forbid":
            site.apply(replace(site.experiment, forbid=[{"v": "b", "w": "y"}]))
        if day in (4, 6) and event == "ship":
            site.learner.ship({"v": "b", "w": "z"} if day == 4 else None)
        checks |= withheld(site.run(1))
    if event == "none" and site.experiment.holdout:
        table = analyse(site.experiment, site.learner.catalog, site.learner.trials())
        checks |= {f"{each.check}, as a table" for each in table.health if each.withholds}
    return checks


def faulty_run(experiment, habits, faults, lift_b, seed):
    """The day on which it is caught, or else the last day's decision."""
    site = Site(experiment, habits, seed, lift_b=lift_b)
    site.faults = faults
    return next((day + 1 for day in range(DAYS) if withheld(site.run(1))), None) or site.report().decision


def main(healthy=150, faulty=20, first_seed=30_000):
    runs = {seed: checks for seed in range(first_seed, first_seed + healthy) if (checks := healthy_run(seed))}
    print(
        f"Healthy: withheld in {len(runs)} of {healthy}", dict(Counter(c for own in runs.values() for c in own)), runs
    )
    print("\n| Fault | Caught | Median day | Missed, and given a verdict |\n|---|---|---|---|")
    for name, case in FAULTS.items() if faulty else ():
        ends = [faulty_run(*case, seed) for seed in range(first_seed, first_seed + faulty)]
        days = [end for end in ends if isinstance(end, int)]
        misled = faulty - len(days) - ends.count("keep_going")
        print(f"| {name} | {len(days)} of {faulty} | {np.median(days) if days else ''} | {misled} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
