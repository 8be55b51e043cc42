"""The three pages that every benchmark uses."""

from stream.experiment.file import Experiment


def page(name, sizes, **fields):
    slots = {f"slot{s}": [f"variant{v}" for v in range(size)] for s, size in enumerate(sizes)}
    return Experiment.from_dict({"name": name, "window": "30m", "slots": slots, **fields})


PAGES = {
    "48 layouts": page("small", [2, 3, 2, 2, 2]),
    "3 slots of 8, context": page("grid", [8, 8, 8], context={"device": ["mobile", "desktop", "tablet"]}),
    "10 slots of 8": page("wide", [8] * 10),
}
