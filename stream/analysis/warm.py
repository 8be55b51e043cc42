"""Compiles the analysis's kernels ahead of the first report."""

import numpy as np

from stream.analysis.analysis import analyse
from stream.analysis.audience import Audience
from stream.experiment.catalog import Catalog
from stream.experiment.file import Declared, Experiment
from stream.experiment.goal import Goal
from stream.experiment.readings import number_readings
from stream.records.trials import PERIOD_MS, Trials


def warm_up() -> None:
    """Analyses a small made-up shop. A kernel that only rare data needs is still compiled when it is first called."""
    slots = {"one": ["a", "b"], "other": ["a", "b"]}
    context: dict[str, Declared] = {"key": ["a", "b"], "size": "number"}
    experiment = Experiment(name="warm", window="1s", slots=slots, context=context, goal=Goal(value=True))
    rng, rows = np.random.default_rng(0), 2000
    codes = rng.integers(1, 3, (rows, 4), np.uint16)
    converted = (rng.random(rows) < 0.1 * codes[:, 0] + 0.2 * (codes[:, 1] == codes[:, 2])).astype(np.int64)
    time_ms = (1 + np.arange(rows) // 200) * 24 * PERIOD_MS
    trials = Trials(
        *(time_ms, np.zeros(rows, np.int64), codes, np.ones(rows, np.int64), converted),
        value=converted * rng.exponential(size=rows),
        visitor=rng.integers(1, rows, rows, np.uint32),
        readings=number_readings(codes[:, 3])[:, None],
    )
    analyse(experiment, Catalog.of(experiment), trials)
    plain = Experiment(name="warm", window="1s", slots=slots)
    analyse(plain, Catalog.of(plain), Trials(time_ms, trials.arm, codes[:, :2].copy(), trials.impressions, converted))
    _ = Audience(codes, np.ones(rows)).few  # only an audience of many contexts needs its kernel
