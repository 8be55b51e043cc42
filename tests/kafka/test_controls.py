"""Pausing, shipping and the like on Apache Kafka, above all while no learner runs."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from stream import Admin, Client, Conflict, InputError, UnknownExperiment
from stream.client.follow import Follower
from stream.control.read import read_experiment
from stream.experiment.actions import Command, Pause, Resume
from stream.kafka.addressed import append
from stream.records.commands import Queued
from tests.support.events import experiment
from tests.support.processes import Site, until
from tests.support.serving import http
from tests.support.traffic import counted, kill_a_learner_in_a_transaction, leading, snapshot_of

CONTROL = {"title": "plain", "image": "none"}
URGENT = {"title": "urgent", "image": "people"}
SLOTS = {"title": ["plain", "urgent"], "image": ["none", "product", "people"]}
NAMES = ("page", "order", "gone", "raced", "bare")


def page(name="page", **changes):
    return experiment(**{"name": name, "window": "1h", "slots": SLOTS, "control": CONTROL} | changes)


def seen(client, name="page"):
    """The arms and the layouts that a crowd gets."""
    decisions = client.policy(name).decide_many(list(range(300)))
    return {each.arm for each in decisions}, {tuple(each.layout.values()) for each in decisions}


def only(arm, layout):
    return {arm}, {tuple(layout.values())}


@pytest.fixture(scope="module")
def stalled(kafka_address, tmp_path_factory):
    """A site whose learner was killed in the middle of a transaction, which stays open until the next one starts."""
    site = Site(kafka_address, tmp_path_factory.mktemp("controls"))
    settings = site.settings
    Admin(settings).apply([*map(page, NAMES[:-1]), page("bare", control=None)])
    transaction = kill_a_learner_in_a_transaction(site, len(NAMES))
    with Client(settings) as client:
        yield site, Admin(settings), client.wait_ready("page")
    site.close()
    del transaction


def test_controls_need_no_learner_and_nothing_flickers_when_one_returns(stalled, monkeypatch):
    site, admin, client = stalled
    sequence, token = client.policy("page").snapshot.sequence, client.decide("page", "v1").token
    assert site.run("pause", "page", "--reason", "prices are wrong", "--by", "ana").stdout.startswith("page: done\n")
    until(lambda: seen(client) == only("off", CONTROL))
    assert client.policy("page").snapshot.sequence == sequence
    assert admin.history("page")[-1][1:] == ("ana", "pause: everyone sees title=plain image=none", "prices are wrong")
    assert admin.pause("page").state == "unchanged"

    worker = site.worker().ready()  # its first answer must already be the control
    with http(worker) as web:
        asked = {"experiment": "page", "visitor": "v1", "token": token, "record": True}
        answer = web.post("/v1/decide", json=asked).json()
        assert (answer["layout"], answer["arm"], answer["token"]) == (CONTROL, "off", token)
        assert web.post("/v1/decide", json=asked | {"force": URGENT}).json()["layout"] == URGENT
    assert worker.metric("mvt_worker_hears_commands") == 1
    assert site.json("status", "page")["state"] == "paused"
    assert read_experiment(site.settings, "page").paused

    # An edit waits for the learner, and says so. A later control takes it along, or `resume` would serve "people".
    edited = page("order", slots=SLOTS | {"image": ["none", "product", "video"]})
    admin.pause("order")
    (result,) = admin.apply([edited])
    assert (result.state, result.happened) == ("queued", False)
    assert admin.apply([edited])[0][1:] == (["it stays paused, until `mvt-stream resume order`"], "queued")
    assert admin.resume("order").happened
    until(lambda: {image for _, image in seen(client, "order")[1]} == {"none", "product", "video"})
    admin.withdraw("order", "image", "product")
    admin.set_share("order", 0.5)
    assert admin.apply([edited])[0].changes[0].startswith("the share stays at 50%")
    until(lambda: seen(client, "order")[0] == {"off", "bandit"})
    assert {image for _, image in seen(client, "order")[1]} == {"none", "video"}
    actions = enumerate([Pause(), Resume()] * 30)  # more than a learner runs in one commit
    flips = [
        (f"{n}", Queued(Command("order", action, f"{n}", site.settings.group)).to_bytes()) for n, action in actions
    ]
    append(site.settings, site.settings.commands, flips)
    done = site.run("reset", "order", "--yes", check=False)
    assert (done.returncode, done.stdout.split(",")[0]) == (3, "order: queued")
    video = {"title": "urgent", "image": "video"}
    assert admin.ship("order", video).state == "done"
    until(lambda: seen(client, "order") == only("bandit", video))

    admin.pause("gone")
    assert admin.delete("gone").state == admin.apply([page("gone")])[0].state == "queued"
    assert admin.pause("gone").state == "queued"  # no worker can serve it yet
    until(lambda: "gone" not in client.experiments())
    with pytest.raises(UnknownExperiment):
        read_experiment(site.settings, "gone")

    served, serve = set(), Follower._serve

    def note(follower):
        serve(follower)
        served.update((name, policy.snapshot.state) for name, policy in follower.policies.items())

    monkeypatch.setattr(Follower, "_serve", note)
    learner = leading(site.learner())
    counted(site, off=1, forced=1, open=0, rejected=0)
    for name in ("page", "order", "gone"):
        until(lambda name=name: name in client.experiments(), 60, learner.log)
        until(lambda name=name: not admin.standing(name).is_ahead_of(client.policy(name).snapshot), 60, learner.log)
    assert {each for each in served if each[0] in NAMES[:3]} == {
        ("page", "paused"),
        ("order", "shipped"),
        ("gone", "paused"),
    }
    assert [snapshot_of(site, name).state for name in NAMES[:3]] == ["paused", "shipped", "paused"]
    assert [each.choice for each in snapshot_of(site, "order").withdrawn] == ["image=product"]
    assert admin.standing("page").learner_running

    admin.resume("page")
    until(lambda: client.decide("page", "v1", token=token).token_status == "kept")
    secret = snapshot_of(site).secret.key
    texts = [worker.get("/metrics").text, worker.get("/openapi.json").text, worker.log(), learner.log()]
    assert not any(form in text for text in texts for form in (secret.hex(), repr(secret)[2:-1]))


def test_of_changes_made_from_one_version_exactly_one_is_carried_out(stalled):
    site, admin, client = stalled
    version, ready = admin.standing("raced").version, threading.Barrier(3)
    send = admin._sender.send

    def change(share):
        try:
            return admin.set_share("raced", share, if_version=version).happened and share
        except Conflict:
            return None

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(3) as pool:
        patch.setattr(admin._sender, "send", lambda planned: (ready.wait(60), send(planned))[1])  # all have checked
        (winner,) = filter(None, pool.map(change, (0.1, 0.2, 0.3)))
    assert admin.definition("raced").experiment.share == winner
    refused = site.run("pause", "raced", "--if-version", version, check=False)
    assert (refused.returncode, "has been changed since" in refused.stderr) == (2, True)
    with pytest.raises(Conflict):
        admin.apply([page("raced", grace="9s")], if_version=0)

    # The learner and the workers refuse the same ones.
    stale = Queued(Command("raced", Pause(), "stale", site.settings.group, if_version=version))
    append(site.settings, site.settings.commands, [("stale", stale.to_bytes())])
    admin.withdraw("raced", "title", "urgent", if_version=admin.standing("raced").version)
    if not admin.standing("raced").learner_running:
        site.learner()
    for read in (lambda: client.policy("raced").snapshot, lambda: snapshot_of(site, "raced")):
        snapshot = until(lambda read=read: (found := read()).withdrawn and found, 120)
        assert (snapshot.experiment.share, snapshot.paused) == (winner, False)


def test_a_pause_with_no_control_is_refused_with_two_ways_out(stalled):
    _, admin, client = stalled
    with pytest.raises(InputError, match="mvt-stream ship bare title=VARIANT image=VARIANT"):
        admin.pause("bare")
    admin.apply([replace(admin.definition("bare").experiment, control=CONTROL)])
    assert admin.pause("bare", dry_run=True).state == "dry run"
    assert admin.pause("bare").state == "done"
    until(lambda: seen(client, "bare") == only("off", CONTROL))
