"""Aliases and past orders as timelines. test_join_reference.py compares them with the rules on random events."""

import random

import numpy as np
import pytest

from stream import Learner
from stream.join import floods, orders, remembered
from stream.join.aliases import MAX_IDS
from stream.join.remembered import WEEK_MS, WEEKS
from stream.records.checkpoint import checkpoint_record
from stream.records.trials import Trials
from tests.support.events import T0, alias, conversion, experiment, impression
from tests.support.group import Group

W, G = 10_000, 2_000
END = T0 + 100 * WEEK_MS
PAGE = experiment(attribution="visitor", goal={"metric": "purchase", "value": True})
TOO_OLD_MS = (T0 // WEEK_MS + WEEKS + 1) * WEEK_MS  # from then on, what was said at T0 no longer holds


def seen(visitor, time=T0, **fields):
    return impression(1, time, visitor=visitor, **fields)


def bought(visitor, time=T0, value=10, **fields):
    return conversion(None, time, visitor=visitor, metric="purchase", value=value, **fields)


def values(*steps):
    """Each trial's value. A step is a watermark, then the records that come at it; the learner restarts after each."""
    group = Group(PAGE)
    for watermark_ms, *records in steps:
        group.advance(watermark_ms)
        group.add_impressions([record for record in records if b"layout" in record])
        group.add_conversions([record for record in records if b"layout" not in record])
        group.restart()
    group.advance(END)
    trials = Trials.concatenated([page.trials for page in group.experiments["page"].log.pages(0)])
    return [0] * len(trials) if trials.value is None else trials.value.tolist()


@pytest.mark.parametrize("ids", [("user", "anon"), ("anon", "user")])
@pytest.mark.parametrize("alias_first", [False, True])
def test_an_alias_converts_the_open_trial_at_once_and_is_no_conversion(ids, alias_first):
    learner = Learner(PAGE)
    learner.add([seen("anon")])
    first, second = [bought("user", T0 + 9), alias(*ids, T0 + 5, metric="purchase", value=1)][:: 1 - 2 * alias_first]
    learner.add(conversions=[first])
    assert learner.counts.open_converted == 0
    learner.add(conversions=[second])
    assert learner.counts.open_converted == 1
    learner.advance(END)
    assert (learner.counts.value, learner.counts.matched, learner.counts.aliases) == (10, 1, 1)


@pytest.mark.parametrize(("delay", "value"), [(W, 10), (W + 1, 0)])
def test_an_alias_holds_for_a_trial_if_it_is_dated_by_the_end_of_its_window(delay, value):
    assert values((T0, seen("anon"), bought("user"), alias("user", "anon", T0 + delay))) == [value]


@pytest.mark.parametrize(
    ("time", "renewed", "value"), [(TOO_OLD_MS - 1, 0, 10), (TOO_OLD_MS, 0, 0), (TOO_OLD_MS, 1, 10)]
)
def test_a_login_holds_for_weeks_after_it_was_last_sent(time, renewed, value):
    logins = [(at, alias("user", "anon", at)) for at in (T0, T0 + renewed * WEEK_MS)]
    assert values(*logins, (time, seen("anon", time), bought("user", time + 5))) == [value]


def test_a_login_that_is_sent_late_holds_for_the_trials_that_are_still_open():
    later = T0 + 3 * WEEK_MS
    before = (T0, seen("anon"), bought("user"))
    assert values(before, (later, seen("anon", later), bought("user", later), alias("user", "anon"))) == [0, 10]


def test_a_person_has_one_trial_which_is_their_first_on_any_device():
    logins = [alias("user", "phone", T0 + 3), alias("laptop", "user", T0 + 4), alias("laptop", "tablet", T0 + 5)]
    shown = [seen("phone"), seen("user", T0 + 3), seen("tablet", T0 + W), seen("user", T0 + W + 1)]
    copies = [bought("tablet", T0 + 6, id="order"), bought("user", T0 + 7, id="order")]
    assert values((T0, *shown, *copies, bought("user", T0 + 8, -4, id="order")), (T0, *logins)) == [6, 0]


def test_a_sign_in_form_that_converts_a_fifth_better_is_scored_so():
    """Its buyers log in, are shown a page under their user id, and buy under it. The other page's buy as guests."""
    rng, learner, shown, events = random.Random(0), Learner(PAGE), [], []
    layouts = [{"title": title, "image": "none"} for title in ("plain", "urgent")]
    for n in range(4000):
        form, time, share = n % 2, T0 + n, n // 2 % 100
        shown.append(seen(f"anon {n}", time, layout=layouts[form]))
        logs_in = share < 60 if form else share % 10 == 0
        if logs_in:
            events.append(alias(f"user {n}", f"anon {n}", time + 100))
            shown.append(seen(f"user {n}", time + 200, layout=rng.choice(layouts)))
        if share < (12 if form else 10):
            events.append(bought(f"user {n}" if logs_in else f"anon {n}", time + 300))
    rng.shuffle(events)
    learner.add(shown, events)
    learner.advance(END)
    trials = learner.trials()
    rates = [trials.conversions[trials.codes[:, 0] == code].mean() for code in (1, 2)]
    assert (len(trials), rates) == (4000, pytest.approx([0.10, 0.12]))


def test_a_shared_computer_is_unlinked_and_its_users_keep_their_own_devices():
    learner, crowd = Learner(PAGE), range(200)
    logins = [alias(f"user {n}", "library", T0 + n) for n in crowd]
    logins += [alias(f"user {n}", f"phone {n}", T0 + n) for n in crowd]
    learner.add([seen(f"phone {n}") for n in crowd], [*logins, *(bought(f"user {n}", value=n) for n in crowd)])
    learner.advance(END)
    assert sorted(learner.trials().value) == list(crowd)
    assert (learner.counts.refused_aliases, learner.snapshot().summary.shared_ids) == (200 - MAX_IDS // 2, 1)


def test_a_chain_of_ids_is_cut_before_it_makes_a_crowd():
    learner, ids = Learner(PAGE), range(10 * MAX_IDS)
    logins = [alias(n, n + 1, T0 + n) for n in ids]
    learner.add([seen(n) for n in ids], [*logins, *(bought(n, value=1, id=n) for n in ids)])
    learner.advance(END)
    assert (learner.counts.value, 1 < learner.trials().value.max() <= MAX_IDS) == (len(ids), True)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (alias("user", "undefined"), "alias: missing or a placeholder"),
        (alias("user", ""), "alias: missing or a placeholder"),
        (alias(None, "anon"), "visitor: missing or a placeholder"),
        (alias("user", ["anon"]), "alias: Expected"),
        (alias("user", "anon", None), "time: missing"),
    ],
)
def test_an_unusable_alias_is_a_dead_letter_and_converts_nothing(record, cause):
    learner = Learner(experiment(attribution="visitor"))
    (reason,) = learner.add([seen("user")], [record])
    assert reason.startswith(cause)
    assert (learner.counts.rejected, learner.counts.aliases, learner.counts.open_converted) == (1, 0, 0)


def test_an_alias_does_nothing_under_impression_attribution():
    learner = Learner(experiment())
    learner.add([impression("a", visitor="a"), impression("b", visitor="b")], [alias("a", "b"), conversion("b")])
    assert (learner.counts.open, learner.counts.open_converted) == (2, 1)


def test_a_purchase_after_the_anonymous_trial_settled_is_evidence_of_an_outage_unless_it_is_resent():
    group, evidence = Group(PAGE), []
    group.add_impressions([seen("anon"), seen("phone", T0 + 1)])
    group.add_conversions([alias("user", "anon"), alias("buyer", "phone"), bought("buyer", T0 + 2)])
    group.advance(T0 + W + G + 10)
    group.experiments["page"].conversions_came_late = lambda *times: evidence.extend(map(list, times[:2]))
    group.add_conversions([bought("user", T0 + 5), bought("buyer", T0 + 2)])
    assert (group.counts("page").late_conversions, evidence) == (1, [[T0 + 5], [T0]])


def test_repeats_write_nothing_and_the_checkpoint_stays_small():
    group = Group(PAGE)

    def bytes_written(time):
        group.add_conversions([alias(f"user {n}", f"anon {n}", time) for n in range(1000)])
        group.advance(time + G + 1)
        assert len(checkpoint_record(group.head)) < 5000
        return sum(len(value) for value, _ in [*group.journal.drain(), *group.journal.drain_visitors()])

    week_ms = T0 // WEEK_MS * WEEK_MS
    first, *repeats, renewal = (bytes_written(week_ms + after) for after in (0, 60_000, WEEK_MS - 1, WEEK_MS))
    assert (first < 100 * 1000, repeats, renewal) == (True, [0, 0], first)
    group.advance(week_ms + 3 * WEEK_MS)
    assert group.remembered()["aliases"] == 1000
    group.advance(week_ms + (WEEKS + 3) * WEEK_MS)
    assert group.remembered()["aliases"] == 0


def test_beyond_the_limit_of_rows_the_oldest_are_forgotten(monkeypatch):
    monkeypatch.setattr(remembered, "MAX_ROWS", 1000)
    group = Group(PAGE)
    for start in range(0, 12_000, 1000):
        times = range(T0 + start, T0 + start + 1000)
        group.add_conversions([each for t in times for each in (alias(t, f"anon {t}", t), bought(f"anon {t}", t))])
        group.advance(T0 + start)
    held = group.remembered()
    group.restart()
    assert group.remembered() == held
    assert 1000 <= min(held.values()) <= max(held.values()) < 7000
    later = T0 + WEEK_MS
    group.add_impressions([seen(f"anon {T0 + n}", later) for n in (0, 11_999)])
    group.add_conversions([bought(T0, later, 1), bought(T0 + 11_999, later, 2), alias("too", "old")])
    group.advance(END)
    assert (group.counts("page").value, group.counts("page").refused_aliases) == (2, 1)


def test_a_flood_of_conversions_does_not_take_one_that_an_alias_gave_to_an_open_trial(monkeypatch):
    monkeypatch.setattr(floods, "MAX_SPARE_ROWS", 80)
    flood = [bought(n, T0 + 1 + n) for n in range(500)]
    first = (T0, seen("anon"), alias("user", "anon"), bought("user"))
    assert values(first, (T0 + 600, *flood), (T0 + 600, seen("anon", T0 + 600))) == [10]


@pytest.mark.parametrize("id", ["order-1", "refund-3", None])
def test_a_refund_of_an_earlier_visits_order_is_not_charged_to_a_later_visit(id):
    later = T0 + 3 * WEEK_MS
    first = (T0, seen("anon"), bought("anon", id="order-1"), alias("user", "anon"))
    assert values(first, (later, seen("user", later), bought("user", later + 5, -10, id=id))) == [10, 0]


def test_a_refund_goes_to_the_order_that_it_names_and_else_to_the_latest():
    later = T0 + WEEK_MS
    refunds = [bought("v", later + 5, -1, id="old"), bought("v", later + 6, -2, id="new"), bought("v", later + 7, -4)]
    second = (later, seen("v", later), bought("v", later, 100, id="new"), *refunds)
    assert values((T0, seen("v"), bought("v", id="old")), second) == [10, 94]


@pytest.mark.parametrize(("time", "value"), [(T0 + 5 * W, 0), (TOO_OLD_MS - 1, 0), (TOO_OLD_MS, 10)])
def test_a_copy_of_an_order_is_known_for_weeks(time, value):
    again = (time, seen("v", time), bought("v", time, id="order"))
    assert values((T0, seen("v"), bought("v", id="order")), again) == [10, value]


def test_one_visitor_has_a_bounded_number_of_past_orders():
    group = Group(PAGE)
    group.add_conversions([bought("bot", T0 + int(n), id=int(n)) for n in np.random.default_rng(0).permutation(1000)])
    assert group.remembered()["orders"] == orders.MAX_ORDERS
    later = T0 + WEEK_MS
    group.add_impressions([seen("bot", later)])
    group.add_conversions([bought("bot", later, 1, id=0), bought("bot", later, 2, id=999)])
    group.advance(END)
    assert group.counts("page").value == 1
