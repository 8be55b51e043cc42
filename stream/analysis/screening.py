"""Chooses the context that the joint fit sees, when there are many keys, or numbers or texts among them.

With thirty keys every row differs, and most of the weights would be idle. So each key is first tested by itself, and
only those that may change variants' effects enter the fit. The others can still move the base rate, and a bandit that
serves by them would pass that off as a layout's effect. Their main effects are therefore added up, and the sum, cut
into steps, enters the fit as one more key. The priors of the chosen keys pay for their having been chosen.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from stream.analysis.cell_outcomes import CellOutcomes
from stream.analysis.change_test import in_time_order
from stream.analysis.counted_values import counted_values
from stream.analysis.design import KeySelection, room_for_values
from stream.analysis.key_evidence import KeyEvidence, log_mean
from stream.analysis.key_values import SOME_EVIDENCE, Candidate, KeyValues, fine_column
from stream.analysis.main_effects import MainEffects
from stream.analysis.survey import Survey
from stream.arrays import Codes, Floats
from stream.experiment.catalog import Catalog
from stream.experiment.columns import Column
from stream.experiment.file import Experiment
from stream.grouping import sums
from stream.records.trials import Trials

FEW_KEYS = 10  # so many are all fitted, with or without evidence

_FEW_ROWS, _FEWEST_KEYS = 200_000, 3  # with more rows an idle key is plain to see, and slow to fit
_BINNED_FROM = 50_000  # trials
_RECENT_SHARE, _RECENT_CHANCE = 1 / 3, 0.1  # after a change of taste, a key may show in the latest trials alone
_CLEAR_EVIDENCE, _BEYOND_DOUBT, _HIGHEST_PRICE = math.log(20), math.log(100), math.log(10_000)
# Beyond so many rows, keys are added only while their combinations are few enough for rows to be summed.
_MANY_ROWS, _FEW_CONTEXTS = 2_000_000, 1_000
_STEPS, _LEAST_STEP = 6, 0.08  # of the base rate, on either side of its mean; in probits


def needs_screening(catalog: Catalog) -> bool:
    keys = catalog.context_columns.values()
    values = sum(len(column.values) for column in keys)
    return bool(catalog.bins) or len(keys) > FEW_KEYS or values > max(0, room_for_values(catalog, len(keys), 0))


class _BaseRate(NamedTuple):
    """The sum of some keys' main effects."""

    effects: dict[int, Floats]  # by column and code
    step: float

    def codes(self, fine: Codes) -> Codes:
        steps = np.rint(_summed(self.effects, fine) / self.step).clip(-_STEPS, _STEPS)
        return np.asarray(steps + _STEPS + 1, np.uint16)


class Screening:
    """`catalog` has the slots, the chosen keys and the base rates. `recoded` gives trials its codes."""

    def __init__(self, experiment: Experiment, catalog: Catalog, survey: Survey, texts: Sequence[Column]) -> None:
        self._fine = fine = _finely_binned(catalog, survey.sample, texts)
        rows = survey.sample.binned(fine)
        values = counted_values(rows) if experiment.goal.value else None
        goal = CellOutcomes.of_values(values.trials, values.squares) if values else CellOutcomes.of(rows)
        others = [CellOutcomes.of(rows.of_metric(catalog.metrics.index(metric))) for metric in experiment.guardrails]
        candidates, effects = dict[int, Candidate](), []
        for outcomes in (goal, *others):
            if len(outcomes.cells):
                fit = MainEffects.of(fine, outcomes)
                effects.append(fit.effects)
                candidates = _candidates(experiment, fine, outcomes, fit) if outcomes is goal else candidates
        self._kept, self.left_out_matter = _chosen(fine, candidates, survey.rows, len(effects))
        whole = {at for at, own in self._kept.items() if own.column == fine.columns[at]}
        partly = [at for at, column in enumerate(fine.columns) if not column.is_slot and at not in whole]
        found = (_base_rate({at: own[at] for at in partly if own[at].any()}, rows) for own in effects)
        self._base_rates = [each for each in found if each]

        self._places = [at for at, column in enumerate(fine.columns) if column.is_slot or at in self._kept]
        columns = [self._kept[at].column if at in self._kept else fine.columns[at] for at in self._places]
        steps = tuple(map(str, range(-_STEPS, _STEPS + 1)))
        # No key can have a control character in its name.
        columns += [Column(f"\tbase rate {k}", False, steps, False) for k in range(len(self._base_rates))]
        self.catalog = replace(fine, columns=tuple(columns))
        self.selection = _selection(candidates, self._kept, len(self._base_rates))

    def recoded(self, trials: Trials) -> Trials:
        fine = self._fine.binned(trials.codes, trials.readings)
        columns = [self._kept[at].codes[fine[:, at]] if at in self._kept else fine[:, at] for at in self._places]
        codes = np.column_stack([*columns, *(each.codes(fine) for each in self._base_rates)])
        return replace(trials, codes=codes, readings=None)


def _finely_binned(catalog: Catalog, sample: Trials, texts: Sequence[Column]) -> Catalog:
    """The learner's bins play no part, so that a report on an export is the same as the live one."""
    ends = sample.impressions.cumsum()
    total = int(ends[-1]) if len(ends) else 0
    rows = np.searchsorted(ends, np.linspace(0, total, min(total, _BINNED_FROM), endpoint=False), "right")
    readings = np.zeros((len(rows), len(catalog.bins)), np.uint32)
    if sample.readings is not None:
        readings[:, : sample.readings.shape[1]] = sample.readings[rows]
    known = zip(catalog.bins, catalog.with_bins(texts).bins, readings.T, strict=True)
    return catalog.with_bins(fine_column(live, own, table.spellings | live.spellings) for live, table, own in known)


def _candidates(
    experiment: Experiment, fine: Catalog, outcomes: CellOutcomes, fit: MainEffects
) -> dict[int, Candidate]:
    """For each of today's keys, by its column."""
    order, traffic = np.argsort(in_time_order(outcomes.starts)), outcomes.by_period(outcomes.traffic)
    is_recent = np.empty(len(order), np.bool_)
    is_recent[order] = traffic[order].cumsum() > (1 - _RECENT_SHARE) * traffic.sum()
    recent, found = is_recent[outcomes.period], {}
    for at, column in enumerate(fine.columns):
        if column.name in experiment.context:
            shown = sums(fit.codes[at], outcomes.traffic, len(column.values) + 1)
            always, lately = (Candidate(column, each, shown) for each in KeyEvidence.of(fine, fit, at, recent))
            lately.log_factor += math.log(_RECENT_CHANCE)
            found[at] = lately if lately.log_factor > max(always.log_factor, SOME_EVIDENCE) else always
    return found


def _chosen(
    fine: Catalog, candidates: Mapping[int, Candidate], rows: int, base_rates: int
) -> tuple[dict[int, KeyValues], bool]:
    """The keys for the fit, by their column; and whether others clearly matter too, but found no room."""
    ranked = sorted(candidates, key=lambda at: -candidates[at].log_factor)
    wanted = ranked[: max(1, sum(each.log_factor > SOME_EVIDENCE for each in candidates.values()))]

    def evidence(keys: list[int]) -> float:
        """That the first of them matters, or all of them a little."""
        if not keys:
            return -math.inf
        together = KeyEvidence.of_all_keys([candidates[at].coarse_evidence for at in keys])
        return max(together, candidates[keys[0]].log_factor)

    least = SOME_EVIDENCE
    if len(ranked) <= (FEW_KEYS if rows <= _FEW_ROWS else _FEWEST_KEYS):
        wanted = ranked
    elif evidence(ranked[len(wanted) :]) > SOME_EVIDENCE:
        # Among so many keys some pass for chosen by luck, and the price of their bins would fall on all the others.
        wanted, least = ranked, _CLEAR_EVIDENCE
    layouts = math.prod(len(column.values) for column in fine.columns if column.is_slot)
    steps = 2 * _STEPS + 1
    kept, values, contexts = dict[int, KeyValues](), 0, 1
    for at in wanted:
        cells = min(rows, layouts * contexts * len(fine.columns[at].values) * steps**base_rates)
        room = room_for_values(fine, len(kept) + 1 + base_rates, 3 * cells * bool(kept), base_rates * steps) - values
        # Half of the room is left for the keys to come.
        own = candidates[at].values(max(2, room if at == wanted[-1] else room // 2), least)
        values, contexts = values + len(own.column.values), contexts * len(own.column.values)
        if kept and (len(own.column.values) > room or (rows > _MANY_ROWS and contexts > _FEW_CONTEXTS)):
            break
        kept[at] = own
    return kept, evidence(ranked[len(kept) :]) > _CLEAR_EVIDENCE


def _selection(candidates: Mapping[int, Candidate], kept: Mapping[int, KeyValues], base_rates: int) -> KeySelection:
    """A chosen key stands in for those left out, so the fit should see the average of its evidence and theirs.

    While none shows anything, that costs it nothing, and the expected loss still allows for a key that may yet matter.
    """
    left_out = [each.log_factor for at, each in candidates.items() if at not in kept]
    log_choices = {}
    for at, own in kept.items():
        average = float(log_mean(np.array([candidates[at].log_factor, *left_out])))
        price = own.log_choices + candidates[at].log_factor - average
        # Each of the key's weights pays it. Once the key is beyond doubt, that would only flatten its lesser effects.
        log_choices[own.column.name] = max(0.0, min(price, _HIGHEST_PRICE) - max(0.0, average - _BEYOND_DOUBT))
    log_tests = math.log(math.comb(len(candidates), len(kept))) + sum(own.log_choices for own in kept.values())
    return KeySelection(log_choices, base_rates, log_tests)


def _base_rate(effects: dict[int, Floats], sample: Trials) -> _BaseRate | None:
    """None if these effects hardly move the rate."""
    spread = math.sqrt(np.average(_summed(effects, sample.codes) ** 2, weights=sample.impressions))
    return _BaseRate(effects, max(_LEAST_STEP, spread / 2)) if spread > _LEAST_STEP / 3 else None


def _summed(effects: Mapping[int, Floats], codes: Codes) -> Floats:
    return sum((own.take(codes[:, at]) for at, own in effects.items()), np.zeros(len(codes)))
