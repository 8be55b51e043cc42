"""Draws, against the same sums in floating point."""

import numpy as np
import pytest

from stream.decide.draw import Draws
from stream.decide.triangle import STRIP, in_strips, multiply
from stream.experiment.catalog import Catalog
from stream.experiment.features import Features, Group
from stream.records.posterior import Posterior, triangle_of
from tests.bench.pages import page

SEEDS = np.arange(200, dtype=np.uint64)


def test_a_triangle_of_any_size_is_multiplied_exactly():
    rng = np.random.default_rng(0)
    for size in (*range(1, 70), 319, 320):
        matrix = np.triu(rng.integers(-32_000, 32_000, (size, size)))
        vector, out = rng.integers(-200, 200, size + 1, np.int16), np.zeros(size + STRIP, np.int32)
        multiply(in_strips(matrix), vector, out)
        assert out[:size].tolist() == (matrix @ vector[:size]).tolist()


@pytest.mark.parametrize("sizes", [[2], [3, 4], [8, 8, 8]])
def test_a_joint_draw_is_the_factor_times_the_noise(sizes):
    features, rng = (
        Features(Catalog.of(page("joint", sizes, context={"key": ["a", "b"]})), True),
        np.random.default_rng(0),
    )
    mean, ones = rng.normal(0, 1e-4, features.size).astype(np.float32), np.ones(features.size, np.float32)
    factor = np.triu(rng.normal(size=(features.size,) * 2) * 10 ** rng.uniform(-4, 1, (features.size, 1)))
    factor[-1] = 0  # a weight that is known exactly
    widths = np.float32([0.5, 2])
    noise = Draws(Posterior(0 * ones, ones, widths=widths), features).weights(SEEDS)
    factor_widths = np.select(
        [features.group_of == Group.PAIR, features.group_of == Group.VARIANT_CONTEXT], [0.7, 0.2], 1
    )
    joint = Posterior(mean, ones, triangle_of(factor), widths, pair_width=0.7, context_width=0.2)
    error = Draws(joint, features).weights(SEEDS) - (mean + noise @ (factor * factor_widths).T)
    assert (np.abs(error) <= 0.002 * np.linalg.norm(factor * factor_widths, axis=1)).all()
