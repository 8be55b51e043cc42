"""A variant or the tracking breaks on a simulated site. In its world v0 leads in both slots, and a tenth convert."""

from copy import deepcopy
from functools import cache
from itertools import compress

import numpy as np
import pytest
from msgspec.structs import replace

from stream import Learner, Policy, Snapshot
from stream.analysis.analysis import analyse
from stream.experiment.columns import Column
from stream.experiment.file import Holdout
from stream.experiment.goal import Goal, Guardrail
from stream.experiment.readings import within_bounds
from stream.simulate.truth import OrderValues, Signal, log_normal
from stream.simulate.worlds import World, page, true_features
from tests.support.breaking_site import DAY, HOUR, MINUTE, START, Site
from tests.support.events import T0, conversion, experiment, impression
from tests.support.group import Group

FIRST, SECOND, ON_D0 = (0, 1), (1, 1), (2, 1)  # the column and code of slot0=v0, slot1=v0 and device=d0
A = {"title": "a"}
CONTROL = {"slot0": "v1", "slot1": "v1"}


def world(window="24h", devices=0, effects=(0.2, 0, -0.05, 0.15, 0), **fields):
    own = replace(page(3, 2, devices=devices, window=window), **{"control": CONTROL, **fields})
    features, goal = true_features(own), own.goal
    weights, flat = np.zeros((2, features.size))
    weights[:6] = -1.6 + 0.9 * bool(goal.signals), *effects
    orders = OrderValues(np.r_[4.0, flat[1:]], log_normal(0.5)) if goal.value else None
    signals = {name: Signal(np.r_[-0.6, flat[1:]], 0.0) for name in goal.signals}
    others = dict.fromkeys(own.guardrails, np.r_[-2.0, flat[1:]])
    return World(own, features, weights, orders=orders, signals=signals, others=others)


def running(*, nights=False, **options):
    site = Site(world(**options), nights=nights)
    site.run(32, 4 * HOUR)
    assert (site.leading(0), site.leading(1), site.steps()) == (FIRST, SECOND, [])
    return site


@cache
def _usual():
    return running(window="30m")


@cache
def _demoted():
    site = _usual().branch()
    break_until_demoted(site)
    site.run(1)
    return site


@pytest.fixture
def site():
    return _usual().branch()


@pytest.fixture
def demoted():
    return _demoted().branch()


def break_until_demoted(site, factor=0, hours=3):
    """Returns how many visitors saw the broken variant."""
    site.factors[FIRST] = factor
    seen = site.run_until(lambda: site.demoted, hours)[:, 0] == 1
    assert site.demoted == ["slot0=v0"]
    return seen.sum()


def kinds(site):
    return [step.split(":")[0] for step in site.steps()]


def decisions(snapshot, count=2_000):
    return Policy(Snapshot.from_bytes(snapshot.to_bytes())).decide_many(
        [str(n) for n in range(count)], tokens=[None] * count
    )


def share_of_first(snapshot):
    return np.mean([each.layout["slot0"] == "v0" for each in decisions(snapshot)])


@pytest.mark.parametrize(
    "options",
    [
        {"window": "30m"},
        {"window": "7d"},
        {"goal": Goal("purchase", value=True)},
        {"goal": Goal("purchase", signals=("cart",))},
        {"devices": 2, "nights": True, "attribution": "visitor"},
    ],
    ids=["30 minutes", "7 days", "value", "signal", "context, nights and visitors"],
)
def test_a_variant_that_breaks_is_demoted_and_taken_back_once_mended(options):
    site = running(**options)
    assert break_until_demoted(site) < 1_500
    shown = site.run(2)
    assert 0 < (shown[:, 0] == 1).mean() < 0.04
    assert (shown[:, 1] == 1).mean() > 0.8  # the other slot keeps its winner
    site.factors.clear()
    site.run_until(lambda: not site.demoted, 12, HOUR)
    assert share_of_first(site.snapshot) > 0.8
    assert kinds(site)[-4:] == ["probe started", "probe ended", "demoted", "taken back"]
    assert site.snapshot.reactions.steps == {"probe_started": 1, "probe_ended": 1, "demoted": 1, "taken_back": 1}
    assert site.learner.counts.unknown == 0  # its failures were real


def test_a_variant_whose_rate_halves_is_demoted_by_that_much(site):
    before = site.snapshot.probability({"slot0": "v0", "slot1": "v0"})
    assert break_until_demoted(site, 0.5, hours=8) < 4_000
    assert site.snapshot.probability({"slot0": "v0", "slot1": "v0"}) / before == pytest.approx(0.5, abs=0.17)
    assert share_of_first(site.snapshot) < 0.1


def test_one_that_halves_and_is_still_the_best_is_served_and_learned_anew():
    site = running(window="30m", effects=(0.4, -0.4, -0.4, 0.15, 0))
    break_until_demoted(site, 0.5, hours=8)
    assert (site.run_until(lambda: not site.demoted, 12, HOUR)[:, 0] == 1).mean() > 0.9
    assert "is still worth showing" in site.steps()[-1]
    assert site.snapshot.reactions.left_out == ()


def test_two_variants_that_break_at_once_are_both_found(site):
    site.factors = {FIRST: 0, SECOND: 0}
    site.run_until(lambda: len(site.demoted) == 2, 6)
    assert sorted(site.demoted) == ["slot0=v0", "slot1=v0"]


def test_a_variant_that_breaks_on_one_device_is_demoted_only_there():
    site = running(window="30m", devices=3)
    site.factors[FIRST, ON_D0], before = 0, Policy(site.snapshot)
    site.run_until(lambda: site.demoted, 12)
    shown = site.run(8, 2 * HOUR)
    assert site.demoted == ["slot0=v0 for device=d0"]
    first, on_d0 = shown[:, 0] == 1, shown[:, 2] == 1
    assert (first[on_d0].mean() < 0.05, first[~on_d0].mean() > 0.8) == (True, True)
    for device, status in (("d0", "replaced"), ("d1", "kept")):
        context = {"device": device}
        token = next(
            each.token for n in range(9) if (each := before.decide(None, context, id=n)).layout["slot0"] == "v0"
        )
        assert Policy(site.snapshot).decide(None, context, token=token).token_status == status
    site.factors.clear()
    site.run_until(lambda: not site.demoted, 24, 2 * HOUR)
    assert share_of_first(site.snapshot) > 0.8


@pytest.mark.parametrize("window", ["30m", "7d"])
def test_broken_tracking_is_blamed_on_no_variant_and_leaves_the_layouts_as_they_were(window):
    site = running(window=window)
    site.tracked = False
    site.run(2, 30 * MINUTE)
    assert "probe ended: no variant is broken: the page has had next to none" in site.steps()[1]
    assert "check the tracking" in site.snapshot.reactions.lines()[0]
    assert (site.run(22, 4 * HOUR)[:, 0] == 1).mean() > 0.85
    site.tracked = True
    assert (site.run(4)[:, 0] == 1).mean() > 0.85
    assert site.snapshot.reactions.lines() == []
    assert site.snapshot.reactions.steps == {"probe_started": 1, "probe_ended": 1}


def test_tracking_that_breaks_on_one_device_is_named():
    site = running(window="30m", devices=2)
    site.factors[ON_D0] = 0
    site.run(5, 30 * MINUTE)
    (fall,) = site.snapshot.reactions.falls
    assert (fall.kind, fall.subject, fall.is_stop) == ("context", "device=d0", True)
    assert "device=d0 lacked its conversions" in site.snapshot.summary.health[-1].detail


class Keyed:
    """A site with one context key. Title a converts a fifth of its visitors, and b a little fewer."""

    def __init__(self, kind, seed=0):
        self.learner = Learner(experiment(window="1m", slots={"title": ["a", "b"]}, context={"key": kind}))
        self.kind, self.rng, self.hour = kind, np.random.default_rng(seed), 0

    def value(self, place):
        """A visitor's place is between 0 and 1. The last quarter have texts that nobody else has."""
        if self.kind == "number":
            return round(200 * place, 2)
        return f"t{int(4 * place)}" if place < 0.75 or self.kind != "text" else f"rare {place}"

    def run(self, hours, broken=lambda places, is_a: False, per_hour=500):
        """Returns each visitor's place, and whether they saw a."""
        seen = []
        for self.hour in range(self.hour + 1, self.hour + 1 + hours):  # noqa: B020
            time_ms, places = T0 + self.hour * HOUR, self.rng.random(per_hour)
            ids, contexts = self.rng.integers(2**52, size=per_hour).tolist(), [{"key": self.value(p)} for p in places]
            made = zip(ids, Policy(self.snapshot()).decide_many(ids, contexts), contexts, strict=True)
            shown = [(id, decision.layout, context) for id, decision, context in made]
            is_a = np.array([layout["title"] == "a" for _, layout, _ in shown])
            bought = (self.rng.random(per_hour) < np.where(is_a, 0.2, 0.14)) & ~np.asarray(broken(places, is_a))
            self.learner.add(
                [impression(id, time_ms + n, layout=own, context=c) for n, (id, own, c) in enumerate(shown)],
                [conversion(id, time_ms + per_hour) for id in compress(ids, bought)],
            )
            self.learner.advance(time_ms + HOUR)
            seen.append((places, is_a))
        return np.concatenate(seen, axis=1)

    def snapshot(self):
        return Snapshot.from_bytes(self.learner.snapshot().to_bytes())


@cache
def _keyed(kind):
    site = Keyed(["t0", "t1", "t2", "t3"] if kind == "listed" else kind)
    site.run(4, per_hour=2_500)
    return site


SEGMENTS = pytest.mark.parametrize(
    ("kind", "low", "high"),
    [("text", 0, 0.25), ("text", 0.75, 1), ("number", 0.8, 1), ("number", 0, 0.5), ("number", 0.4, 0.6)],
    ids=["a text", "the rare texts", "large numbers", "half of the numbers", "middling numbers"],
)


@SEGMENTS
def test_tracking_that_stops_for_some_texts_or_numbers_teaches_the_model_nothing(kind, low, high):
    site = deepcopy(_keyed(kind))
    site.run(8, lambda places, _: (low <= places) & (places < high))
    snapshot = site.snapshot()
    assert {(fall.kind, fall.is_stop) for fall in snapshot.reactions.falls} == {("context", True)}
    rate = snapshot.probability({"title": "a"}, {"key": site.value((low + high) / 2)})
    assert rate == pytest.approx(0.2, abs=0.03)
    site.run(2)
    assert site.snapshot().reactions.falls == ()


@SEGMENTS
def test_a_variant_that_breaks_for_some_texts_or_numbers_is_demoted_only_for_them(kind, low, high):
    def broken(places, is_a):
        return (low <= places) & (places < high) & is_a.astype(bool)

    site = deepcopy(_keyed(kind))
    before = Policy(site.snapshot())
    site.run(5, broken)
    places, is_a = site.run(2, broken)
    inside = (low <= places) & (places < high)
    assert all(fall.context for fall in site.snapshot().reactions.falls)
    assert (is_a[inside].mean() < 0.2, is_a[~inside].mean() > 0.75) == (True, True)
    for place, status in (((low + high) / 2, "replaced"), ((high + 0.2) % 1, "kept")):
        context = {"key": site.value(place)}
        token = next(each.token for n in range(20) if (each := before.decide(id=n, context=context)).layout == A)
        assert Policy(site.snapshot()).decide(None, context, token=token).token_status == status


def test_a_variant_may_be_demoted_in_two_contexts_and_removing_one_ends_its_demotion():
    site = deepcopy(_keyed("listed"))
    site.run(8, lambda places, is_a: is_a & (places < 0.5))
    demoted = site.snapshot().reactions.demoted
    assert sorted(fall.subject for fall in demoted) == ["title=a for key=t0", "title=a for key=t1"]
    site.learner.apply(replace(site.snapshot().experiment, context={"key": ["t1", "t2", "t3"]}))
    assert [fall.subject for fall in site.snapshot().reactions.falls] == ["title=a for key=t1"]


@pytest.mark.parametrize(
    ("kind", "old", "new", "codes", "now"),
    [
        ("number", [10, 20, 30], [15, 20, 25, 40], (2, 3), [1, 2, 3, 4]),
        ("number", [10, 20, 30], [10, 30, 40], (4, 4), [3, 4]),
        ("number", [10], [20], (3, 3), [3]),  # missing
        ("text", [7, 5], [9, 5, 7], (1, 1), [3]),
        ("text", [7, 5], [9, 5, 7], (3, 3), [1, 4]),  # a rare text has become common
    ],
)
def test_a_segment_keeps_its_visitors_when_the_bins_change(kind, old, new, codes, now):
    old, new = (Column.with_bins("key", kind, edges, missing=True) for edges in (old, new))
    bounds, readings = old.bounds_of(*codes), np.arange(50, dtype=np.uint32)
    assert (within_bounds(readings, bounds) == np.isin(old.bins_of(readings), codes)).all()
    assert new.bins_within(bounds) == now


def test_nights_start_no_probe():
    site = running(window="30m", nights=True)
    site.run(88, 2 * HOUR)
    assert site.steps() == []


def test_orders_that_come_in_batches_are_no_fall_and_a_break_is_still_found():
    site = Site(world())
    site.batch_ms = 2 * HOUR
    site.run(24)
    assert site.steps() == []
    break_until_demoted(site, hours=12)


def test_probes_and_retests_keep_to_the_rules_and_the_withdrawals():
    site = running(window="30m", forbid=[{"slot0": "v0", "slot1": "v1"}])
    site.learner.withdraw("slot0", "v2")
    site.snapshot, site.factors[FIRST] = site.learner.snapshot(), 0
    shown = site.run(6, 30 * MINUTE)
    assert site.demoted == ["slot0=v0"]
    assert {tuple(row) for row in shown.tolist()} == {(1, 1), (2, 1), (2, 2)}


def test_guardrails_send_nobody_to_a_control_variant_that_is_demoted():
    site = running(control={"slot0": "v0", "slot1": "v1"}, guardrails={"error": Guardrail(at_most="+20%")})
    break_until_demoted(site)
    assert (site.run(3)[:, 0] == 1).mean() < 0.05
    assert site.snapshot.control_traffic.whole == 0


def test_a_token_loses_only_the_demoted_variant_and_the_holdout_keeps_its_own():
    site = running(window="30m", holdout=Holdout(0.1, {"slot0": "v0", "slot1": "v1"}))
    before = decisions(site.snapshot, 500)
    break_until_demoted(site)
    policy = Policy(site.snapshot)
    pairs = [(old, policy.decide(str(n), token=old.token)) for n, old in enumerate(before)]
    assert all((new.arm, new.layout["slot1"]) == (old.arm, old.layout["slot1"]) for old, new in pairs)
    assert {new.token_status for old, new in pairs if old.arm == "holdout"} == {"kept"}
    assert np.mean([new.layout["slot0"] == "v0" for old, new in pairs if old.arm == "bandit"]) < 0.05


def test_nobody_stays_in_the_retests_even_with_a_token(demoted):
    retested = {str(n): each for n, each in enumerate(decisions(demoted.snapshot)) if each.layout["slot0"] == "v0"}
    demoted.run(1)
    policy = Policy(demoted.snapshot)
    again = [policy.decide(visitor, token=each.token).layout["slot0"] for visitor, each in retested.items()]
    assert len(again) > 20
    assert again.count("v0") <= 4


@pytest.mark.parametrize("state", ["paused", "shipped"])
def test_a_pause_or_shipping_ends_a_probe(site, state):
    site.factors[FIRST] = 0
    site.run_until(lambda: site.probing, 2, 15 * MINUTE)
    site.learner.pause() if state == "paused" else site.learner.ship(CONTROL)
    assert site.steps()[-1] == f"probe ended: the experiment is {state}"
    assert all(each.layout == CONTROL for each in decisions(site.learner.snapshot()))


def test_nobody_is_said_to_be_retested_during_a_pause(demoted):
    for command, words in (
        (demoted.learner.pause, "once the experiment is running"),
        (demoted.learner.resume, "see it"),
    ):
        command()
        snapshot = demoted.learner.snapshot()
        assert words in snapshot.reactions.in_state(snapshot.state).lines()[0]


def test_whoever_ships_a_demoted_variant_is_told_and_obeyed(demoted):
    assert "this serves a demoted variant" in demoted.learner.ship({"slot0": "v0", "slot1": "v0"})[-1]
    assert share_of_first(demoted.learner.snapshot()) == 1


def test_restore_takes_it_back_at_once_and_it_can_be_demoted_again(demoted):
    assert demoted.learner.restore("slot0", "v0") == ["restore slot0=v0"]
    assert share_of_first(demoted.learner.snapshot()) > 0.8
    assert demoted.learner.restore("slot0", "v0") == []
    break_until_demoted(demoted)


def test_withdrawing_or_removing_it_ends_the_demotion(demoted):
    other = demoted.branch()
    demoted.learner.withdraw("slot0", "v0")
    other.learner.apply(replace(other.world.experiment, slots={"slot0": ["v1", "v2"], "slot1": ["v0", "v1"]}))
    for snapshot in (demoted.learner.snapshot(), other.learner.snapshot()):
        assert (snapshot.reactions.demoted, share_of_first(snapshot)) == ([], 0)


def test_a_demotion_outlives_ignore_and_relearn_unless_its_trials_are_to_count(demoted):
    learner, before = demoted.learner, demoted.snapshot
    learner.ignore(START, START + HOUR)
    assert learner.snapshot().reactions == before.reactions
    learner.ignore(START, START + HOUR, undo=True)
    learner.relearn()
    assert np.array_equal(learner.snapshot().posterior.mean, before.posterior.mean)
    learner.relearn(trusting=(START + DAY, demoted.now))
    assert (learner.snapshot().reactions.falls, learner.snapshot().reactions.left_out) == ((), ())


def test_the_report_and_the_health_check_agree_with_a_demotion(demoted):
    def checked():
        learner, snapshot = demoted.learner, demoted.learner.snapshot()
        report = analyse(snapshot.experiment, snapshot.catalog, learner.trials(), snapshot.summary)
        (check,) = [each for each in report.health if each.check == "silent_variant"]
        return report.decision, check

    decision, check = checked()
    assert (decision, check.withholds) == ("fix_data", True)
    assert "slot0=v0 has had next to none" in check.detail
    demoted.factors.clear()
    demoted.run_until(lambda: not demoted.demoted, 12, HOUR)
    assert not checked()[1].ok
    (span,) = demoted.snapshot.reactions.left_out
    demoted.learner.ignore(span.start_ms, span.end_ms)
    decision, check = checked()
    assert (decision != "fix_data", check.ok) == (True, True)


def test_forgetting_after_a_change_is_shown(site):
    site.world = world(window="30m", effects=(0.2, 0.9, -0.05, 0.15, 0.7))
    site.learner.apply(replace(site.world.experiment, holdout=Holdout(0.3)))
    site.run_until(lambda: site.snapshot.reactions.forgot_ms, 60, 4 * HOUR)
    assert "last forgot evidence" in site.snapshot.reactions.lines()[-1]
    told = kinds(site)
    site.learner.relearn()
    assert site.learner.snapshot().reactions.steps["forgot"] == sum(kind.startswith("forgot") for kind in told)
    assert kinds(site) == told


class Restarting:
    """Stands in for a `Learner`. It is rebuilt from its checkpoint before and after each snapshot, if it `restarts`."""

    def __init__(self, experiment, restarts):
        self.group, self.name, self.restarts = Group(experiment), experiment.name, restarts
        self.advance = lambda watermark_ms: self.group.advance(watermark_ms)

    def add_decoded(self, impressions, conversions):
        self.group.join_impressions(impressions)
        self.group.join_conversions(conversions)

    def snapshot(self):
        self.restarts and self.group.restart()
        snapshot = self.group.snapshot(self.name)
        self.restarts and self.group.restart()
        return snapshot


def test_a_restart_at_any_step_changes_nothing():
    own = world(window="1h")
    sites = [Site(own, learner=Restarting(own.experiment, restarts)) for restarts in (False, True)]
    for hours, factor, every_ms in ((24, 1, 8 * HOUR), (3, 0, 20 * MINUTE), (8, 1, HOUR)):
        for site in sites:
            site.factors[FIRST] = factor
            site.run(hours, every_ms)
        one, other = (site.snapshot for site in sites)
        assert np.array_equal(one.posterior.mean, other.posterior.mean)
        assert one.reactions == other.reactions
        assert len({repr(site.learner.group.state_of("simulated").fall_watch) for site in sites}) == 1
    assert one.reactions.steps["taken_back"] == 1
    assert sites[0].learner.group.steps == sites[1].learner.group.steps


def test_equal_variants_share_the_traffic_however_late_one_converts():
    def share(seed):
        delays_ms = np.array([0, 1_000, 50_000])
        equal = page(2, window="1m")
        flat = World(equal, true_features(equal), np.array([-1.3, 0, 0]))
        site = Site(flat, seed, per_hour=180_000, delay=lambda rng, shown, _: delays_ms[shown[:, 0]])
        site.run(3 / 60, 15_000)
        assert site.steps() == []
        return (site.run(1 / 60, 15_000)[:, 0] == 1).mean()

    assert np.mean([share(seed) for seed in range(10)]) == pytest.approx(0.5, abs=0.17)
