"""Events for tests, and the join's rules written the slow, obvious way."""

import json
from collections import Counter, defaultdict

from stream import Experiment
from stream.events.reader import Reader
from stream.events.schema import Schema
from stream.experiment.catalog import Catalog

T0 = 1_798_859_100_000
SLOTS = {"title": ["plain", "urgent"], "image": ["none", "product", "people"]}
LAYOUT = {"title": "plain", "image": "none"}


def experiment(**fields):
    return Experiment.from_dict({"name": "page", "window": "10s", "grace": "2s", "slots": SLOTS, **fields})


def impression(id, time=T0, **fields):
    return json.dumps({"id": id, "experiment": "page", "time": time, "layout": LAYOUT, **fields}).encode()


def conversion(key=None, time=T0, **fields):
    return json.dumps({"impression": key, "time": time, **fields}).encode()


def alias(visitor, other, time=T0, **fields):
    return json.dumps({"visitor": visitor, "alias": other, "time": time, **fields}).encode()


def reference_trials(impressions, conversions, window, skew):
    """{(key, time): converted} for (key, time) pairs that were all accepted. `window` may depend on the time."""
    window_at = window if callable(window) else lambda _: window
    starts = defaultdict(list)
    for key, time in sorted(impressions):
        if not starts[key] or time > starts[key][-1] + window_at(starts[key][-1]):
            starts[key].append(time)
    trials = {(key, time): False for key, times in starts.items() for time in times}
    for key, time in conversions:
        for start in starts.get(key, ()):
            if start - skew <= time <= start + window_at(start):
                trials[key, start] = True
                break
    return trials


def reference_counts(impressions, conversions, window, skew):
    outcomes = Counter(reference_trials(impressions, conversions, window, skew).values())
    return {
        "converted": outcomes[True],
        "unconverted": outcomes[False],
        "duplicate": len(impressions) - outcomes.total(),
    }


def reader_of(*experiments, **options):
    """They are numbered from 1."""
    return Reader({n: Schema(each, Catalog.of(each)) for n, each in enumerate(experiments, 1)}, {}, **options)
