"""The first release runs on Kafka, is stopped with windows open and commands queued, and today's code goes on."""

import io
import random
import subprocess
import tarfile
import uuid
from pathlib import Path

import httpx
import pytest

from stream import Admin, Experiment, InputError, Learner, read_table
from stream.control.read import read_summed
from stream.kafka.log import latest
from tests.support.broker import CACHE
from tests.support.events import LAYOUT, SLOTS, conversion, impression
from tests.support.processes import Site, until
from tests.support.traffic import counted, leading, now, page_toml, send, snapshot_of

FIRST_RELEASE = "5782f1a"


@pytest.fixture
def old_site(site):
    """The same installation, with the first release's commands. Its folder is kept, and its kernels with it."""
    folder = CACHE / f"release-{FIRST_RELEASE}"
    if not (folder / "stream" / "tallies.py").exists():
        root = Path(__file__).parents[2]
        archive = subprocess.run(["git", "-C", root, "archive", FIRST_RELEASE, "stream"], capture_output=True)
        if archive.returncode:
            pytest.skip(f"needs the commit {FIRST_RELEASE}, which this checkout lacks")
        tarfile.open(fileobj=io.BytesIO(archive.stdout)).extractall(folder, filter="data")  # noqa: SIM115
    (site.folder / "old").mkdir()
    old = Site(site.settings.bootstrap_servers, site.folder / "old")
    old.settings, old.variables = site.settings, site.variables | {"PYTHONPATH": str(folder), "PYTHONSAFEPATH": "1"}
    yield old
    old.close()


def test_everything_that_the_first_release_stored_goes_on(site, old_site):
    rng, start, shown, orders = random.Random(0), now() - 4 * 3_600_000, [], []
    for n in range(20_000):
        layout, time = {slot: rng.choice(names) for slot, names in SLOTS.items()}, start + n * 500
        shown.append(impression(n, time, layout=layout, visitor=n, arm="bandit"))
        orders += [conversion(n, time + 900)] * (rng.random() < 0.05 + 0.03 * (layout["image"] == "people"))
    tables = [site.folder / name for name in ("first.csv", "second.csv")]
    for number, table in enumerate(tables):
        table.write_text(f"title,image,impressions,conversions\nplain,none,1000,{50 + number}\nurgent,people,900,70\n")
    old_site.apply(page_toml(window="5s", grace="1s"), "--partitions", 1)
    page = Experiment.load(old_site.folder / "experiment.toml")
    old_site.apply(page_toml(window="1h", name="slow"))
    old_site.run("import", "page", tables[0])
    send(site, shown, orders)
    learner, worker = old_site.learner(), old_site.worker()
    upper = str(uuid.UUID(int=rng.getrandbits(128))).upper()
    send(site, [impression(key, now(), experiment="slow") for key in ("a", "b", upper)], [conversion("a", now())])
    counted(old_site, converted=len(orders), open=0)
    counted(old_site, "slow", open=3, open_converted=1)

    # Today's commands work with the old learner, or say that they cannot.
    assert snapshot_of(site).trials is None
    assert site.json("report", "page")["impressions"] == 21_900
    assert "done" in site.run("ship", "slow", "title=plain", "image=none").stdout
    with pytest.raises(InputError, match="upgrade it first"):
        Admin(site.settings).ignore("page", start, start + 1)

    learner.process.terminate()
    assert learner.process.wait(30) == 0
    assert "queued" in old_site.run("import", "page", tables[1]).stdout
    send(site, [impression("a", now(), experiment="slow")], [conversion(key, now()) for key in ("b", upper)])
    leading(site.learner())
    assert counted(site, "slow", open=3, open_converted=3, duplicate=1).shipped == LAYOUT
    until(lambda: (snapshot := snapshot_of(site)).counts.imported == 3800 and snapshot.summary.relearned is None)

    unbroken = Learner(page)
    unbroken.warm_start(read_table(tables[0], unbroken.catalog))
    unbroken.snapshot()
    unbroken.add(shown, orders)
    unbroken.advance(now())
    unbroken.warm_start(read_table(tables[1], unbroken.catalog))
    snapshot = counted(site, converted=len(orders), unconverted=20_000 - len(orders))
    # The first release took its steps under other priors, so the weights differ a little. The information does not.
    expected = unbroken.snapshot()
    assert snapshot.probability(LAYOUT) == pytest.approx(expected.probability(LAYOUT), rel=0.03)
    assert snapshot.posterior.factor[0, 0] == pytest.approx(expected.posterior.factor[0, 0], rel=0.01)
    stored = read_summed(site.settings, snapshot)
    assert (stored.impressions.sum(), len(set(stored.time_ms[stored.time_ms <= 0]))) == (23_800, 2)
    assert "unchanged" in site.run("import", "page", tables[0]).stdout
    assert not [key for key in latest(site.settings, site.settings.checkpoints) if key.startswith("study/")]

    # The hours that it tallied can be ignored, and the old worker serves what today's learner publishes.
    hour = (start // 3_600_000 + 1) * 3_600_000
    assert Admin(site.settings).ignore("page", hour, hour + 3_600_000).state == "done"
    sequence = counted(site, ignored=7200).sequence
    decide = {"url": f"{worker.ready().url}/v1/decide", "json": {"experiment": "page"}}
    until(lambda: httpx.post(**decide).json()["snapshot"] >= sequence)
    assert worker.metric("mvt_snapshots_skipped_total") == 0

    site.close()
    refused = old_site.run("learn", "--metrics-port", 0, check=False)
    assert (refused.returncode, "upgrade" in refused.stderr) == (2, True)
