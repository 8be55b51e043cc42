"""Writes a sample of each stored format, if there is none of its version. Samples are never rewritten."""

import json
import random
from pathlib import Path

from msgspec.structs import asdict

from stream.experiment.actions import Apply, Command, Delete, Ignore, Import, Relearn, Reset, Restore, Ship
from stream.records.checkpoint import checkpoint_record
from stream.records.commands import Answer, Queued, Step, answers_record
from stream.records.envelope import VERSIONS
from stream.records.pages import Page
from stream.records.snapshot import deletion_record
from stream.records.trial_index import Address, directory_record
from stream.records.trials import Trials
from tests.support.events import LAYOUT, SLOTS, T0, conversion, experiment, impression
from tests.support.group import Group

HERE = Path(__file__).parent
GOAL = {"metric": "purchase", "value": True, "signals": ["cart"]}


def records():
    """Three experiments, half-way through their traffic: each record's bytes by file name, and what they should say."""
    pages = [
        experiment(name="adaptive", context={"device": ["mobile", "desktop"]}, holdout={"share": 0.1}),
        experiment(name="paper", attribution="visitor", model={"preset": "paper"}, clock_skew="1s", propensities=True),
        experiment(name="shop", goal=GOAL, control=LAYOUT, guardrails={"error": {"at_most": "+20%"}}),
    ]
    rng, group, files, expected = random.Random(0), Group(*pages), {}, {}
    for n in range(2400):
        layout = {slot: rng.choice(names) for slot, names in SLOTS.items()}
        fields = {"visitor": n // 2, "layout": layout, "context": {"device": "mobile"}, "arm": "bandit"}
        decided = {"snapshot": n // 100, "propensity": 0.25}
        group.add_impressions([impression(n, T0 + n * 100, experiment=pages[n % 3 // 2].name, **fields, **decided)])
        group.add_conversions([conversion(n, T0 + n * 100 + 500, visitor=n // 2)] * (rng.random() < 0.2))
        if n % 3 == 0:
            group.add_impressions([impression(f"s{n}", T0 + n * 100, experiment="shop", **fields)])
            for metric in ["cart", "purchase", "error"][: rng.choice([0, 0, 0, 1, 1, 2, 3])]:
                order = {"metric": metric, "value": rng.randrange(5, 99), "id": n}
                group.add_conversions([conversion(f"s{n}", T0 + n * 100 + 500, **order)])
        if n % 100 == 99:
            group.advance(T0 + n * 100)
            noted = enumerate(group.journal.drain())
            files |= {f"journal-{n}-{k}": value for k, (value, until_ms) in noted if until_ms >= T0 + 239_900}
    for name, live in group.experiments.items():
        snapshot = group.snapshot(name)
        trials = Trials.concatenated([page.trials for page in live.log.pages(0)])
        files[f"snapshot-{name}"] = snapshot.to_bytes()
        files[f"trials-{name}"] = Page(trials, snapshot.catalog.sizes).to_bytes()
        files[f"checkpoint-experiment-{name}"] = checkpoint_record(group.state_of(name))
        files[f"checkpoint-model-{name}"] = checkpoint_record(live.trainer_state())
        expected[name] = {"counts": asdict(snapshot.counts), "rate": snapshot.probability(LAYOUT, {"device": "mobile"})}
        if snapshot.experiment.goal.value:
            expected[name]["value"] = snapshot.value(LAYOUT)
    files["checkpoint-head"] = checkpoint_record(group.head)
    files["checkpoint-answers"] = answers_record({"first": Answer()})
    files["snapshot-deleted"] = deletion_record(snapshot.origin)
    files["directory"] = directory_record([Address(1, 2, 3)])
    files["step"] = Step("adaptive", "refused", "id").to_bytes()
    table = Import("digest", snapshot.catalog, (9, 2))
    edits = Apply(pages[2]), Ship(LAYOUT), Ignore((T0, T0 + 1)), Restore("image", "people")
    for action in (*edits, table, Relearn(), Reset(), Delete()):
        queued = Queued(Command("paper", action, "id", "mvt", "who", "why"), (Address(1, 2, 3),))
        files[f"command-{type(action).__name__}"] = queued.to_bytes()
    return files, expected


def folder_of(versions):
    return HERE / "-".join(f"{kind}{version}" for kind, version in versions.items())


if __name__ == "__main__":
    folder = folder_of(VERSIONS)
    folder.mkdir()
    files, expected = records()
    for name, data in files.items():
        (folder / f"{name}.bin").write_bytes(data)
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
