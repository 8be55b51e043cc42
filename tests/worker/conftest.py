import pytest

from stream.records.secret import Secret
from tests.support.processes import Site
from tests.support.serving import Topics, checkout, http
from tests.support.snapshots import snapshot_of

SECRET = Secret(b"a test's secret")


@pytest.fixture(scope="session")
def shared_site(kafka_address, tmp_path_factory):
    """One worker, with no key, for the tests that only ask it things."""
    site = Site(kafka_address, tmp_path_factory.mktemp("serve"))
    site.snapshot = snapshot_of(checkout(holdout={"share": 0.2}), sequence=3, secret=SECRET)
    cart = snapshot_of(
        checkout(name="cart", slots={"image": ["big", "small"]}, forbid=[], attribution="visitor"), secret=SECRET
    )
    site.topics = Topics(site.settings).create().publish(site.snapshot, cart)
    try:
        site.service = site.worker().ready()
        yield site
    finally:
        site.close()


@pytest.fixture
def web(shared_site):
    with http(shared_site.service) as web:
        yield web
