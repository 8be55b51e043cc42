"""Values that the first release gave. Visitors' layouts and the digests of stored imports depend on them."""

import numpy as np

from stream.decide.draw import Draws
from stream.decide.search import Search
from stream.experiment.catalog import Catalog
from stream.experiment.features import Features
from stream.hashing import hash_rows
from stream.records.posterior import Posterior
from stream.simulate.worlds import page

SEEDS = np.array([0, 1, 2**64 - 1], np.uint64)
PAGE = page(9, 9, 9)
FEATURES = Features(Catalog.of(PAGE), False)


def test_hashes_of_rows_never_change():
    found = hash_rows([np.array([-1, 1798761600000]), np.array([65_535, 0], np.uint16)])
    assert found.tolist() == [8771181703774272083, 8780757099465386812]


def test_a_seeds_draw_never_changes():
    ones = np.ones(FEATURES.size, np.float32)
    found = Draws(Posterior(0 * ones, ones, widths=np.float32([1, 2, 4])), FEATURES).weights(SEEDS)[:, 1:4]
    assert found.astype(float).round(4).tolist() == [
        [-2.2288, 0.5068, 0.8046],
        [-1.9987, -1.2411, 0.9302],
        [-3.0941, 7.4029, -3.1306],
    ]


def test_a_seeds_random_layout_never_changes():
    search = Search.of(PAGE, FEATURES)
    assert search.uniform(SEEDS, search.everything).tolist() == [[7, 15, 23], [0, 14, 26], [8, 14, 21]]
