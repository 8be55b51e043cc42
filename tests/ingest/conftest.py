import json
import tomllib

import pytest

from stream.ingest.file import SourcesFile
from stream.ingest.formats import Formats
from stream.ingest.router import Router
from tests.support.registry import MockRegistry
from tests.support.shop_events import record


@pytest.fixture
def registry():
    registry = MockRegistry()
    yield registry
    registry.close()


@pytest.fixture
def rules():
    """From a sources file to a function that gives a record's events, and a (reason, detail) for each dead letter."""

    def rules(toml, registry=None, since_ms=0):
        (own,) = SourcesFile.from_dict(tomllib.loads(toml)).rules.values()
        router = Router(own, Formats({"url": registry.url} if registry else {}), since_ms)

        def route(value, **more):
            results = [outcome.result for outcome in router.route(record(value, **more))]
            return [json.loads(r) if isinstance(r, bytes) else r and (r.reason, str(r)) for r in results]

        return route

    return rules
