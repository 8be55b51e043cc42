"""Floods of unusable records, one for each way to be unusable, on a page with many long names."""

import json

from stream import Experiment
from tests.support.events import T0


def long_name(number, length):
    name = f"Free delivery on order {number:04} when you sign up today, and ten percent off all that you buy after it"
    return name[:length]


def page_with_long_names(count):
    length = min(100, 80_000 // count)
    slots = {"title": [long_name(number, length) for number in range(count)], "image": ["none", "people"]}
    return Experiment.from_dict({"name": "page", "window": "10s", "grace": "2s", "slots": slots})


def floods(page, count):
    """{(topic, kind): records}. The kind is "good", "foreign" or starts with a reason. No two wrong names are alike."""
    titles = page.slots["title"]

    def impression(n, **changes):
        layout = {"title": titles[n % len(titles)], "image": "none"}
        fields = {"id": f"{n:032x}", "experiment": "page", "time": T0, "layout": layout, "visitor": f"v{n}"}
        return json.dumps(fields | changes).encode()

    def conversion(n, **changes):
        return json.dumps({"impression": f"{n:032x}", "time": T0} | changes).encode()

    def on_both(event):
        return {
            "good": event,
            "foreign, all different": lambda n: event(n, experiment=f"other-{n}"),
            "foreign, each twice": lambda n: event(n, experiment=f"other-{n // 2}"),
            "tombstone": lambda n: None,
            "not_json, cut short": lambda n: event(n)[:-5],
            "not_json, with a surrogate": lambda n: event(n, note="\ud83d")[:-1],
            "not_json, Avro": lambda n: b"\0\0\0\0\1\2" + event(n),
            "not_json, not UTF-8": lambda n: event(n, visitor="?").replace(b"?", b"\xff"),
            "invalid_field": lambda n: event(n, visitor=[n]),
            "invalid_time, missing": lambda n: event(n, time=None),
            "invalid_time, seconds": lambda n: event(n, time=T0 // 1000 + n),
            "invalid_time, no offset": lambda n: event(n, time="2027-01-02T03:05:00"),
            "future_time": lambda n: event(n, time=T0 + 3_600_000 + n),
        }

    kinds = {
        "impressions": on_both(impression)
        | {
            "unknown_variant, one name": lambda n: impression(n, layout={"title": titles[0] + "!", "image": "none"}),
            "unknown_variant, all different": lambda n: impression(
                n, layout={"title": f"{titles[0]} {n}", "image": "none"}
            ),
            "missing_slot": lambda n: impression(n, layout={"title": titles[-1]}),
            "missing_key": lambda n: impression(n, id="undefined"),
        },
        "conversions": on_both(conversion)
        | {
            "missing_key": lambda n: conversion(n, impression=None),
            "missing_key, for its experiment": lambda n: conversion(n, impression=None, visitor=n, experiment="page"),
        },
    }
    return {(topic, kind): list(map(make, range(count))) for topic in kinds for kind, make in kinds[topic].items()}
