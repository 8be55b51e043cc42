"""How soon the learner leaves a broken variant, and what watching for one costs. The figures of docs/reacting.md.

    python -m tests.bench.react breaks steady cost [--first-seed N] [--seeds N] [--results FILE]

Each run is appended to the results file, and one that is there already is not made again. `steady` also runs
on commits from before the learner reacted. Tune on seeds below 10,000 only.
"""

import argparse
import json
import time
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np

from stream.simulate.worlds import Effects, World, page
from tests.support.breaking_site import HOUR, MINUTE, Site

WINDOWS = ("30m", "24h", "7d")
PAGES = {  # variants, devices, effects, and whether there are nights
    "3%": ((2, 3, 2, 2, 2), 0, Effects(0.03, 0.08, 0.04), False),
    "3%, devices, nights": ((2, 3, 2, 2, 2), 2, Effects(0.03, 0.08, 0.04, context=0.1, variant_context=0.04), True),
    "1%": ((4, 3, 3), 0, Effects(0.01, 0.08, 0.04), False),
    "10%, nights": ((5, 4, 3, 2), 0, Effects(0.1, 0.06, 0.03), True),
}
BREAK_AT, BROKEN_FOR, AFTER_OUTAGE, STEADY_FOR = 240, 72, 200, 120  # hours


def new_site(name, window, seed):
    variants, devices, effects, nights = PAGES[name]
    return Site(World.drawn(page(*variants, devices=devices, window=window), effects, seed), seed, nights=nights)


def without_reacting():
    return mock.patch("stream.learn.fall_watch.FallWatch.is_due", return_value=False)


def count(site, step):
    return sum(text.startswith(step) for text in site.steps())


def breaks(name, window, seed):
    site = new_site(name, window, seed)
    site.run(BREAK_AT, 8 * HOUR)
    variant = site.leading(seed % len(site.world.experiment.slots))
    result = broken(site.branch(), variant, 0, "zero") | broken(site.branch(), variant, 0.5, "half")
    outages = {hours: outage(site.branch(), hours) for hours in (12, 72)}
    lost = {0: site.lost}
    for hours in sorted({*outages, *(each + AFTER_OUTAGE for each in (0, *outages))}):
        site.run(hours - max(lost), 12 * HOUR)
        lost[hours] = site.lost
    for hours, (during, after, demotions) in outages.items():
        result[f"outage {hours}"] = after, lost[hours + AFTER_OUTAGE] - lost[hours]
        result[f"outage {hours}, as much data"] = after, lost[AFTER_OUTAGE] - lost[0]
        result[f"with outage {hours}"] = during + after, lost[hours + AFTER_OUTAGE] - lost[0]
        result[f"blamed {hours}"] = demotions - count(site, "demoted")
    return result | {"probes": count(site, "probe started"), "demotions": count(site, "demoted")}


def broken(site, variant, factor, label):
    """The visitors who see it, retests included, and then the hours until it is taken back."""
    (column, code), end_ms, seen = variant, site.now + BROKEN_FOR * HOUR, 0
    subject = f"slot{column}=v{code - 1}"
    site.factors[variant] = factor
    while site.now < end_ms:
        step_ms = 6 * HOUR if subject in site.demoted else max(15 * MINUTE, min(HOUR, seen // 8_000 * HOUR))
        step_ms = min(step_ms, end_ms - site.now)
        seen += int((site.run(step_ms / HOUR, step_ms)[:, column] == code).sum())
    result = {label: seen, f"{label} found": subject in site.demoted}
    result[f"{label} others"] = len(set(site.demoted) - {subject})
    site.factors.clear()
    while subject in site.demoted and site.now < end_ms + BROKEN_FOR * HOUR:
        site.run(2, 2 * HOUR)
    return result | ({f"{label} back": (site.now - end_ms) / HOUR} if result[f"{label} found"] else {})


def outage(site, hours):
    """What is lost during it and after it, and the demotions by the end."""
    before, site.tracked = site.lost, False
    site.run(2, 30 * MINUTE)
    site.run(hours - 2, 12 * HOUR)
    during, site.tracked = site.lost - before, True
    site.run(AFTER_OUTAGE, 12 * HOUR)
    return during, site.lost - before - during, count(site, "demoted")


def steady(name, window, seed):
    (site := new_site(name, window, seed)).run(STEADY_FOR, 3 * HOUR)
    result = {"regret": site.lost / (1000 * STEADY_FOR), "probes": count(site, "probe started")}
    result["demotions"] = count(site, "demoted")
    if result["probes"]:  # with none, every decision is the same
        with without_reacting():
            (site := new_site(name, window, seed)).run(STEADY_FOR, 3 * HOUR)
    return result | {"regret off": site.lost / (1000 * STEADY_FOR)}


def cost(window, per_hour, every_ms):
    """CPU milliseconds for a snapshot and for taking in the events between two, with reacting on and off by turns."""
    site = new_site("3%", window, 0)
    site.run(24, 8 * HOUR)
    site.per_hour = per_hour
    sites, spent = [site, site.branch()], np.zeros((2, 2))
    for turn in range(80):
        own, learner = spent[turn % 2], sites[turn % 2].learner
        timers = [_timed(learner, name, own, name == "snapshot") for name in ("add_decoded", "advance", "snapshot")]
        with timers[0], timers[1], timers[2], without_reacting() if turn % 2 else mock.MagicMock():
            sites[turn % 2].run(every_ms / HOUR, every_ms)
    (events, snapshot), (events_off, snapshot_off) = spent * 1000 / 40
    print(
        f"{window} at {per_hour:,} an hour: events {events:.2f} ms against {events_off:.2f}, "
        f"snapshot {snapshot:.1f} ms against {snapshot_off:.1f}"
    )


def _timed(learner, name, spent, place):
    method = getattr(learner, name)

    def timed(*arguments):
        started = time.process_time()
        result = method(*arguments)
        spent[int(place)] += time.process_time() - started
        return result

    return mock.patch.object(learner, name, timed)


def ratio(pairs):
    """Of the sums, with its standard error."""
    own, other = np.transpose(pairs)
    value = own.sum() / other.sum()
    return f"{value:.2f} ± {np.sqrt(((own - value * other) ** 2).sum()) / other.sum():.2f}"


def summarise(kind, runs):
    groups = {"all": runs} | {key: [run for run in runs if key in run["case"]] for key in (*WINDOWS, *PAGES)}
    for title, group in groups.items():
        figures = [f"{len(group)} runs"]
        for key in dict.fromkeys(key for run in group for key in run if key != "case"):
            values = [run[key] for run in group if key in run]
            if "outage" in key:
                figures.append(f"{key} {ratio(values)}")
            elif key == "regret off":
                figures.append(f"against off {ratio([(run['regret'], run[key]) for run in group])}")
            elif key in ("zero", "half") or key.endswith("back"):
                figures.append(f"{key} {np.median(values):,.0f} (worst {max(values):,.0f})")
            else:
                figures.append(f"{key} {np.mean(values):.4f}" if key == "regret" else f"{key} {sum(values)}")
        if group:
            print(f"{kind}, {title}: " + "; ".join(figures))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="+", choices=["breaks", "steady", "cost"])
    parser.add_argument("--first-seed", type=int, default=20_000)
    parser.add_argument("--seeds", type=int, default=4, help="for each page and window")
    parser.add_argument("--windows", nargs="+", default=WINDOWS)
    parser.add_argument("--results", type=Path, default=Path("react.jsonl"))
    options = parser.parse_args()
    lines = options.results.read_text().splitlines() if options.results.exists() else []
    done = {tuple(run["case"]): run for run in map(json.loads, lines)}
    for kind in options.kinds:
        if kind == "cost":
            for window, (per_hour, every_ms) in product(options.windows, ((1_000, HOUR // 4), (3_600_000, 5_000))):
                cost(window, per_hour, every_ms)
            continue
        runs = []
        for index, name, window in product(range(options.seeds), PAGES, options.windows):
            seed = options.first_seed + 100 * index + 10 * list(PAGES).index(name) + WINDOWS.index(window)
            if (case := (kind, name, window, seed)) not in done:
                done[case] = {"case": case} | {"breaks": breaks, "steady": steady}[kind](name, window, seed)
                with options.results.open("a") as file:
                    print(json.dumps(done[case]), file=file)
            runs.append(done[case])
        summarise(kind, runs)


if __name__ == "__main__":
    main()
