"""Writes a sample of each stored format, if there is none of its version. Samples are never rewritten."""

import json
import random
from pathlib import Path

from msgspec.structs import asdict

from stream.experiment.revisions import Apply, Command, Delete, Import, Reset, Ship
from stream.join.journal import Journal
from stream.kafka.progress import Partition, ProgressState, Topic
from stream.leader.checkpoint import CommandsState, Head
from stream.leader.commands import Answer
from stream.learn.engine import Engine
from stream.records.envelope import VERSIONS, seal
from stream.records.snapshot import deletion_record
from tests.support.events import LAYOUT, SLOTS, T0, conversion, experiment, impression

HERE = Path(__file__).parent


def records():
    """Two experiments, half-way through their traffic: each record's bytes by file name, and what they should say."""
    rng, engine, files = random.Random(0), Engine(Journal()), {}
    pages = [
        experiment(name="adaptive", context={"device": ["mobile", "desktop"]}, holdout={"share": 0.1}),
        experiment(name="paper", attribution="visitor", model={"preset": "paper"}),
    ]
    for page in pages:
        engine.run(Command(page.name, Apply(page), "first", "mvt"), T0)
    for n in range(2400):
        layout = {slot: rng.choice(names) for slot, names in SLOTS.items()}
        fields = {"visitor": n // 2, "layout": layout, "context": {"device": "mobile"}, "arm": "bandit"}
        engine.add_impressions([impression(n, T0 + n * 100, experiment=pages[n % 3 // 2].name, **fields)])
        engine.add_conversions([conversion(n, T0 + n * 100 + 500, visitor=n // 2)] * (rng.random() < 0.2))
        if n % 100 == 99:
            engine.advance(T0 + n * 100)
            noted = list(engine.journal.drain())
            files |= {
                f"journal-{n}-{k}": value for k, (value, until_ms) in enumerate(noted) if until_ms >= T0 + 239_900
            }
    expected = {}
    for snapshot in engine.snapshots(list(engine.studies), T0):
        name, study = snapshot.origin.name, engine.studies[snapshot.origin.name]
        ((_, page),) = study.ledger.drain()
        files |= {f"snapshot-{name}": snapshot.to_bytes(), f"tallies-{name}": page.to_bytes()}
        files[f"checkpoint-study-{name}"] = seal("checkpoint", study.state(snapshot.counts))
        expected[name] = {"counts": asdict(snapshot.counts), "rate": snapshot.probability(LAYOUT, {"device": "mobile"})}
    progress = ProgressState({"mvt.impressions": Topic("id", [Partition(2400, T0, T0, [(T0, T0 + 1)])])})
    head = Head(engine.state, progress, CommandsState("id", 2, {"paper": "mvt"}), journal_writers=[(0, "term")])
    files["checkpoint-head"] = seal("checkpoint", head)
    files["checkpoint-answers"] = seal("checkpoint", {"first": Answer(["delete"])})
    files["snapshot-deleted"] = deletion_record(snapshot.origin)
    for action in (
        Apply(pages[0]),
        Ship(LAYOUT),
        Import("digest", snapshot.catalog, (9, 2), (3, 1)),
        Reset(),
        Delete(),
    ):
        files[f"command-{type(action).__name__}"] = seal("command", Command("adaptive", action, "id", "mvt"))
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
