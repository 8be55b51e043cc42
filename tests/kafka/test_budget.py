"""Routine commits are spaced out, and nothing that matters waits for one."""

import time
from contextlib import ExitStack

import numpy as np
import pytest

from stream.control.admin import Admin
from stream.kafka.cluster import reach
from stream.leader import budget
from stream.leader import leader as leader_module
from stream.leader.budget import ByteBudget
from stream.leader.leader import Leader
from tests.support.events import conversion, impression
from tests.support.traffic import now, page_toml, send, snapshot_of

IMAGES = ["none", "product", "people"]
GUARDED = 'control = { title = "plain", image = "none" }\nguardrails = { page_error = { at_most = "+20%" } }'


def commit_times(size, trials_a_second, seconds):
    accounts, times = ByteBudget(), []
    for second in range(seconds):
        if not accounts.all_in_debt(second, {"page": trials_a_second * second}):
            accounts.pay("page", size, second, trials_a_second * second)
            times.append(second)
    return times


def test_a_new_experiment_commits_freely_and_then_in_proportion_to_its_traffic():
    slow, busy = commit_times(60_000, 10, 2_000), commit_times(60_000, 600, 2_000)
    assert slow[:120] == list(range(120))
    assert set(np.diff(slow[140:])) <= {24, 25}  # 60,000 bytes at 1,500 + 10 × 100 a second
    assert busy == list(range(2_000))


def test_free_commits_are_not_fewer_for_an_experiment_that_grows():
    accounts = ByteBudget()
    for second in range(120):
        assert not accounts.all_in_debt(second, {"page": 0})
        accounts.pay("page", 2_000_000 if second else 1_000, second, 0)


def test_one_experiment_that_is_out_of_debt_is_enough_for_a_commit():
    accounts = ByteBudget()
    for _ in range(500):
        accounts.pay("old", 20_000, 0, 0)
    assert accounts.all_in_debt(13, {"old": 0})
    assert not accounts.all_in_debt(14, {"old": 0})
    assert not accounts.all_in_debt(0, {"old": 0, "new": 1})
    assert not accounts.all_in_debt(0, {})


@pytest.fixture
def no_budget(monkeypatch):
    for name in ("_FREE_COMMITS", "_BYTES_A_SECOND", "_BYTES_A_TRIAL"):
        monkeypatch.setattr(budget, name, 0)
    monkeypatch.setattr(leader_module, "COMMIT_SECONDS", 0.05)


def step_until(leader, done):
    deadline = time.monotonic() + 40  # before a heartbeat could bring it
    while not done():
        assert time.monotonic() < deadline
        leader.step()


def test_counts_wait_but_a_withdrawal_and_a_command_do_not_and_a_crash_loses_nothing(site, no_budget):
    site.apply(page_toml(window="7d", more=GUARDED))
    rng, time_ms = np.random.default_rng(0), now()

    def show(numbers):
        return [impression(n, time_ms, layout={"title": "plain", "image": IMAGES[n % 3]}) for n in numbers]

    def read_but_held_back(leader, published, count):
        step_until(leader, lambda: leader.pipeline.counts("page").open == count)
        assert not leader.commit(routine=True)
        assert snapshot_of(site).counts.open == published

    with ExitStack() as stack:
        leader = Leader(reach(site.settings), lambda: False, stack)
        step_until(leader, lambda: leader.publisher.published_ms)
        send(site, show(range(2_990)))
        step_until(leader, lambda: leader.pipeline.counts("page").open == 2_990)
        leader.commit()
        send(site, show(range(2_990, 3_000)))
        read_but_held_back(leader, 2_990, 3_000)

        failed = [n for n in range(3_000) if rng.random() < (0.3 if n % 3 == 2 else 0.05)]
        send(site, (), [conversion(n, time_ms, metric="page_error") for n in failed])
        step_until(leader, lambda: leader.pipeline.experiments["page"].withdrawn)
        assert [each.variant for each in snapshot_of(site).withdrawn] == ["people"]

        send(site, show(range(3_000, 3_010)))
        read_but_held_back(leader, 3_000, 3_010)
        Admin(site.settings).pause("page")
        step_until(leader, lambda: leader.pipeline.experiments["page"].definition.paused and leader.step())
        assert snapshot_of(site).paused

        send(site, show(range(3_010, 3_020)))
        read_but_held_back(leader, 3_010, 3_020)

    with ExitStack() as stack:
        leader = Leader(reach(site.settings), lambda: False, stack)
        step_until(leader, lambda: leader.pipeline.counts("page").open == 3_020)
        leader.commit(last=True)
        counts = snapshot_of(site).counts
        assert (counts.open, counts.duplicate, counts.matched) == (3_020, 0, len(failed))


def test_a_model_that_was_not_stored_catches_up_to_the_same_posterior_and_counters(site, no_budget):
    site.apply(page_toml(window="1s", grace="1s"))

    def settle(leader, numbers):
        shown = [impression(n, now(), layout={"title": "plain", "image": IMAGES[n % 3]}) for n in numbers]
        send(site, shown, [conversion(n, now()) for n in numbers[::6]])
        live = leader.pipeline.experiments["page"]
        step_until(leader, lambda: live.log.rows == numbers.stop)
        leader.commit(last=True)
        return live.counters(), snapshot_of(site).posterior.mean

    with ExitStack() as stack:
        leader = Leader(reach(site.settings), lambda: False, stack)
        step_until(leader, lambda: leader.publisher.published_ms)
        counters, mean = settle(leader, range(30))

    with ExitStack() as stack:
        leader = Leader(reach(site.settings), lambda: False, stack)
        live = leader.pipeline.experiments["page"]
        assert live.training.trainer.position < 30
        assert live.counters() == counters
        step_until(leader, lambda: not live.has_work)
        leader.commit(last=True)
        assert live.counters() == counters
        assert np.array_equal(snapshot_of(site).posterior.mean, mean)
