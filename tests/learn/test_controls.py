"""Pausing, sharing and withdrawing with no broker, and what a worker makes of commands that no learner has run."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from stream import InputError, Learner, Policy, Snapshot, read_table
from stream.analysis.analysis import analyse
from stream.experiment.actions import Apply, Command, Pause, Reset, Restore, Resume, SetShare, Ship, Withdraw
from stream.experiment.revisions import carry_out, controls_kept
from stream.learn.pending import with_pending_controls
from stream.records.command_log import CommandLog
from stream.records.commands import Queued
from stream.records.snapshot import CommandsRead
from tests.support.events import LAYOUT, SLOTS, T0, conversion, experiment, impression
from tests.support.group import Group
from tests.support.health_site import HELD, Faults, Habits, Site

URGENT = {"title": "urgent", "image": "people"}


def page(**changes):
    return experiment(**{"control": LAYOUT} | changes)


def served(snapshot):
    return [(each.arm, each.layout) for each in Policy(snapshot).decide_many(range(60))]


@pytest.mark.parametrize("before", [lambda _: None, lambda it: it.ship(URGENT), lambda it: it.set_share(0.3)])
def test_a_pause_shows_the_control_and_resume_goes_back_to_what_it_was(before):
    learner = Learner(page(holdout={"share": 0.2}))
    before(learner)
    was = served(learner.snapshot())
    assert learner.pause(reason="wrong prices") and not learner.pause()
    assert served(Snapshot.from_bytes(learner.snapshot().to_bytes())) == [("off", LAYOUT)] * 60
    assert learner.apply(page(holdout={"share": 0.2}, min_duration="1d")) == ["set min_duration to 1d"]
    assert learner.snapshot().paused
    with pytest.raises(InputError, match=r"^control: "):
        learner.apply(page(control=None))
    assert learner.resume() and not learner.resume()
    assert served(learner.snapshot()) == was
    assert learner.history()[-3][1:] == ("caller", "pause: everyone sees title=plain image=none", "wrong prices")


def test_a_share_set_by_hand_holds_until_the_files_own_changes():
    def after(*steps):
        definition = carry_out(Command("page", Apply(page(share=0.5))), None)[0]
        for step in steps:
            new, changes = carry_out(step if isinstance(step, Command) else Command("page", step), definition)
            definition = new if changes else definition  # one that changes nothing is never sent
        return definition

    cut, same, raised = SetShare(0.1), Apply(page(share=0.5, grace="9s")), Apply(page(share=0.8))
    for steps, share in [
        ((cut, same, same), 0.1),
        ((cut, SetShare(0.2), Reset(), same), 0.2),
        ((cut, raised), 0.8),
        ((cut, raised, same), 0.5),
        ((cut, Apply(page(share=0.1)), same), 0.5),
        ((cut, Command("page", same, if_version=2)), 0.5),
        ((cut, Command("page", Apply(page(share=0.1, grace="8s")), if_version=2), same), 0.1),
    ]:
        assert after(*steps).experiment.share == share, steps
    assert controls_kept(after(cut, Pause(), same), same.experiment) == [
        "it stays paused, until `mvt-stream resume page`",
        "the share stays at 10%, as it was set by hand; for the file's, run `mvt-stream share page 0.5`",
    ]
    assert controls_kept(after(cut, SetShare(0.5), same), same.experiment) == []
    with pytest.raises(InputError, match="control: missing"):
        after(Apply(page()), cut, Apply(page(control=None)))


@pytest.mark.parametrize("share", [-0.1, 10, float("nan"), True, "0.1", None])
def test_a_bad_share_is_refused(share):
    with pytest.raises(InputError, match=r"write 10% as 0\.1"):
        Learner(page()).set_share(share)


@pytest.mark.parametrize("attribution", ["impression", "visitor"])
def test_off_and_forced_impressions_and_their_conversions_teach_nothing(attribution):
    def run(*others):
        learner = Learner(page(attribution=attribution))
        shown = [("bandit", n, LAYOUT) for n in range(200)] + [(arm, f"{arm}{n}", URGENT) for arm, n in others]
        learner.add(
            [impression(key, visitor=key, arm=arm, layout=layout) for arm, key, layout in shown],
            [conversion(key, visitor=key) for _, key, _ in shown[190:]],
        )
        means = [learner.snapshot().posterior.mean]
        learner.advance(T0 + 60_000)
        return learner, np.array([*means, learner.snapshot().posterior.mean])

    (_, plain), (learner, means) = run(), run(*((arm, n) for arm in ("off", "forced") for n in range(300)))
    assert (means == plain).all()
    assert (len(learner.trials()), learner.counts.off, learner.counts.forced) == (200, 300, 300)
    assert (learner.counts.matched, learner.counts.unmatched) == (610, 0)


def test_a_tables_off_and_forced_rows_are_left_out(tmp_path):
    rows = "".join(f"plain,none,{arm},100,5\n" for arm in ("bandit", "off", "forced"))
    (tmp_path / "past.csv").write_text(f"title,image,arm,impressions,conversions\n{rows}")
    assert read_table(tmp_path / "past.csv", Learner(page()).catalog).impressions.tolist() == [100]


def test_a_variant_withdrawn_by_hand_is_neither_served_nor_advised_until_it_is_restored():
    learner = Learner(page())
    layouts = [{"title": "plain", "image": image} for image in SLOTS["image"]]
    learner.add(
        [impression(n, layout=layouts[n % 3]) for n in range(900)], [conversion(n) for n in [0, 1, *range(2, 300, 3)]]
    )
    learner.advance(T0 + 60_000)
    assert learner.withdraw("image", "people") == ["withdraw image=people"]
    snapshot = learner.snapshot()
    assert "people" not in {layout["image"] for _, layout in served(snapshot)}
    report = analyse(snapshot.experiment, snapshot.catalog, learner.trials(), snapshot.summary, snapshot.withdrawn)
    assert report.best["image"] != "people"
    assert [(each.slot, each.variant) for each in report.ruled_out] == [("image", "people")]
    for variant, cause in (("none", "is the control's"), ("peple", "did you mean 'people'")):
        with pytest.raises(InputError, match=cause):
            learner.withdraw("image", variant)
    assert learner.restore("image", "people")
    assert Policy(learner.snapshot()).best()["image"] == "people"


def test_a_staged_rollout_with_tokens_and_a_pause_passes_the_health_checks_and_a_fault_is_still_found():
    site = Site(replace(HELD, share=0.1), Habits(loyal=0.5, sticky=True), per_day=8_000, lift_b=0.0).run(0.5)
    for change in (lambda: site.learner.set_share(0.5), site.learner.pause, site.learner.resume):
        change()
        site.run(0.5)
    assert site.learner.counts.off > 8_000
    assert [each.check for each in site.report().health if not each.ok] == []
    site.faults = Faults(lost_bandit=0.6)
    assert site.run(1).findings()["holdout_share"].level == "fault"


ACTIONS = st.sampled_from(
    [
        *(Pause(), Resume(), Ship(URGENT), Ship(None), SetShare(0.4), SetShare(1.0)),
        *(Withdraw("image", "people"), Restore("image", "people")),
        *(Apply(page()), Apply(page(share=0.7)), Apply(page(slots=SLOTS | {"image": ["none", "people", "video"]}))),
    ]
)


@settings(max_examples=40)
@given(st.lists(ACTIONS, max_size=8))
def test_every_snapshot_on_the_way_gives_workers_what_the_learner_comes_to(actions):
    def controls(snapshot):
        return snapshot.experiment, snapshot.paused, snapshot.shipped, [each.choice for each in snapshot.withdrawn]

    group, log, snapshots = Group(), CommandLog("commands", "id", pytest.fail), []
    for offset, action in enumerate([Apply(page()), *actions, SetShare(0.9)]):
        log.add(offset, 0, "key", Queued(Command("page", action, str(offset))).to_bytes())
        try:
            group.do("page", action)
        except InputError:
            assert str(offset) in log.replayed("page").refusals
        snapshots.append(replace(group.snapshot(), commands_read=CommandsRead("id", offset + 1)))
    for snapshot in snapshots:
        assert controls(with_pending_controls(snapshot, log)) == controls(snapshots[-1])


def test_a_learner_refuses_what_would_leave_only_forbidden_layouts():
    rules = [{"title": "urgent"}]
    ruled, withdrawn = Learner(experiment(forbid=rules)), Learner(experiment())
    withdrawn.withdraw("title", "plain")
    with pytest.raises(InputError, match="forbid"):
        ruled.withdraw("title", "plain")
    with pytest.raises(InputError, match="forbid"):
        withdrawn.apply(experiment(forbid=rules))
    assert Policy(ruled.snapshot()).best()["title"] == "plain" and not ruled.snapshot().withdrawn
    assert Policy(withdrawn.snapshot()).best()["title"] == "urgent"
