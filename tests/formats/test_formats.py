"""What any release stored opens whole."""

import json

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream import Policy, Snapshot
from stream.errors import NewerFormat
from stream.experiment.actions import Apply, Command, Ignore, Ship
from stream.join.journal import read_entries
from stream.learn.host import Host
from stream.learn.pipeline import Pipeline
from stream.learn.trial_log import MemoryLog
from stream.records.checkpoint import ExperimentState, Head, TrainerState, read_checkpoint
from stream.records.checkpoint_v1 import translated
from stream.records.commands import Queued, Step, read_answers
from stream.records.envelope import VERSIONS, seal, unseal
from stream.records.pages import Page, read_tallies
from stream.records.snapshot import read_record
from stream.records.trial_index import Address, read_directory
from stream.records.trials import Trials
from tests.formats.samples import HERE, folder_of
from tests.support.events import LAYOUT, T0, conversion, experiment, impression
from tests.support.group import Group

FIRST = HERE / "snapshot1-checkpoint1-journal1-command1-tallies1"
RELEASES = pytest.mark.parametrize(
    "folder", [path.parent for path in HERE.glob("*/expected.json")], ids=lambda f: f.name
)
FIRST_NAMES = ("adaptive", "paper")


def stored(folder, pattern):
    return [path.read_bytes() for path in sorted(folder.glob(f"{pattern}.bin"))]


def checkpoint_in(folder):
    (head,) = stored(folder, "checkpoint-head")
    if folder == FIRST:  # its sample head does not list the experiments
        body = msgspec.msgpack.decode(unseal("checkpoint", head)[1]) | {"parts": dict.fromkeys(FIRST_NAMES, 1)}
        studies = {f"study/{name}/0": stored(folder, f"checkpoint-study-{name}")[0] for name in FIRST_NAMES}
        return translated({"head": seal("checkpoint", 1, body), **studies})
    experiments = [read_checkpoint(data, ExperimentState) for data in stored(folder, "checkpoint-experiment-*")]
    trainers = [read_checkpoint(data, TrainerState) for data in stored(folder, "checkpoint-model-*")]
    names = sorted(json.loads((folder / "expected.json").read_text()))
    return read_checkpoint(head, Head), experiments, dict(zip(names, trainers, strict=True))


def test_todays_formats_have_samples():
    assert (folder_of(VERSIONS) / "expected.json").exists()


@RELEASES
def test_snapshots_checkpoints_and_trials_say_what_they_said(folder):
    head, experiments, trainers = checkpoint_in(folder)
    pipeline = Pipeline(head.group, lambda _: MemoryLog(), Host(), None)
    pipeline.restore(experiments, trainers.get, lambda: read_entries(stored(folder, "journal-*")))
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        snapshot = Snapshot.from_bytes(*stored(folder, f"snapshot-{name}"))
        # From the same evidence, today's priors may give another rate than an earlier release's did.
        for each, tolerance in ((snapshot, 0.01), (*pipeline.snapshots([name]), 0.1)):
            assert expected["counts"].items() <= msgspec.structs.asdict(each.counts).items()
            assert each.probability(LAYOUT, {"device": "mobile"}) == pytest.approx(expected["rate"], rel=tolerance)
            assert "value" not in expected or each.value(LAYOUT) == pytest.approx(expected["value"], rel=tolerance)
            assert Policy(each).decide().layout.keys() == LAYOUT.keys()
        pages = [Page.from_bytes(data).trials for data in stored(folder, f"trials-{name}")]
        (trials,) = *pages, *map(read_tallies, stored(folder, f"tallies-{name}"))
        assert trials.conversions.sum() == snapshot.counts.converted

    # Ids must still hash as they did, or open windows would be orphaned.
    before = pipeline.counts("adaptive")
    pipeline.add_impressions([impression(2397, T0 + 239_700, experiment="adaptive")])
    pipeline.add_conversions([conversion(2397, T0 + 239_800)])
    after = pipeline.counts("adaptive")
    assert (after.duplicate, after.matched) == (before.duplicate + 1, before.matched + 1)


@RELEASES
def test_commands_and_deletions_are_understood(folder):
    for path in folder.glob("command-*.bin"):
        action = Queued.from_bytes(path.read_bytes()).command.action
        assert path.stem == f"command-{type(action).__name__}"
    queued = Queued.from_bytes(*stored(folder, "command-Import"))
    assert (queued.tallies, queued.pages) == (((3, 1), ()) if folder == FIRST else ((0, 0), (Address(1, 2, 3),)))
    assert read_answers(*stored(folder, "checkpoint-answers"))["first"].refusal is None
    assert read_record(*stored(folder, "snapshot-deleted"))[1] is None
    assert all(read_directory(data) == [Address(1, 2, 3)] for data in stored(folder, "directory"))
    assert all(Step.from_bytes(data).refused == "id" for data in stored(folder, "step"))


def test_a_later_format_is_refused_by_name():
    with pytest.raises(NewerFormat, match=r"its format is 99.*upgrade"):
        read_checkpoint(seal("checkpoint", 99, Head()), Head)
    with pytest.raises(NewerFormat, match="upgrade"):
        Queued.from_bytes(seal("command", 2, {"name": "page", "action": {"type": "Unheard"}}))


def test_only_what_uses_something_new_gets_the_new_version():
    def version(action):
        return unseal("command", Queued(Command("page", action)).to_bytes())[0]

    assert [version(Ship(LAYOUT)), version(Apply(experiment(), names_only=True))] == [1, 1]
    skewed = Apply(experiment(clock_skew="1s"), names_only=True)
    assert [version(Apply(experiment())), version(skewed), version(Ignore((T0, T0 + 1)))] == [2, 2, 2]
    for fields, expected in (({}, 1), ({"clock_skew": "1s", "min_duration": "1d"}, 1), ({"propensities": True}, 2)):
        data = Group(experiment(**fields)).snapshot().to_bytes()
        assert unseal("snapshot", data)[0] == expected
        assert Snapshot.from_bytes(data).experiment == experiment(**fields)


@given(st.integers(0, 999), st.integers(0, 40), st.sampled_from([1, 200, 70_000, 2**33]), st.booleans())
def test_a_page_reads_back_as_it_was_written(seed, rows, reach, counted):
    rng = np.random.default_rng(seed)
    time_ms, codes = T0 + rng.integers(-reach, reach, rows), rng.integers(min(reach, 1000), size=(rows, 3))
    conversions = rng.integers(reach if counted else 2, size=rows)
    trials = Trials(time_ms, rng.integers(3, size=rows), codes.astype(np.uint16), conversions * 0 + 1, conversions)
    if counted:
        trials = msgspec.structs.replace(trials, impressions=conversions + rng.integers(reach, size=rows))
    else:
        words = rng.integers(min(reach, 2**32), size=(2, rows), dtype=np.uint32)
        own = {"visitor": words[0], "snapshot": words[1], "propensity": rng.random(rows, np.float32)}
        trials = msgspec.structs.replace(trials, delay_ms=conversions * rng.integers(reach, size=rows), **own)
    page = Page.from_bytes(Page(trials, (2, 3, 4), "table" * counted).to_bytes())
    assert (page.sizes, page.table) == ((2, 3, 4), "table" * counted)
    for found, given_column in zip(*map(msgspec.structs.astuple, (page.trials, trials)), strict=True):
        assert np.all((0 if found is None else found) == (0 if given_column is None else given_column))
