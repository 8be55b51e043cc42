"""What each context is served now, found by asking the policy about recent visitors."""

import numpy as np
from msgspec.structs import replace

from stream.arrays import Codes
from stream.console.findings import ServedKey, ServedValue
from stream.decide.policy import Policy
from stream.experiment.columns import Column
from stream.records.snapshot import Snapshot
from stream.records.trials import Trials

VISITORS = 4_096
_LEAST_RECENT = 500  # with fewer settled trials than this, contexts are made up
_LEAST_OF_A_VALUE = 20
_MOST_VALUES = 12
_CLEAR_GAP = 0.25  # in a variant's share, between one value's visitors and all of them


def served_by_context(snapshot: Snapshot, recent: Trials) -> list[ServedKey]:
    """The contexts of `recent` trials are used, and not each value alone, because keys often go together."""
    columns, experiment = list(enumerate(snapshot.catalog.columns)), snapshot.experiment
    keys = [(place, column) for place, column in columns if column.name in experiment.context]
    if not keys or snapshot.state != "running":
        return []
    rng, is_real = np.random.default_rng(0), len(recent) >= _LEAST_RECENT
    contexts = np.zeros((VISITORS, len(columns)), np.uint16)
    codes = recent.binned(snapshot.catalog).codes
    for place, column in keys:
        if is_real:
            contexts[:, place] = np.resize(codes[:, place], VISITORS)
        else:
            contexts[:, place] = rng.integers(1, len(column.values) + 1, VISITORS)
    to_bandit = replace(
        snapshot, experiment=replace(experiment, share=1.0, holdout=None, control=experiment.control_layout)
    )
    chosen = Policy(to_bandit).choose(rng.integers(2**64, size=VISITORS, dtype=np.uint64), contexts)
    slots = [(column, chosen[:, place]) for place, column in columns if column.name in experiment.slots]
    found = [_served(column, contexts[:, place], slots, is_real=is_real) for place, column in keys]
    return [key for _, key in sorted(found, key=lambda pair: -pair[0]) if key.values]


def _served(key: Column, codes: Codes, slots: list[tuple[Column, Codes]], *, is_real: bool) -> tuple[float, ServedKey]:
    """With its rank. A gap is between a value's share of a variant and everyone's, less what chance explains."""
    counts, values, gaps = np.bincount(codes), [], {slot.name: 0.0 for slot, _ in slots}
    commonest = [code for code in np.argsort(-counts)[:_MOST_VALUES].tolist() if counts[code] >= _LEAST_OF_A_VALUE]
    for code in sorted(commonest, key=lambda code: code or len(counts)):
        layout, shares = {}, {}
        for slot, variants in slots:
            overall = np.bincount(variants) / len(variants)
            own = np.bincount(variants[codes == code], minlength=len(overall)) / counts[code]
            layout[slot.name], shares[slot.name] = slot.values[int(own.argmax()) - 1], float(own.max())
            gaps[slot.name] = max(gaps[slot.name], float(np.abs(own - overall).max() - 1 / np.sqrt(counts[code])))
        traffic = float(counts[code] / len(codes)) if is_real else None
        values.append(ServedValue(key.values[code - 1] if code else None, traffic, layout, shares))
    differs = [slot for slot, gap in gaps.items() if gap >= _CLEAR_GAP and len({v.layout[slot] for v in values}) > 1]
    return bool(differs) + max(gaps.values()), ServedKey(key.name, differs, values)
