"""Compiles or loads every kernel that a decision can need, so that no visitor waits for that."""

import numpy as np
from msgspec.structs import replace

from stream.decide.policy import Policy
from stream.experiment.catalog import Catalog
from stream.experiment.features import Features
from stream.experiment.file import Experiment, Holdout
from stream.records.posterior import Posterior
from stream.records.snapshot import Origin, Snapshot


def warm_up() -> None:
    experiment = Experiment(
        name="warm",
        window="1s",
        control={"slot": "a"},
        slots={"slot": ["a", "b"]},
        holdout=Holdout(0.5),
        propensities=True,
    )
    catalog, origin = Catalog.of(experiment), Origin(name=experiment.name, sequence=0)
    ones = np.ones(Features(catalog, experiment.model.interactions).size, np.float32)
    snapshot = Snapshot(origin=origin, experiment=experiment, catalog=catalog, posterior=Posterior(ones, ones))
    for each in (snapshot, replace(snapshot, shipped=experiment.control)):
        policy = Policy(each)
        policy.choose(np.arange(4, dtype=np.uint64))  # some are held out
        policy.decide("visitor", exclude={"slot": ["a"]}, force={"slot": "b"})
