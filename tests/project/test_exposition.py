import socket

import httpx
import pytest
from prometheus_client import CollectorRegistry

from stream.exposition import serve
from tests.support.broker import free_port


def test_metrics_and_readiness_are_served_on_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    serve(CollectorRegistry(), lambda: "starting", "::1", [port := free_port()])
    with httpx.Client(base_url=f"http://[::1]:{port}", trust_env=False) as client:
        assert [client.get(path).status_code for path in ("/metrics", "/healthz", "/readyz")] == [200, 200, 503]
