"""Holds reports with thirty context keys against the truth, and against reports with only the keys that matter.

python -m tests.bench.report_keys [RUNS [FIRST_SEED [part of a case's name ...]]]
python -m tests.bench.report_keys speed

The cases in which the real learner chooses the layouts are slow, and run only if `bandit` is given as a name.
"""

import sys
import time
import tracemalloc
import warnings
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from stream.analysis.analysis import analyse
from tests.bench.report_calibration import averaged, covers
from tests.support.many_keys import CASES, KEYS, SPLIT_KEY, Site

TRIALS, PAGE_ROWS = 60_000, 8_192


def measures(site, keys):
    report, best, nothing = site.report(keys), site.best_rate(), np.nan
    plan, own = report.context_plan, site.rate_of(report.best)
    of_plan = site.rate_of(plan.rules) if plan else nothing
    followed = {"ship": own, "ship_by_context": of_plan}.get(report.decision, nothing)
    named, test = {each.key for each in report.context_keys if each.matters}, report.tests.get("context")
    return {
        "Layouts differ": report.layouts_differ,
        "Ship": report.decision == "ship",
        "By context": report.decision == "ship_by_context",
        "Loss if followed": 1 - followed / best,
        "A true key named": bool(named & set(site.case.matter)),
        "An idle key named": bool(named - set(site.case.matter)),
        "The plan's gain": plan.gain.value if plan else nothing,
        "Its true gain": of_plan / own - 1,
        "Gain covered": covers(plan.gain, of_plan / own - 1) if plan else nothing,
        "Rate covered": covers(report.best_rate, own),
        **in_one_context(site, report),
        "Context p < 0.05": bool(test and test.p_value is not None and test.p_value < 0.05),
    }


def in_one_context(site, report):
    """Where just one value or range prefers another layout: its gain by the report, 0 if it has none, and in truth."""
    said = truth = np.nan
    if len(site.case.matter) == 1 and len(np.unique(site.taste)) == 2 and report.best["slot0"] == "v0":
        said = max((each.gain.value for each in report.by_context if each.key in site.case.matter), default=0)
        rates = [site.rate_of(report.best | {"slot0": variant}, site.taste > 0) for variant in ("v0", "v1")]
        truth = rates[1] / rates[0] - 1
    return {"Gain in that context": said, "In truth": truth}


def calibration(runs=24, first_seed=1_000, *wanted):
    titled = False
    for name, case in CASES.items():
        if wanted and not any(part in name for part in wanted):
            continue
        if case.bandit and "bandit" not in wanted:
            continue
        count = int(runs) * (1 if case.lead else 2) // (6 if len(case.matter) > 2 else 1)  # the last is slow
        rows = {
            keys: []
            for keys in [tuple(KEYS), *[(*case.matter, SPLIT_KEY)] * (0 < len(case.matter) < 3 and not case.bandit)]
        }
        for run in range(count):
            site = Site(case, int(first_seed) + run, TRIALS)
            for keys, own in rows.items():
                own.append(measures(site, keys))
        for keys, own in rows.items():
            if not titled:
                titled = not print("| Truth | Keys | Runs |", " | ".join(own[0]), "|")
            shares = ("–" if np.isnan(share) else f"{share:.1%}" for share in averaged(own).values())
            print(f"| {name} | {len(keys)} | {count} |", " | ".join(shares), "|", flush=True)
    print(f"{time.process_time():.0f} CPU seconds")


def _pages(trials):
    return (trials[at : at + PAGE_ROWS] for at in range(0, len(trials), PAGE_ROWS))


def speed():
    print("| Truth | Trials | CPU s | Peak MB, beyond the trials |")
    for name, count in (("Two keys", 20_000), ("Two keys", 10**5), ("Two keys", 10**6), ("All keys a little", 10**5)):
        site = Site(CASES[name], 0, count, (2, 3, 2, 2, 2))
        arguments = site.experiment(), site.catalog(), partial(_pages, site.trials())
        del site
        start = time.process_time()
        tracemalloc.start()
        analyse(*arguments)
        seconds, peak = time.process_time() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        if count >= TRIALS:  # the first run compiles
            print(f"| {name} | {count:,} | {seconds:.1f} | {peak / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Mean of empty slice")
    with threadpool_limits(1):
        speed() if sys.argv[1:] == ["speed"] else calibration(*sys.argv[1:])
