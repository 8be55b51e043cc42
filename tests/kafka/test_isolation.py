"""No one experiment, command or producer stops the others."""

import os
import random
import string
from pathlib import Path

import pytest

from stream import Admin, Experiment, InputError
from stream.experiment.file import MAX_NAME, MAX_SLOTS
from stream.kafka.addressed import append
from stream.records.envelope import seal
from tests.support.events import LAYOUT, conversion, experiment, impression
from tests.support.processes import until
from tests.support.tables import write_random_table
from tests.support.traffic import counted, leading, now, page_toml, running, send, snapshot_of

# Run by Python at start-up. It stands for a fault that nothing in the process can catch, such as the kernel's
# answer to running out of memory, and for an ordinary bug in a model.
SABOTAGE = """
import os
from stream.learn.pipeline import Pipeline
from stream.learn.trainer import Trainer

run, learn = Pipeline.run, Trainer.learn

def deadly_run(self, command, *more):
    return os._exit(9) if command.reason == "deadly" else run(self, command, *more)

def deadly_learn(self, page, definition, *more):
    if definition.experiment.name == "deadly" and page.table:
        os._exit(9)
    return 1 / 0 if definition.experiment.name == "buggy" else learn(self, page, definition, *more)

Pipeline.run, Trainer.learn = deadly_run, deadly_learn
"""


def names(rng, count, length):
    return ["".join(rng.choices(string.ascii_letters, k=length)) for _ in range(count)]


def test_work_that_kills_the_learner_or_fails_is_set_aside_by_name(site):
    control, table = Admin(site.settings), site.folder / "past.csv"
    control.apply([experiment(name=name, window="1s", grace="3s") for name in ("page", "deadly", "buggy")])
    control.apply([experiment(name="unborn")], reason="deadly")
    control.ship("page", LAYOUT)
    control.warm_start("deadly", write_random_table(table, experiment(), 100))
    (site.folder / "sitecustomize.py").write_text(SABOTAGE)
    healthy = dict(site.variables)
    site.variables["PYTHONPATH"] = os.pathsep.join([str(site.folder), str(Path(__file__).parents[2])])
    for _ in range(6):  # three times on the command, and three on the table
        assert site.learner().process.wait(120) == 9
    learner, site.variables = site.learner().ready(), healthy
    send(site, [impression(name, now(), experiment=name) for name in ("page", "deadly", "buggy")])
    for name in ("page", "deadly", "buggy"):
        until(lambda name=name: snapshot_of(site, name).counts.unconverted == 1, 90)
    status = {each["name"]: each for each in site.json("status")["experiments"]}
    assert (status["page"]["set_aside"], status["page"]["shipped"]) == (None, LAYOUT)
    assert status["page"]["notices"] == [
        "unborn: `apply` was set aside, and changed nothing: the learner died on it 3 times"
    ]
    assert "died 3 times" in status["deadly"]["set_aside"]
    assert "ZeroDivisionError" in site.run("status", "buggy").stdout
    assert [learner.metric("mvt_set_aside", experiment=name) for name in (*sorted(status), "unborn")] == [1, 1, 0, 1]
    assert "set aside" in control.history("deadly")[-1].what
    assert control.apply([experiment(name="unborn")])[0].state == control.delete("deadly").state == "done"
    with pytest.raises(InputError, match="'buggy' was set aside"):
        control.relearn("buggy")

    learner.process.terminate()
    learner = leading(site.learner())
    assert control.relearn("buggy").state == "done"
    assert not snapshot_of(site, "buggy").summary.set_aside
    until(lambda: not learner.metric("mvt_set_aside"))


def test_a_learner_stops_at_a_command_from_a_newer_release_and_goes_on_learning(site):
    learner = running(site, page_toml(window="1h")).ready()
    append(site.settings, site.settings.commands, [("junk", b"not a command")])
    assert "done" in site.run("ship", "page", "title=plain", "image=none").stdout
    undo = {"name": "page", "action": {"type": "Ship", "layout": None}, "group": site.settings.group}
    append(
        site.settings, site.settings.commands, [("new", seal("command", 99, {})), ("next", seal("command", 1, undo))]
    )
    until(lambda: learner.metric("mvt_commands_blocked"))
    assert learner.get("/readyz").status_code == 503
    send(site, [impression("a", now())])
    assert counted(site, open=1).shipped == LAYOUT
    for text in (learner.log(), site.run("status").stdout, site.run("reset", "page", "-y", check=False).stderr):
        assert "its format is 99 and this release reads up to 2; upgrade" in text


def test_random_commands_and_records_at_the_limits_leave_a_bystander_committing(site):
    rng, control = random.Random(4), Admin(site.settings)
    slots = {slot: names(rng, 2, 20) for slot in names(rng, MAX_SLOTS, 10)}
    wide = Experiment(name="wide", window="2s", slots=slots)
    context = {"key": names(rng, 998, 75)}
    tall = Experiment(name="tall", window="7d", slots={"slot": names(rng, 99, 75)}, context=context)
    wordy = Experiment(name="wordy", window="90d", grace="90d", slots={"slot": names(rng, 200, MAX_NAME)})
    many = [experiment(name=f"{n}-{'x' * 95}", slots={"slot": names(rng, 2, MAX_NAME)}) for n in range(120)]
    control.apply([experiment(window="1s", grace="30s"), wide, tall, wordy, *many])
    control.apply([experiment(name=each.name, slots={"slot": names(rng, 16, MAX_NAME)}) for each in many])
    learner, sent = site.learner(), 0
    until(lambda: learner.metric("mvt_published_age_seconds", experiment="page"), 180, learner.log)

    def records(page):
        columns = {"layout": page.slots, "context": page.context}
        for _ in range(1000):
            fields = {kind: {key: rng.choice(values) for key, values in own.items()} for kind, own in columns.items()}
            fields["layout"] |= {next(iter(page.slots)): names(rng, 1, MAX_NAME)[0]} if rng.random() < 0.5 else {}
            yield impression(names(rng, 1, 512)[0], now() - rng.randrange(3000), experiment=page.name, **fields)

    def table(page):
        return control.warm_start(
            page.name, write_random_table(site.folder / "t.csv", page, 12_000, rng.randrange(999))
        )

    moves = [
        lambda page: send(site, records(page), [conversion(key, now()) for key in names(rng, 3000, 512)]),
        lambda page: send(site, [rng.randbytes(rng.choice([9, 900_000])) for _ in range(9)], [b"[" * 500_000]),
        lambda page: control.ignore(page.name, now() - rng.randrange(10**5), now() + 1),
        lambda page: control.ship(page.name, {slot: rng.choice(own) for slot, own in page.slots.items()}),
        lambda page: control.reset(page.name),
    ]
    plan = [(table, wide), (table, tall), *((move, rng.choice([wide, tall, wordy])) for move in moves * 2)]
    for move, page in [*plan[:2], *rng.sample(plan[2:], len(plan) - 2)]:
        move(page)
        send(site, [impression(sent := sent + 1, now())])
        until(lambda sent=sent: learner.metric("mvt_impressions_total", experiment="page") == sent, 60, learner.log)
    assert (learner.metric("mvt_set_aside"), learner.metric("mvt_learner_faults_total")) == (0, 0)
    assert learner.get("/readyz").status_code == 200
    assert snapshot_of(site, many[-1].name).revision == 2
