"""Withdrawing a variant that breaks a guardrail, and bringing it back."""

from dataclasses import replace

import numpy as np
import pytest

from stream import Learner, Policy, Snapshot
from stream.errors import InputError
from stream.events.arrays import Conversions, Impressions, metric_hashes
from stream.experiment.actions import Restore
from stream.learn import guardrails
from tests.support.group import Group
from tests.support.guarded_site import HOUR_MS, START_MS, Page, Visits, as_control, tripled

SMALL = Page(sizes=(3, 2), ratio=tripled, rate=0.05)


def events(codes, rate, seed=0, start_ms=START_MS, gap_ms=100, delay_ms=0, visitor=0):
    """Trials with these codes, of which each has an m0 at this rate."""
    rng, codes = np.random.default_rng([seed, start_ms]), np.asarray(codes, np.uint16)
    keys, time_ms = rng.integers(2**64, size=len(codes), dtype=np.uint64), start_ms + gap_ms * np.arange(len(codes))
    rows = rng.random(len(codes)) < rate
    found = Conversions(keys[rows], (time_ms + delay_ms)[rows], metric=metric_hashes(["m0"]).repeat(rows.sum()))
    return Impressions(keys, time_ms, codes, visitor=visitor), found


def uniform(count, sizes=(3, 2), seed=0):
    return np.random.default_rng(seed).integers(1, np.add(sizes, 1), (count, len(sizes)))


def withdrawn(learner):
    return [each.choice for each in learner.snapshot().withdrawn]


def harmed(page=SMALL):
    """A learner that has withdrawn s0=v1, from 6,000 trials in ten minutes."""
    learner, codes = Learner(page.experiment()), uniform(6_000)
    learner.add_decoded(*events(codes, 0.05 * tripled(codes, 0)))
    assert withdrawn(learner) == ["s0=v1"]
    return learner


@pytest.mark.parametrize("window", ["30m", "7d"])
def test_a_winning_variant_that_triples_errors_is_withdrawn_soon(window):
    page = Page(window=window, ratio=tripled, appeal=lambda codes: 1.5 * (codes[:, 0] == 2))
    runs = [Visits(page, seed).run(20_000, 400, until=lambda visits: visits.withdrawn) for seed in range(5)]
    assert [visits.withdrawn for visits in runs] == [["s0=v1"]] * 5
    assert np.median([(np.concatenate(visits.shown)[:, 0] == 2).sum() for visits in runs]) < 3_000

    visits = runs[0].run(2_000, 1_000)
    assert not (np.concatenate(visits.shown[-2:])[:, 0] == 2).any()
    assert [event.what.split(":")[:2] for event in visits.learner.history() if event.by == "learner"] == [
        ["withdrawn", " s0=v1 breaks the guardrail on m0"]
    ]


def test_a_variant_that_breaks_late_is_withdrawn_though_the_control_was_hardly_seen():
    page = Page(sizes=(2,), rate=0.03, appeal=lambda codes: 1.5 * (codes[:, 0] == 2))
    visits = Visits(page, 0).run(40_000, 4_000)
    assert (visits.shown[-1] == 1).mean() < 0.05
    visits.page = replace(page, ratio=tripled)
    (found,) = visits.run(8_000, 500, until=lambda visits: visits.withdrawn).snapshot.withdrawn
    assert found.ratio > 2  # and not the 1.3 of all its trials together


@pytest.mark.parametrize("together", [0.9, 0.99, 1.0])
@pytest.mark.parametrize("harm", [3, 40])
def test_a_variant_is_not_blamed_for_its_neighbour(together, harm):
    learner, rng = Learner(Page(sizes=(2, 2)).experiment()), np.random.default_rng(0)
    first = rng.integers(1, 3, 50_000)
    codes = np.column_stack([first, np.where(rng.random(len(first)) < together, first, 3 - first)])
    learner.add_decoded(*events(codes, np.where(first == 2, 0.02 * harm, 0.02)))
    assert withdrawn(learner) == ["s0=v1"] * (together < 1)


def test_a_variant_is_not_blamed_for_its_hours_or_its_visitors():
    rng, count = np.random.default_rng(0), 40_000
    late, keys = np.arange(count) > count // 2, rng.integers(1, 3, (count, 2))
    for risky in (late, keys[:, 0] == 2, keys[:, 0] == keys[:, 1]):
        learner = Learner(Page(sizes=(2,), keys=(2, 2)).experiment())
        codes = np.column_stack([1 + (rng.random(count) < np.where(risky, 0.9, 0.1)), keys])
        learner.add_decoded(*events(codes, np.where(risky, 0.1, 0.02)))
        assert withdrawn(learner) == []


def test_a_few_visitors_who_always_fail_are_not_many_failures():
    """One person in 50 fails on each of 40 visits, and keeps one variant."""
    found = {"same people": 0, "strangers": 0}
    for seed in range(6):
        rng = np.random.default_rng(seed)
        who, people = rng.integers(500, size=20_000), rng.integers(1, 2**32, 500, np.uint32)
        codes, fails = uniform(500, (4,), seed)[who], (rng.random(500) < 0.02)[who]
        for name, visitor in (("same people", people[who]), ("strangers", 0)):
            learner = Learner(Page(sizes=(4,), window="90d").experiment())
            learner.add_decoded(*events(codes, fails, gap_ms=170_000, visitor=visitor))
            found[name] += bool(withdrawn(learner))
    assert found["same people"] == 0 < found["strangers"]


@pytest.mark.parametrize(("ratio", "slowness", "expected"), [(1, 1, []), (1, 3, []), (0.5, 1, ["s0=v1"])])
def test_a_lower_bound_on_a_slow_metric_waits_for_its_events(ratio, slowness, expected):
    """The variant takes over as time goes on, so its trials are the younger."""
    learner = Learner(Page(sizes=(2,), window="7d", bound={"at_least": "-10%"}).experiment())
    rng, count = np.random.default_rng(0), 24_000
    variant = rng.random(count) < np.linspace(0.2, 0.95, count)
    delay_ms = (rng.exponential(HOUR_MS, count) * np.where(variant, slowness, 1)).astype(np.int64)
    shown, found = events(1 + variant[:, None], np.where(variant, 0.3 * ratio, 0.3), gap_ms=3_600, delay_ms=delay_ms)
    for hour in range(24):
        rows, due = slice(1_000 * hour, 1_000 * hour + 1_000), (found.time_ms - START_MS) // HOUR_MS == hour
        learner.add_decoded(
            Impressions(*(part[rows] for part in shown[:3])),
            Conversions(found.key[due], found.time_ms[due], metric=found.metric[due]),
        )
        learner.advance(START_MS + (hour + 1) * HOUR_MS)
        learner.snapshot()
    assert withdrawn(learner) == expected


@pytest.mark.parametrize(("ratio", "at_last"), [(1, []), (2, ["s0=v1"])])
def test_a_variant_that_only_brings_a_slow_event_sooner_is_served_again_for_good(ratio, at_last):
    """Refunds come after eight hours, or after ten minutes."""
    page = Page(sizes=(2,), window="2d", rate=0.05, ratio=lambda codes, _: np.where(codes[:, 0] == 2, ratio, 1))
    visits = Visits(replace(page, delay_ms=lambda codes: np.where(codes[:, 0] == 2, 1 / 6, 8) * HOUR_MS), 0)
    assert visits.run(4_000, 2_000).withdrawn == ["s0=v1"]
    assert visits.run(60_000, 5_000).withdrawn == at_last
    steps = [event.what for event in visits.learner.history() if "s0=v1" in event.what and "guardrail" in event.what]
    assert steps[1:] == ["s0=v1 is served again: now that more m0 events have come, it keeps that guardrail"] * (
        not at_last
    )


def test_a_withdrawal_stands_when_its_trials_are_among_those_that_a_look_passes_over(monkeypatch):
    monkeypatch.setattr(guardrails, "OPEN_AT_EACH_END", 4_000)
    learner, codes = Learner(Page(sizes=(2,), window="1d").experiment()), uniform(4_000, (2,))
    for part, (shown, rate) in enumerate([(codes, 0.05), (codes, 0.1 * tripled(codes, 0)), (codes // codes, 0.05)]):
        learner.add_decoded(*events(shown, rate, start_ms=START_MS + part * HOUR_MS))
        assert withdrawn(learner) == ["s0=v1"] * (part > 0)


def test_the_control_stays_when_every_other_variant_goes():
    page = replace(SMALL, more={"forbid": [{"s0": "v0", "s1": "v1"}], "model": {"preset": "paper"}})
    learner, codes = Learner(page.experiment()), uniform(8_000)
    learner.add_decoded(*events(codes, 0.02 * 3.0 ** (codes > 1).sum(axis=1)))
    snapshot = Snapshot.from_bytes(learner.snapshot().to_bytes())
    assert [each.choice for each in snapshot.withdrawn] == ["s0=v1", "s0=v2", "s1=v1"]
    assert all(2.2 < each.ratio < 4 for each in snapshot.withdrawn)
    assert (snapshot.served.slots, snapshot.served.forbid) == ({"s0": ["v0"], "s1": ["v0"]}, [])
    assert (Policy(snapshot).choose(np.arange(500)) == 1).all()


def test_trials_of_one_moment_are_compared_in_whatever_order_they_came():
    learner, codes = Learner(Page(sizes=(2,)).experiment()), np.repeat([[1], [2]], 2_048, axis=0)
    learner.add_decoded(*events(codes, 0.05 * tripled(codes, 0), gap_ms=0))
    assert withdrawn(learner) == ["s0=v1"]


def test_a_look_at_many_open_trials_reads_the_oldest_and_the_newest(monkeypatch):
    monkeypatch.setattr(guardrails, "OPEN_AT_EACH_END", 4_000)
    learner, codes, place = Learner(Page(sizes=(4,)).experiment()), uniform(18_000, (4,)), np.arange(18_000)
    harmful = codes[:, 0] == np.select([place < 4_000, place < 14_000], [2, 3], 4)
    shown, found = events(codes, np.where(harmful, 0.5, 0.05))
    order = np.random.default_rng(0).permutation(len(codes))
    learner.add_decoded(Impressions(*(part[order] for part in shown[:3])), found)
    assert withdrawn(learner) == ["s0=v1", "s0=v3"]


@pytest.mark.parametrize("settled", [False, True])
def test_only_new_trials_withdraw_a_restored_variant(settled):
    learner, codes, later_ms = harmed(), uniform(12_000), START_MS + 600_000
    learner.add_decoded(*events(codes, 0.05 * tripled(codes, 0), start_ms=later_ms, gap_ms=1))
    if settled:
        learner.advance(later_ms := START_MS + HOUR_MS)
    assert learner.restore("s0", "v2") == []
    assert learner.restore("s0", "v1") == ["restore s0=v1"]
    assert learner.history()[-1][1:3] == ("caller", "restore s0=v1")
    assert withdrawn(learner) == []
    learner.add_decoded(*events(codes, 0.05, start_ms=later_ms + 60_000, gap_ms=1))
    learner.relearn()
    assert withdrawn(learner) == []
    learner.add_decoded(*events(codes, 0.05 * tripled(codes, 0), start_ms=later_ms + 120_000, gap_ms=1))
    assert withdrawn(learner) == ["s0=v1"]
    with pytest.raises(InputError, match=r"restore\.s0: 'v9' is not a variant"):
        learner.restore("s0", "v9")


@pytest.mark.parametrize(
    ("edit", "stays", "told"),
    [
        ({"guardrails": {}}, False, "s0=v1 is served again: there is no guardrail on m0 now"),
        ({"guardrails": {"m0": {"at_most": "+300%"}}}, False, "s0=v1 is served again: the trials no longer show"),
        ({"guardrails": {"m0": {"at_most": "+50%"}}}, True, "still withdrawn: s0=v1 breaks"),
        ({"guardrails": {"m0": {"at_most": "+20%"}, "m1": {"at_least": "-5%"}}}, True, "keep m1"),
        ({"control": {"s0": "v1", "s1": "v0"}}, False, "s0=v1 is served again: it is the control's now"),
        ({"control": {"s0": "v2", "s1": "v0"}}, True, "still withdrawn: s0=v1 breaks"),
        ({"slots": {"s0": ["v0", "v2"], "s1": ["v0", "v1"]}}, False, "remove variant s0=v1"),
        ({"slots": {"s0": ["v3", "v0", "v1", "v2"], "s1": ["v0", "v1"]}}, True, "add variant s0=v3"),
        ({"context": {"device": ["mobile"]}}, True, "add context key device"),
    ],
)
@pytest.mark.parametrize("settled", [False, True])
def test_an_edit_ends_a_withdrawal_if_it_takes_away_the_grounds(edit, stays, told, settled):
    learner = harmed()
    learner.advance(START_MS + HOUR_MS * settled)
    learner.apply(replace(SMALL, more=edit).experiment())
    assert withdrawn(learner) == ["s0=v1"] * stays
    assert learner.history()[-1].what.startswith(told)
    assert Policy(Snapshot.from_bytes(learner.snapshot().to_bytes())).decide().layout
    learner.apply(SMALL.experiment())
    assert withdrawn(learner) == ["s0=v1"] * ("m0" in edit.get("guardrails", ["m0"]) or settled)


@pytest.mark.parametrize("settled", [False, True])
def test_ignored_trials_are_no_evidence(settled):
    learner = harmed()
    learner.advance(START_MS + HOUR_MS * settled)
    learner.ignore(START_MS, START_MS + 60_000)
    assert withdrawn(learner) == ["s0=v1"]
    learner.ignore(START_MS, START_MS + HOUR_MS)
    assert withdrawn(learner) == []
    learner.ignore(START_MS, START_MS + HOUR_MS, undo=True)
    assert withdrawn(learner) == ["s0=v1"]


def test_shipping_a_withdrawn_variant_serves_it_and_says_so():
    learner = harmed()
    assert learner.ship({"s0": "v2", "s1": "v0"}) == ["ship s0=v2 s1=v0"]
    _, note = learner.ship({"s0": "v1", "s1": "v0"})
    assert note.startswith("this serves a withdrawn variant: s0=v1 breaks the guardrail on m0")
    assert (Policy(learner.snapshot()).choose(np.arange(500)) == [2, 1]).all()
    learner.ship(None)
    assert not (Policy(learner.snapshot()).choose(np.arange(500))[:, 0] == 2).any()


def test_evidence_and_decisions_are_the_same_through_restarts_and_however_trials_are_split():
    codes, ends = uniform(30_000), []
    shown, found = events(codes, 0.05 * tripled(codes, 0), visitor=np.arange(30_000, dtype=np.uint32) % 9_000 * 77)
    for steps in (1, 7):
        group = Group(SMALL.experiment())
        group.join_impressions(shown)
        group.join_conversions(found)
        assert [each.choice for each in group.snapshot().withdrawn] == ["s0=v1"]
        assert group.unstored() == {"page"}
        for watermark_ms in np.linspace(START_MS, START_MS + 2 * HOUR_MS, steps + 1)[1:]:
            group.advance(int(watermark_ms))
            group.catch_up()
            if steps > 1:
                group.restart()
        snapshot = group.snapshot()
        ends.append(
            (group.experiments["page"].trainer_state().guardrails, snapshot.withdrawn, snapshot.control_traffic)
        )
        assert sum("withdrawn" in text for _, text in group.steps) == 1
    assert ends[0] == ends[1]
    assert ends[0][0].bounds
    group.do("page", Restore("s0", "v1"))
    group.restart()
    assert group.snapshot().withdrawn == ()


def test_the_control_gets_traffic_while_a_variant_is_in_doubt_and_little_after():
    page = replace(SMALL, ratio=as_control)
    visits = Visits(page, 0)
    assert all(0.05 < share < 0.3 for share in visits.snapshot.control_traffic.by_slot.values())
    traffic = visits.run(30_000, 3_000).snapshot.control_traffic
    assert traffic.whole == 0.01
    assert max(traffic.by_slot.values(), default=0) < 0.04

    held = replace(page, more={"holdout": {"share": 0.3, "layout": {"s0": "v0", "s1": "v0"}}})
    traffic = Learner(held.experiment()).snapshot().control_traffic
    assert (traffic.whole, traffic.by_slot) == (0, {})
