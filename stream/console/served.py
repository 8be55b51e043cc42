"""What each context is served now, found by asking the policy about recent visitors."""

from itertools import pairwise
from typing import TypeAlias

import numpy as np
from msgspec.structs import replace

from stream.arrays import Codes, Ints
from stream.console.findings import ServedKey, ServedValue
from stream.decide.policy import Policy
from stream.experiment.columns import OTHER, Column, range_text
from stream.records.snapshot import Snapshot
from stream.records.trials import Trials

Chosen: TypeAlias = list[tuple[Column, Codes]]  # each slot, with every visitor's variant
TableRows: TypeAlias = list[tuple[str | None, list[int]]]  # each row's name, and the key's codes that it sums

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


def _served(key: Column, codes: Codes, slots: Chosen, *, is_real: bool) -> tuple[float, ServedKey]:
    """With its rank. A gap is between a value's share of a variant and everyone's, less what chance explains."""
    counts = np.bincount(codes, minlength=len(key.values) + 1)
    common = np.flatnonzero(counts >= _LEAST_OF_A_VALUE)
    tables = {slot.name: _crossed(key, codes, slot, variants) for slot, variants in slots}
    gaps, differs = [0.0], []
    for name, table in tables.items() if len(common) else ():
        gap = np.abs(table[common] / counts[common, None] - table.sum(axis=0) / len(codes)).max(axis=1)
        gaps.append(float((gap - 1 / np.sqrt(counts[common])).max()))
        if gaps[-1] >= _CLEAR_GAP and len(set(table[common].argmax(axis=1))) > 1:
            differs.append(name)
    differing = [tables[name] for name in differs]
    rows = _ranges(key, counts, differing) if key.kind == "number" else _commonest(key, counts)
    values = []
    for label, own in rows:
        if (count := counts[own].sum()) >= _LEAST_OF_A_VALUE:
            sums = [(slot, tables[slot.name][own].sum(axis=0)) for slot, _ in slots]
            layout = {slot.name: slot.values[int(row.argmax()) - 1] for slot, row in sums}
            shares = {slot.name: float(row.max() / count) for slot, row in sums}
            values.append(ServedValue(label, float(count / len(codes)) if is_real else None, layout, shares))
    return bool(differs) + max(gaps), ServedKey(key.name, differs, values)


def _crossed(key: Column, codes: Codes, slot: Column, variants: Codes) -> Ints:
    """How many visitors got each variant, with a row for each code of the key."""
    table = np.zeros((len(key.values) + 1, len(slot.values) + 1), np.int64)
    np.add.at(table, (codes, variants), 1)
    return table


def _ranges(key: Column, counts: Ints, tables: list[Ints]) -> TableRows:
    """Neighbouring bins make one range, unless they differ in the commonest variant of one of these tables."""
    common = [code for code in range(1, len(key.edges) + 2) if counts[code] >= _LEAST_OF_A_VALUE]
    cuts = [b for a, b in pairwise(common) if any(table[a].argmax() != table[b].argmax() for table in tables)]
    ends = [0, *key.edges, 0]
    spans = pairwise([1, *cuts, len(ends)])
    ranges = [(range_text(ends[first - 1], ends[stop - 1]), [*range(first, stop)]) for first, stop in spans]
    return [*ranges, (None, [*{0, key.missing_code}])]


def _commonest(key: Column, counts: Ints) -> TableRows:
    given = [code for code in range(1, len(key.values) + 1) if code != key.missing_code]
    named = [code for code in given if not (key.is_binned and key.values[code - 1] == OTHER)]
    most = sorted(sorted(named, key=lambda code: -counts[code])[:_MOST_VALUES])
    others = [code for code in given if code not in most]
    return [*((key.values[code - 1], [code]) for code in most), (OTHER, others), (None, [*{0, key.missing_code}])]
