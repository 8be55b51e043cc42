import gc
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import kernels
from tests.support.broker import Broker, missing_tools
from tests.support.processes import Site

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
gc.set_threshold(50_000)  # as the command does


SLOWEST_FILES = [
    "kafka/test_faults.py",
    "kafka/test_cluster.py",
    "console/test_browser.py",
    "demo/test_demo.py",
    "kafka/test_commands.py",
    "kafka/test_isolation.py",
    "deploy/test_stack.py",
    "report/test_commands.py",
    "kafka/test_security.py",
    "project/test_docs.py",
    "worker/test_worker.py",
]

# `--quick` leaves out these folders, files and tests, and every test that needs Kafka.
NOT_QUICK = [
    "analysis/test_calibration.py",
    "analysis/test_ratio_tests.py",
    "client",
    "console/test_browser.py",
    "decide/test_policy.py::test_a_well_sealed_snapshot",
    "decide/test_propensity.py",
    "demo",
    "deploy",
    "events/test_bad_records.py",
    "events/test_reader.py::test_every_record_ends",
    "health/test_live.py",
    "join/test_join.py::test_memory_follows",
    "join/test_join_reference.py",
    "join/test_metrics.py",
    "join/test_outsiders.py",
    "kafka",
    "learn/test_learner.py::test_five_thousand_reloads",
    "learn/test_outages.py",
    "learn/test_reacting.py",
    "model/test_adaptive.py",
    "model/test_pieces.py",
    "model/test_signals.py",
    "model/test_value.py",
    "report/test_commands.py",
    "simulate",
    "worker",
]
TESTS = Path(__file__).parent


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Leave out the slow tests, and those that need Kafka.")


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session):
    """Prepares what xdist's processes share, before they start."""
    config = session.config
    if hasattr(config, "workerinput"):
        return
    kernels.copy_into(TESTS.parent / "stream")
    in_parallel = config.getoption("numprocesses", None) and not config.getoption("quick")
    if in_parallel and not os.environ.get("MVT_TEST_KAFKA") and not missing_tools():
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        broker = Broker(folder.name)
        config.add_cleanup(broker.stop)
        os.environ["MVT_TEST_KAFKA"] = broker.start().address


def pytest_ignore_collect(collection_path, config):
    return (config.getoption("quick") and any(collection_path == TESTS / name for name in NOT_QUICK)) or None


def pytest_collection_modifyitems(config, items):
    """The slowest files go first, so that the run does not end with one process waiting on Kafka and the rest idle."""
    if config.getoption("quick"):
        slow = tuple(f"tests/{name}" for name in NOT_QUICK if "::" in name)
        items[:] = [item for item in items if "java" not in item.fixturenames and not item.nodeid.startswith(slow)]
    rank = {f"tests/{name}": index for index, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: rank.get(item.nodeid.partition("::")[0], len(rank)))


def pytest_collection_finish():
    gc.freeze()  # or each full collection goes through all that the tests import


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"a skip fails the run under CI=true: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def java():
    if missing_tools():
        pytest.skip(f"Apache Kafka needs Java 17 and Maven; missing: {', '.join(missing_tools())}")


@pytest.fixture(scope="session")
def kafka_address(java, tmp_path_factory):
    """A broker that tests share and must leave running. MVT_TEST_KAFKA names one that is already up."""
    if address := os.environ.get("MVT_TEST_KAFKA"):
        yield address
        return
    broker = Broker(tmp_path_factory.mktemp("kafka")).start()
    yield broker.address
    broker.stop()


@pytest.fixture
def site(kafka_address, tmp_path):
    site = Site(kafka_address, tmp_path)
    yield site
    site.close()


@pytest.fixture
def own_broker(java, tmp_path):
    """A broker that the test may stop."""
    broker = Broker(tmp_path / "kafka").start()
    yield broker
    broker.stop()


@pytest.fixture
def fragile_site(own_broker, tmp_path):
    site = Site(own_broker.address, tmp_path)
    yield site
    site.close()
