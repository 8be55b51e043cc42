import numpy as np
import pytest

from stream.experiment.file import Experiment
from stream.simulate.worlds import Effects, World, page
from tests.support.snapshots import allowed_layouts

RULED = Experiment(
    name="ruled",
    window="1h",
    slots={"title": ["a", "b", "c"], "image": ["x", "y"], "button": ["red", "blue"]},
    context={"device": ["mobile", "desktop"]},
    forbid=[{"title": "a", "image": "x"}, {"title": "c"}],
)


@pytest.mark.parametrize("seed", range(5))
def test_the_best_and_the_average_are_over_allowed_layouts(seed):
    world, layouts = World.drawn(RULED, Effects(0.1, 0.2, 0.2, 0.1, 0.2), seed), allowed_layouts(RULED)
    encode = world.features.catalog.encode
    rows = [[encode(layout, {"device": device}) for layout in layouts] for device in RULED.context["device"]]
    rates = np.array([world.rates(np.array(codes)) for codes in rows])
    assert world.layout_count() == len(layouts)
    assert world.best == layouts[rates.mean(axis=0).argmax()]
    assert world.best_rewards == pytest.approx(rates.max(axis=1))
    assert world.random_rate == pytest.approx(rates.mean())


def test_a_page_too_large_to_list_still_has_its_best():
    world = World.drawn(page(*[8] * 10), Effects(pair=0), 0)
    winners = world.weights[1:81].reshape(10, 8).argmax(axis=1)
    assert world.best == {f"slot{slot}": f"v{variant}" for slot, variant in enumerate(winners)}
    assert world.layout_count() == 8**10
