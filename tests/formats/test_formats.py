"""What any release stored opens whole."""

import json

import msgspec
import pytest

from stream import Policy, Snapshot
from stream.errors import FormatError
from stream.experiment.revisions import Command
from stream.join.journal import read_entries
from stream.leader.checkpoint import Head
from stream.leader.commands import Answer
from stream.learn.engine import Engine
from stream.learn.study import StudyState
from stream.records.envelope import VERSIONS, seal, unseal
from stream.records.snapshot import read_record
from stream.records.trials import Trials
from tests.formats.samples import HERE, folder_of
from tests.support.events import LAYOUT, T0, conversion, impression

RELEASES = pytest.mark.parametrize(
    "folder", [path.parent for path in HERE.glob("*/expected.json")], ids=lambda f: f.name
)


def stored(folder, pattern):
    return [path.read_bytes() for path in sorted(folder.glob(f"{pattern}.bin"))]


def test_todays_formats_have_samples():
    assert (folder_of(VERSIONS) / "expected.json").exists()


@RELEASES
def test_snapshots_checkpoints_and_tallies_say_what_they_said(folder):
    head = unseal("checkpoint", *stored(folder, "checkpoint-head"), Head)
    assert head.progress.topics["mvt.impressions"].partitions[0].offset == 2400
    studies = [unseal("checkpoint", data, StudyState) for data in stored(folder, "checkpoint-study-*")]
    engine = Engine.restored(head.engine, studies, read_entries(stored(folder, "journal-*")))
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        snapshot = Snapshot.from_bytes(*stored(folder, f"snapshot-{name}"))
        for each in (snapshot, *engine.snapshots([name])):
            assert expected["counts"].items() <= msgspec.structs.asdict(each.counts).items()
            assert each.probability(LAYOUT, {"device": "mobile"}) == pytest.approx(expected["rate"], rel=0.01)
            assert Policy(each).decide().layout.keys() == LAYOUT.keys()
        assert Trials.from_bytes(*stored(folder, f"tallies-{name}")).conversions.sum() == snapshot.counts.converted

    # Ids must still hash as they did, or open windows would be orphaned.
    before = engine.counts("adaptive")
    engine.add_impressions([impression(2397, T0 + 239_700, experiment="adaptive")])
    engine.add_conversions([conversion(2397, T0 + 239_800)])
    assert (engine.counts("adaptive").duplicate, engine.counts("adaptive").matched) == (
        before.duplicate + 1,
        before.matched + 1,
    )


@RELEASES
def test_commands_and_deletions_are_understood(folder):
    actions = [type(unseal("command", data, Command).action).__name__ for data in stored(folder, "command-*")]
    assert actions == ["Apply", "Delete", "Import", "Reset", "Ship"]
    assert unseal("checkpoint", *stored(folder, "checkpoint-answers"), dict[str, Answer])["first"].changes == ["delete"]
    assert read_record(*stored(folder, "snapshot-deleted"))[1] is None


def test_a_later_format_is_refused_by_name(monkeypatch):
    with monkeypatch.context() as later:
        later.setitem(VERSIONS, "checkpoint", 99)
        data = seal("checkpoint", Head())
    with pytest.raises(FormatError, match=r"its format is 99.*upgrade"):
        unseal("checkpoint", data, Head)
