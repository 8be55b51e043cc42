"""Tallies from a known truth, for reports."""

import itertools

import numpy as np
from scipy.special import ndtr, ndtri

from stream.experiment.catalog import Catalog
from stream.records.trials import Trials

DAY_MS = 86_400_000
START_MS = 1798761600000  # 2027-01-01


def every_cell(experiment):
    sizes = [len(column.values) for column in Catalog.of(experiment).columns]
    return np.array(list(itertools.product(*(range(1, size + 1) for size in sizes))), np.uint16)


def tally(rng, codes, impressions, score=0.0, *, base=0.05, period=0, arm=0):
    """Each row converts at Φ(Φ⁻¹(base) + score)."""
    impressions, period, arm = (np.zeros(len(codes), np.int64) + column for column in (impressions, period, arm))
    return Trials(period, arm, codes, impressions, rng.binomial(impressions, ndtr(ndtri(base) + score)))


def write_random_table(path, page, rows, seed=0):
    """One impression a row, with uniformly random layouts and contexts."""
    rng, columns = np.random.default_rng(seed), page.slots | page.context
    cells = [np.array(values, object)[rng.integers(len(values), size=rows)] for values in columns.values()]
    outcomes = np.array(["0", "1"], object)[(rng.random(rows) < 0.1).astype(int)]
    path.write_text("\n".join(map(",".join, [[*columns, "converted"], *zip(*cells, outcomes, strict=True)])))
    return path
