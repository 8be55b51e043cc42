"""What rules make of records, with no broker."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream import Learner
from stream.ingest.snowplow import COLUMNS
from tests.support.events import LAYOUT, T0, experiment
from tests.support.shop_events import EXAMPLES, iso, segment

SEGMENT, SNOWPLOW = ((EXAMPLES / f"{name}.toml").read_text() for name in ("segment", "snowplow"))
RULE = '[[conversions]]\ntopic = "t"\n'
VIEWS = """
[[impressions]]
topic = "t"
experiment = "page"
constants = { arm = "bandit", layout.image = "none" }
[impressions.fields]
id = ["p.decision", "messageId"]
visitor = "who"
layout = "p.layout"
context.device = 'c.device\\.type'
arm = "p.arm"
snapshot = "p.snapshot"
"""


def purchase(visitor, id, value):
    return {"time": T0, "visitor": visitor, "id": id, "value": value, "metric": "purchase"}


def alias(visitor, other):
    return {"time": T0, "visitor": visitor, "alias": other}


def test_segment(rules):
    route = rules(SEGMENT)
    assert route(segment("Order Completed", T0, "a", order_id=17, total="59.90")) == [purchase("a", "17", 59.9)]
    assert route(segment("Order Refunded", T0, "a", "u", order_id="17", total=20)) == [
        purchase("u", "17", -20),
        alias("u", "a"),
    ]
    for kind in ("identify", "page", "screen"):  # a login may be older than the topic's retention
        assert route(segment(kind, T0, "a", 42)) == [alias("42", "a")]
    assert route({"type": "alias", "previousId": "old", "userId": "u", "timestamp": iso(T0)}) == [alias("u", "old")]
    for nothing in (
        segment("page", T0, "a"),
        segment("identify", T0, "a"),
        segment("identify", T0, "u", "u"),
        None,
    ):
        assert route(nothing) == []
    assert route(segment("Order Refunded", T0, "a", order_id="17", total=0)) == []  # it would convert the trial
    assert route(segment("Order Refunded", T0, "a", order_id="17")) == [
        ("invalid_value", "value: the record has nothing at properties.total or properties.revenue")
    ]
    assert route(segment("Order Completed", T0, "null", total=1)) == [
        ("missing_key", "visitor: the record has nothing at userId or anonymousId")
    ]


@pytest.mark.parametrize("missing", [None, "", "undefined", "null", "[object Object]", {}, False])
def test_a_missing_id_falls_through_to_the_next_path_and_gives_no_alias(rules, missing):
    order = segment("Order Completed", T0, "a", missing, order_id=missing, total=missing, revenue=5)
    assert rules(SEGMENT)(order) == [purchase("a", json.loads(order)["messageId"], 5)]


def test_an_order_and_its_refunds_share_an_id_and_each_counts_once(rules):
    route, goal = rules(SEGMENT), {"metric": "purchase", "value": True}
    kinds = [("Order Completed", 50), ("Order Refunded", 20), ("Order Refunded", 5)] * 2
    events = [route(segment(kind, T0 + n, "a", order_id="17", total=total))[0] for n, (kind, total) in enumerate(kinds)]
    shown = rules(VIEWS)({"messageId": "m", "who": "a", "p": {"layout": LAYOUT}})
    learner = Learner(experiment(attribution="visitor", goal=goal))
    learner.add(*([json.dumps(event).encode() for event in each] for each in (shown, events)))
    learner.advance(T0 + 60_000)
    assert (learner.counts.converted, learner.counts.value, learner.counts.duplicate_conversions) == (1, 25, 3)


def snowplow_forms(fields, action=None, **contexts):
    """One event as a tab-separated line and as JSON."""
    vendor, prefix = "com.snowplowanalytics.snowplow.ecommerce", "com_snowplowanalytics_snowplow_ecommerce"
    fields = {"event_id": "e1", "domain_userid": "d", "derived_tstamp": iso(T0)[:-1].replace("T", " "), **fields}
    cells, shredded = dict(fields), dict(fields)
    if action:
        inner = {"schema": f"iglu:{vendor}/snowplow_ecommerce_action/jsonschema/1-0-2", "data": {"type": action}}
        entities = [
            {"schema": f"iglu:{vendor}/{name}/jsonschema/1-0-0", "data": data} for name, data in contexts.items()
        ]
        cells |= {"unstruct_event": json.dumps({"data": inner}), "contexts": json.dumps({"data": entities})}
        shredded[f"unstruct_event_{prefix}_snowplow_ecommerce_action_1"] = {"type": action}
        shredded |= {f"contexts_{prefix}_{name}_1": [data] for name, data in contexts.items()}
    return {"snowplow": "\t".join(str(cells.get(name, "")) for name in COLUMNS).encode(), "json": shredded}


@pytest.mark.parametrize("form", ["snowplow", "json"])
def test_snowplow(rules, form):
    route = rules(SNOWPLOW.replace('format = "snowplow"', f'format = "{form}"'))
    order = snowplow_forms({"event": "transaction", "user_id": "u", "tr_orderid": "17", "tr_total": 59.9})
    assert route(order[form]) == [purchase("u", "17", 59.9), alias("u", "d")]
    refund = snowplow_forms({"event": "unstruct"}, "refund", refund={"transaction_id": "17", "refund_amount": 20})
    assert route(refund[form]) == [purchase("d", "17", -20)]
    other = snowplow_forms({"event": "unstruct"}, "transaction", transaction={"transaction_id": "18", "revenue": 5})
    assert route(other[form]) == [purchase("d", "18", 5)]
    assert route(snowplow_forms({"event": "page_ping", "user_id": "u"})[form]) == []
    ((reason, detail),) = route(order["json" if form == "snowplow" else "snowplow"])
    assert (reason, detail.split("; ")[-1]) == ("wrong_format", "check `format` in the sources file")


def test_snowplows_columns_are_in_its_order():
    places = {"event": 5, "user_id": 12, "domain_userid": 15, "contexts": 52, "unstruct_event": 58, "tr_total": 61}
    assert (places | {"derived_tstamp": 124, "true_tstamp": 130}).items() <= COLUMNS.items()


def test_impressions(rules):
    view = {"messageId": "m", "p": {"layout": {"title": "none", "image": "x", "n": 2, "deep": {}}, "snapshot": 7}}
    assert rules(VIEWS)(view | {"c": {"device.type": "mobile", "ip": "203.0.113.7"}}, timestamp=T0 + 1) == [
        {
            "time": T0 + 1,
            "id": "m",
            "experiment": "page",
            "layout": {"title": "none", "image": "none", "n": "2"},
            "context": {"device": "mobile"},
            "arm": "bandit",
            "snapshot": 7,
        }
    ]
    assert rules(VIEWS)({"p": {}}) == [("missing_key", "id: the record has nothing at p.decision or messageId")]


@pytest.mark.parametrize(
    ("sent", "option", "expected"),
    [
        (T0, "", T0),
        (str(T0), "", T0),
        (T0 / 1000 + 0.123, 'time_unit = "s"', T0 + 123),
        (T0 * 1000 + 999, 'time_unit = "us"', T0),
        ("2027-01-02T05:05:00.000000999+02:00", 'time_zone = "Asia/Tokyo"', T0),
        ("2027-01-02 03:05:00 UTC", "", T0),
        ("2027-01-02 04:05:00", 'time_zone = "Europe/Berlin"', T0),
        ("2027-07-02 05:05:00", 'time_zone = "Europe/Berlin"', T0 + 181 * 86_400_000),
        ("2027-01-01T22:05:00", 'time_zone = "-05:00"', T0),
        (T0 // 1000, "", 'set time_unit = "s"'),
        ("2027-01-02 03:05:00", "", 'state its zone, as in time_zone = "UTC"'),
        ("2027-01-02", 'time_zone = "UTC"', "not a number, nor text"),
        ("0001-01-01T00:00:00Z", "", "not plausible"),
        (None, "", "the record has nothing at t"),
    ],
)
def test_times(rules, sent, option, expected):
    (result,) = rules(f'{RULE}fields = {{ visitor = "v", time = "t" }}\n{option}')({"v": "a", "t": sent})
    assert result["time"] == expected if isinstance(expected, int) else expected in result[1]


@pytest.mark.parametrize(
    ("sent", "factor", "expected"),
    [
        (1999, 0.01, 19.99),
        (" 1999 ", -0.01, -19.99),
        ("-5.5", 1, -5.5),
        (0, 1, 0),
        (-20, -1, "already negative"),
        (1e15, 10, "beyond"),
        *((text, 1, "not a number") for text in ("1,299.50", "$5", "1_000", "Infinity", True, [1])),
    ],
)
def test_amounts(rules, sent, factor, expected):
    (result,) = rules(f'{RULE}fields = {{ visitor = "v", value = "x" }}\nfactor = {factor}')({"v": "a", "x": sent})
    assert expected in result[1] if isinstance(expected, str) else result["value"] == expected


def test_conditions(rules):
    route = rules(RULE + 'fields = { visitor = "v" }\nwhen = { a.0 = [7, "x"] }\nunless = { test = true, env = "dev" }')
    taken = [{"a": [7]}, {"a": ["7"], "test": 1}, {"a": [7.0], "env": None}, {"a": {"0": "x"}}]
    left = [{}, {"a": 7}, {"a": []}, {"a": ["X"]}, {"a": [[7]]}, {"a": [7], "test": True}, {"a": [7], "env": "dev"}]
    assert [len(route(each | {"v": "a"})) for each in taken + left] == [1] * len(taken) + [0] * len(left)


def test_old_conversions_are_skipped_and_old_aliases_are_not(rules):
    order = segment("Order Completed", T0, "a", "u", order_id="17", total=1)
    assert rules(SEGMENT, since_ms=T0 + 1)(order) == [None, alias("u", "a")]
    assert rules(SEGMENT, since_ms=T0)(order) == [purchase("u", "17", 1), alias("u", "a")]


def test_odd_records(rules):
    route, order = rules(SEGMENT), segment("Order Completed", T0, "a", order_id="17", total=1, note="\ud83d")
    assert route(order) == route(b"\0\0\0\0\1" + order) == [purchase("a", "17", 1)]
    deep = b'{"properties": ' + b"[" * 100_000
    assert [route(each)[0][0] for each in (b"", b"[1]", b"\xff", deep)] == ["wrong_format"] * 4
    assert route(b" " * (5 << 20))[0][0] == "too_large"
    assert route(segment("identify", T0, "a" * 513, "u")) == [("invalid_field", "alias: longer than 512 characters")]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=12),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["total", "order_id"]), inner),
    max_leaves=3,
)


def test_whatever_a_field_holds_it_is_a_dead_letter_or_an_event_that_the_learner_takes(rules):
    route, order = rules(SEGMENT), json.loads(segment("Order Completed", T0, "a", "u", order_id="17", total=1))
    learner = Learner(experiment(attribution="visitor", goal={"metric": "purchase", "value": True}))

    @given(st.dictionaries(st.sampled_from(["userId", "anonymousId", "timestamp", "properties"]), JSON))
    def check(changes):
        learner.add(conversions=[json.dumps(each).encode() for each in route(order | changes) if type(each) is dict])
        assert not learner.counts.rejected

    check()
