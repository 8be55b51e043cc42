"""Figures from windows that are still open. They fill the wait for settled trials, and never make a verdict."""

import numpy as np

from stream.analysis.result import OpenArm, OpenVariant, Provisional
from stream.arrays import Codes
from stream.experiment.arm import Arm
from stream.experiment.file import Layout
from stream.records.snapshot import Snapshot

_CONTEXTS = 256  # that a layout's rate is averaged over


def provisional(snapshot: Snapshot, leader: Layout | None) -> Provisional | None:
    """`leader` is the serving model's best, if anything has converted. None if no window is open."""
    counts, columns, experiment = snapshot.summary.open_counts, snapshot.catalog.columns, snapshot.experiment
    if counts is None or not any(trials for trials, _ in counts.by_arm):
        return None
    found = {(columns[at].name, columns[at].values[code - 1]): own for at, code, *own in counts.by_variant}
    variants = [
        OpenVariant(slot, variant, *found.get((slot, variant), (0, 0)))
        for slot, names in experiment.slots.items()
        for variant in names
    ]
    order = Arm.BANDIT, Arm.HOLDOUT, Arm.NONE
    arms = [OpenArm(arm.name.lower(), *counts.by_arm[arm]) for arm in order if counts.by_arm[arm][0]]
    rate = value = lift = None
    if leader is not None:
        contexts = _usual_contexts(snapshot)
        rate, value = _expected(snapshot, leader, contexts)
        if (control := experiment.control_layout) is not None:
            control_rate, control_value = _expected(snapshot, control, contexts)
            own, base = (rate, control_rate) if value is None or control_value is None else (value, control_value)
            lift = (own - base) / abs(base) if base else None
    impressions, conversions = map(sum, zip(*counts.by_arm, strict=True))
    return Provisional(impressions, conversions, arms, variants, leader, rate, value, lift)


def _usual_contexts(snapshot: Snapshot) -> Codes:
    """Rows of the catalog in which each context value is about as common as in the settled trials."""
    rng, columns = np.random.default_rng(0), snapshot.catalog.columns
    rows = np.zeros((_CONTEXTS if snapshot.experiment.context else 1, len(columns)), np.uint16)
    for place, column in enumerate(columns):
        if (declared := snapshot.experiment.context.get(column.name)) is not None:
            seen = snapshot.summary.context_seen.get(column.name) or dict.fromkeys(
                column.values if column.is_binned else declared, 1
            )
            shares = np.cumsum(list(seen.values())) / sum(seen.values())
            codes = np.array([column.codes.get(value, 0) for value in seen])
            rows[:, place] = rng.permutation(codes[shares.searchsorted((np.arange(len(rows)) + 0.5) / len(rows))])
    return rows


def _expected(snapshot: Snapshot, layout: Layout, contexts: Codes) -> tuple[float, float | None]:
    """Its rate and, if the goal has a value, its value for each trial."""
    posterior, active = snapshot.posterior, snapshot.features.active(contexts + snapshot.catalog.encode(layout, None))
    value = float(posterior.value.values(active).mean()) if posterior.value else None
    return float(posterior.rates(active).mean()), value
