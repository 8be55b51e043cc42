"""Fields that the reader hands on or ignores."""

import json

import pytest

from stream.client.records import parsed
from stream.events.wire import Impression
from tests.support.events import conversion, experiment, impression, reader_of

ASKS, PLAIN = experiment(propensities=True), experiment(name="plain")
BOM = b"\xef\xbb\xbf"  # sends a record the slow way


def read(*records):
    batch, reading = reader_of(ASKS, PLAIN).impressions(records, None)
    assert not reading.rejected
    return [None if column is None else column.tolist() for column in (batch.snapshot, batch.propensity)]


def test_snapshot_and_propensity_are_handed_on():
    both = {"snapshot": 7, "propensity": 0.25}
    assert read(impression("a", **both), BOM + impression("b", **both)) == [[7, 7], [0.25, 0.25]]
    assert read(impression("a"), impression("b", snapshot=7.0, propensity=1)) == [[0, 7], [0, 1]]
    assert read(impression("a", snapshot=1), impression("b", snapshot=2**32 - 1)) == [[1, 2**32 - 1], None]
    assert read(impression("a")) == read() == [None, None]


def test_a_propensity_is_ignored_unless_the_experiment_asks():
    unasked = impression("a", experiment="plain", snapshot=7, propensity=0.25)
    assert read(unasked, BOM + unasked) == [[7, 7], None]
    assert read(unasked, impression("b", propensity=0.5)) == [[7, 0], [0, 0.5]]


def test_they_stay_with_their_rows_when_others_are_rejected():
    records = [impression(n, time, snapshot=n, propensity=1 / n) for n, time in ((2, 5), (4, 1_798_859_100_000))]
    batch, _ = reader_of(ASKS).impressions(records, None)
    assert (batch.snapshot.tolist(), batch.propensity.tolist()) == ([4], [0.25])


@pytest.mark.parametrize("own", ["2027-01", "7", {"cart": [1]}, [], True, -1, 0, 1.5, 2**32, 10**30, 1e-300, "\ud83d"])
def test_a_producers_own_fields_by_those_names_are_ignored(own):
    record = impression("a", snapshot=own, propensity=own)
    assert read(record) == read(BOM + record) == [None, None]
    event = parsed(Impression, json.loads(record))
    assert (event.snapshot, event.propensity) == (None, None)


@pytest.mark.parametrize("text", ["cut \ud83d", "\ude00", "\ud83d\ud83d\ude00", "\\\ud83d", "\\ud83d \ud83d x"])
def test_half_a_surrogate_pair_rejects_nothing(text):
    fields = {"title": text, text: [text], "context": {"device": text, "other": text}}
    reader, id = reader_of(experiment(context={"device": ["mobile"]})), "😀 \\ud83d"
    as_text = json.dumps(json.loads(impression(id, **fields)), ensure_ascii=False)
    shown, reading = reader.impressions([impression(id), impression(id, **fields), as_text], None)
    bought, _ = reader.conversions([conversion(id, **fields)], None)
    assert not reading.rejected
    assert shown.key.tolist() == bought.key.tolist() * 3
    assert parsed(Impression, json.loads(as_text)).id == id


def test_ids_that_differ_in_half_a_pair_stay_different():
    batch, _ = reader_of(experiment()).impressions([impression("a\ud83d"), impression("a\ud83e")], None)
    assert len(set(batch.key.tolist())) == 2
