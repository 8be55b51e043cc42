"""Snapshots with chosen weights, and a brute-force answer to compare the search with."""

import itertools

import numpy as np

from stream.experiment.catalog import Catalog
from stream.experiment.features import Features
from stream.records.posterior import Posterior
from stream.records.snapshot import Origin, Snapshot


def snapshot_of(experiment, seed=0, spread=0.1, sd=0.1, sequence=1, catalog=None, published_ms=0, **fields):
    """Means are random, and depend on the weights' names alone."""
    catalog = catalog or Catalog.of(experiment)
    features = Features(catalog, experiment.model.interactions)
    mean = np.array([np.random.default_rng([seed, name]).normal(0, spread) for name in features.hashes.tolist()])
    posterior = Posterior(mean.astype(np.float32), np.full(features.size, sd, np.float32))
    origin = Origin(name=experiment.name, sequence=sequence, published_ms=published_ms)
    return Snapshot(origin=origin, experiment=experiment, catalog=catalog, posterior=posterior, **fields)


def allowed_layouts(experiment, exclude=None):
    slots = {s: [v for v in names if v not in (exclude or {}).get(s, ())] for s, names in experiment.slots.items()}
    layouts = (dict(zip(slots, names, strict=True)) for names in itertools.product(*slots.values()))
    return [layout for layout in layouts if not experiment.forbids(layout)]


def scores(features, weights, codes):
    """Each row of weights by each row of codes."""
    active = features.active(codes)
    return (np.atleast_2d(weights).astype(float)[:, active] * (active >= 0)).sum(axis=2)
