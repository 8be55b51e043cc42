"""The record of trials on Apache Kafka: storing it, reading it, and changing the past."""

import csv
import io
import random

import numpy as np
import pyarrow.parquet
import pytest

from stream import Admin, Experiment, Learner
from stream.control.read import read_trials
from stream.experiment.spans import format_time
from stream.kafka import topics
from stream.kafka.addressed import Fetcher, MissingRecord, append
from stream.kafka.cluster import reach
from stream.kafka.log import Log, latest
from stream.kafka.writer import Writer
from stream.leader import trial_store
from stream.records.checkpoint import ExperimentState, checkpoint_record, read_checkpoint
from stream.records.pages import Page
from stream.records.trials import Trials
from tests.support.events import SLOTS, T0, conversion, experiment, impression
from tests.support.group import Group
from tests.support.processes import until
from tests.support.traffic import admin, counted, now, page_toml, running, send, snapshot_of


def numbered(first, count, columns=2):
    ones = np.ones(count, np.int64)
    return Trials(T0 + first + np.arange(count), ones, np.ones((count, columns), np.uint16), ones, ones * 0)


def test_any_mix_of_pages_reads_back_in_order_from_any_point_and_is_deleted_whole(site, monkeypatch):
    for name, value in (("SEALED_ROWS", 60), ("MERGED_PAGES", 3), ("DIRECTORY_SIZE", 3)):
        monkeypatch.setattr(trial_store, name, value)
    topics.prepare(reach(site.settings))
    rng, writer = random.Random(0), Writer(site.settings, lambda: False)
    with Fetcher(site.settings, site.settings.trials) as fetcher:
        store = trial_store.TrialStore(fetcher, site.settings.trials)
        states = [Group(experiment(name=name)).state_of(name) for name in ("one", "two")]
        logs = list(map(store.open, states))
        for commit in range(90):
            for log in rng.choices(logs, k=3):
                count, table = rng.choice([0, 1, 1, 2, 5, 5, 70]), "table" * (rng.random() < 0.05)
                log.append(Page(numbered(log.rows, count), (2, 3), table))
            if commit % 9 == 0:
                position = rng.randint(0, logs[0].rows)
                times = [time for page in logs[0].pages(position) for time in page.trials.time_ms - T0]
                assert times == list(range(position, logs[0].rows))
            writer.begin()
            store.write(writer, logs)
            for log in logs:
                store.delete_later(log.take_superseded())
            store.write_deletions(writer)
            writer.commit()
            if commit % 25 == 24:
                states = [read_checkpoint(checkpoint_record(state), ExperimentState) for state in states]
                logs = list(map(store.open, states))
        assert max(address.depth for address in logs[0].index().sealed) >= 2
        assert len(logs[0].index().sealed) <= 10
        keys = [key for log in logs for key in log.all_keys()]
        assert sorted(keys) == sorted(latest(site.settings, site.settings.trials))


def test_a_record_is_fetched_only_if_it_is_the_one_that_was_written(site):
    topics.prepare(reach(site.settings))
    with Fetcher(site.settings, site.settings.trials) as fetcher:
        for number in range(3):  # each is written after the fetcher has reached the end
            (offset,) = append(site.settings, site.settings.trials, [(f"key{number}", b"value")])
            assert fetcher.fetch(offset, f"key{number}") == b"value"
        for offset, key in ((99, "key3"), (1, "key0")):
            with pytest.raises(MissingRecord):
                fetcher.fetch(offset, key)


def test_a_bad_hour_is_taken_out_and_put_back_through_a_restart(site, monkeypatch):
    start, rng, shown, orders = now() - 6 * 3_600_000, random.Random(0), [], []
    bad = start + 3_600_000, start + 7_200_000
    for n in range(30_000):
        layout, time = {slot: rng.choice(names) for slot, names in SLOTS.items()}, start + n * 600
        arm = rng.choice(["bandit", "holdout"])
        shown.append((time, impression(n, time, layout=layout, visitor=f"visitor-{n}", arm=arm, snapshot=n // 500)))
        broken = bad[0] <= time < bad[1] and layout["image"] == "none"
        orders += [(time, conversion(n, time + 900))] * (
            rng.random() < (0.6 if broken else 0.03 * len(layout["image"]) / 4)
        )
    site.apply(page_toml(window="5s"), "--partitions", 1)
    site.apply(page_toml(window="1h", name="other"))
    send(site, [record for _, record in shown], [record for _, record in orders])
    learner = site.learner()
    before = counted(site, converted=len(orders), open=0)
    images = [each for each in site.json("report", "page")["variants"] if each["slot"] == "image"]
    assert max(images, key=lambda each: each["conversions"])["variant"] == "none"

    def without(span):
        clean = Learner(Experiment.from_dict({"name": "page", "window": "5s", "grace": "1s", "slots": SLOTS}))
        clean.add(*([record for time, record in events if not span[0] <= time < span[1]] for events in (shown, orders)))
        clean.advance(now())
        return clean.snapshot().posterior.mean

    send(site, [impression("open", now(), experiment="other")])
    span = ["--from", format_time(bad[0]), "--to", bad[1]]
    assert site.run("ignore", "page", *span, "--reason", "logged twice").stdout.startswith("page: done")
    assert np.array_equal(snapshot_of(site).posterior.mean, without(bad))
    status, report = site.json("status", "page"), site.json("report", "page")
    assert (status["ignored"], status["ignored_spans"][0]["to"]) == (6000, format_time(bad[1]))
    assert (report["impressions"], report["best"]["image"]) == (24_000, "product")
    assert sum(report["holdout"][f"{arm}_impressions"] for arm in ("bandit", "holdout")) == 24_000

    rows = list(csv.DictReader(io.StringIO(site.run("export", "page", "--trials").stdout)))
    site.run("export", "page", "--trials", "--out", site.folder / "trials.parquet")
    table = pyarrow.parquet.read_table(site.folder / "trials.parquet")
    assert (len(rows), table.num_rows, table["snapshot"][-1].as_py()) == (24_000, 24_000, 59)
    stored = b"".join(latest(site.settings, site.settings.trials).values())
    assert len(stored) < 24 * 30_000
    assert b"visitor-" not in stored

    learner.kill()
    assert Admin(site.settings).ignore("page", *bad, undo=True).state == "queued"
    site.learner()
    until(lambda: snapshot_of(site).summary.relearned is None and not snapshot_of(site).counts.ignored)
    assert np.array_equal(snapshot_of(site).posterior.mean, before.posterior.mean)
    counted(site, "other", open=1)
    history = site.json("history", "page")["history"]
    assert [(event["what"].split()[0], event["reason"]) for event in history if event["by"] != "learner"] == [
        ("start", ""),
        ("ignore", "logged twice"),
        ("stop", ""),
    ]

    fetched, fetch = [], Fetcher.fetch
    monkeypatch.setattr(Fetcher, "fetch", lambda self, offset, key: fetched.append(key) or fetch(self, offset, key))
    assert list(read_trials(site.settings, snapshot_of(site, "other"))) == fetched == []


def test_an_outage_shows_in_status_and_history(site):
    start = now() - 3_600_000
    site.apply(page_toml(window="5s"), "--partitions", 1)
    orders = [conversion(n, start + 100 * n) for n in range(0, 9000, 10) if not 3000 < n < 6000]
    send(site, [impression(n, start + 100 * n) for n in range(9000)], orders)
    site.learner()
    counted(site, converted=len(orders), unknown=2999)
    for command in ("status", "history"):
        assert "are unknown: conversions stopped" in site.run(command, "page").stdout


def test_imports_stay_out_of_the_commands_topic_and_a_deleted_trials_topic_is_an_error(site):
    learner, table = running(site), site.folder / "past.csv"
    rows = (f"{format_time(T0 - 3_600_000 * (n + 9000))},plain,none,100,{n % 7}\n" for n in range(20_000))
    table.write_text("period,title,image,impressions,conversions\n" + "".join(rows))
    assert "done" in site.run("import", "page", table).stdout
    with Log(site.settings, site.settings.commands) as commands:
        assert sum(len(record.value()) for record in commands.to_end()) < 2000
    learner.kill()
    client = admin(site)
    client.delete_topics([site.settings.trials])[site.settings.trials].result()
    for command in (["export"], ["export", "--trials", "--out", site.folder / "out.csv"], ["report"]):
        done = site.run(*command, "page", check=False)
        assert (done.returncode, done.stdout) == (2, "")
        assert f"{site.settings.trials} does not exist" in done.stderr
    assert not list(site.folder.glob("out.*"))
