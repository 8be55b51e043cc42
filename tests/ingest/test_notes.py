"""What the learner makes of the records that ingest does not relay, with no broker."""

import tomllib

import pytest

from stream.events.notes import PAST_ORDERS_MS
from stream.experiment.actions import Apply
from stream.ingest.file import SourcesFile
from stream.ingest.formats import Formats
from stream.ingest.router import Router
from stream.join.remembered import WEEK_MS, WEEKS
from tests.support.events import T0, experiment, impression
from tests.support.group import Group
from tests.support.shop_events import EXAMPLES, record, segment

SEGMENT = (EXAMPLES / "segment.toml").read_text()
VIEWS = """
[[impressions]]
topic = "shop.events"
when = { event = "Viewed" }
fields = { id = "messageId", experiment = "properties.test", layout = "properties.layout" }
"""
PAGE = {"attribution": "visitor", "goal": {"metric": "purchase", "value": True}}


def started(**pages):
    group = Group()
    for name, fields in pages.items():
        group.do(name, Apply(experiment(name=name, **fields)), T0)
    return group


def relay(group, records, kafka_ms=T0):
    router = Router(SourcesFile.from_dict(tomllib.loads(SEGMENT + VIEWS)).rules["shop.events"], Formats({}), T0)
    outcomes = [outcome for each in records for outcome in router.route(record(each, timestamp=kafka_ms))]
    group.add_conversions([outcome.result for outcome in outcomes if isinstance(outcome.result, bytes)])
    group.add_notes([outcome.note for outcome in outcomes if outcome.note])
    group.restart()


def rejected(group, name="page"):
    return next(each for each in group.snapshot(name).summary.health if each.check == "rejected")


@pytest.mark.parametrize("history_first", [False, True])
def test_a_refund_or_copy_of_an_order_from_before_the_start_counts_for_no_trial(history_first):
    group = started(page=PAGE)
    group.add_impressions([impression(1, visitor="a")])
    history = [segment("Order Completed", T0 - 3 * WEEK_MS, None, "u", order_id="old", total=30)]
    today = [
        segment("Order Completed", T0 + 1, "a", "u", order_id="new", total=100),
        segment("Order Refunded", T0 + 2, "a", order_id="old", total=20),
        segment("Order Completed", T0 + 3, "a", order_id="old", total=30),
    ]
    for records in (history, today) if history_first else (today, history):
        relay(group, records)
    group.advance(T0 + WEEK_MS)
    counts = group.counts("page")
    assert (counts.value, counts.matched, counts.unmatched, counts.duplicate_conversions) == (100, 1, 1, 1)
    assert (counts.late_conversions, counts.rejected) == (0, 0)


def test_ingest_looks_as_far_back_as_the_join_remembers():
    assert PAST_ORDERS_MS == (WEEKS + 1) * WEEK_MS


def test_purchases_that_ingest_cannot_use_can_withhold_the_verdict():
    """10% buy with a and 12% with b, but 40% of b's orders have an amount that is no number."""
    group, shown, orders = started(page=PAGE | {"slots": {"v": ["a", "b"]}}), [], []
    for n in range(8_000):
        time_ms, draw = T0 + n * 100, n // 2 * 37 % 250
        shown.append(impression(n, time_ms, visitor=f"v{n}", layout={"v": "ab"[n % 2]}))
        if draw < (25, 30)[n % 2]:
            orders.append(segment("Order Completed", time_ms, f"v{n}", total="$9" if n % 2 and draw < 12 else 9))
    group.add_impressions(shown)
    relay(group, orders)
    group.advance(T0 + 10**6)
    assert group.counts("page").rejected == 192
    assert rejected(group).level == "doubt" and "dead-letters" in rejected(group).detail


def test_a_dead_letter_counts_against_only_the_experiments_that_it_was_for():
    group = started(page=PAGE, other={})
    group.add_impressions([impression(1, visitor="a"), impression(2, experiment="other")])
    bad_order = segment("Order Completed", T0, "a", total="$9")
    bad_time = {"type": "track", "event": "Order Completed"}
    relay(group, [bad_order, bad_time, segment("Viewed", T0, test="other"), b"not JSON"])
    relay(group, [bad_time], kafka_ms=T0 - WEEK_MS)
    group.add_notes([b"not a note", None])
    assert group.counts("page").rejected == 5
    assert rejected(group).detail.startswith("0 of 1 impressions and 2 of 2 conversions")
    assert rejected(group, "other").detail.startswith("1 of 2 impressions (50.0%) and 0 of 0 conversions")
