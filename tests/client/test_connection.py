"""Waiting for an experiment, and asking for one that is not there."""

import pytest

from stream import Client, UnknownExperiment
from tests.support.serving import Topics, checkout
from tests.support.snapshots import snapshot_of
from tests.support.work import lines_run


def test_wait_ready_takes_its_timeout_by_position(site):
    Topics(site.settings).create().publish(snapshot_of(checkout()))
    with Client(site.settings) as client:
        assert client.wait_ready("checkout", 60).experiments() == ["checkout"]
        with pytest.raises(UnknownExperiment):
            client.wait_ready("absent", 0.1)


def test_unknown_names_that_keep_differing_get_a_suggestion_for_bounded_work(site):
    names = [f"checkout-{number * 7919:08}-" + "spring-sale-" * 6 + "page" for number in range(100)]
    Topics(site.settings).create().publish(*(snapshot_of(checkout(name=name)) for name in names))
    with Client(site.settings).wait_ready() as client:

        def misspell(name):
            with pytest.raises(UnknownExperiment) as raised:
                client.decide(name + "x")
            assert str(raised.value).endswith(f"did you mean {name!r}?")

        misspell(names[0])  # the first also indexes the names
        # Comparing the wrong name in full with each of the hundred takes half a million lines.
        assert max(lines_run(lambda name=name: misspell(name)) for name in names[1:]) < 10_000
