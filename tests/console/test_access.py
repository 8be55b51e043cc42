"""Who gets in, and what pages say without Kafka. The console runs in this process, on librdkafka's mock broker."""

import asyncio
import html
import re
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import pytest

from stream.cli.console import console
from stream.console.access import COOKIE, SESSION_SECONDS, Access
from stream.console.editor import file_of
from stream.console.forms import MAX_BODY_BYTES
from stream.console.server import running
from stream.control.admin import Admin
from stream.errors import InputError
from stream.kafka.embedded import embedded_broker, embedded_settings
from stream.kafka.settings import Settings
from tests.support.broker import free_port
from tests.support.processes import until
from tests.support.serving import LAYOUT, checkout

KEY = "a-key-of-sixteen-or-more"
HERE = "http://localhost:8090"
OWN = {"origin": HERE, "sec-fetch-site": "same-origin"}
BEARER = {"authorization": f"Bearer {KEY}"}
PAUSE = "/experiments/checkout/do/pause"


@contextmanager
def opened(settings, key=None, read_only=False):
    """Gives a function that makes one request."""

    async def request(method, path, **options):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=HERE) as client:
            return await client.request(method, path, **options)

    with running(settings, Access("127.0.0.1", key, read_only=read_only)) as app:
        yield lambda method, path, **options: asyncio.run(request(method, path, **options))


def listed(ask):
    return ask("GET", "/api/experiments", headers=BEARER).json()


@pytest.fixture(scope="module")
def settings():
    with embedded_broker() as settings:
        Admin(settings).apply([checkout(control=LAYOUT)])
        yield settings


@pytest.fixture(scope="module")
def local(settings):
    with opened(settings) as ask:
        until(lambda: listed(ask)["experiments"])
        yield ask


@pytest.fixture(scope="module")
def locked(settings):
    with opened(settings, KEY) as ask:
        until(lambda: listed(ask)["experiments"])
        yield ask


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"origin": "null"},
        {"origin": "http://other.test"},
        {"origin": "http://localhost:8091"},
        {"origin": HERE, "sec-fetch-site": "cross-site"},
        {"origin": "http://localhost:8091", "sec-fetch-site": "same-site"},
        {"origin": "http://other.test:8090", "host": "other.test:8090", "sec-fetch-site": "same-origin"},
    ],
    ids=str,
)
def test_a_form_from_elsewhere_changes_nothing(local, settings, headers):
    assert local("POST", PAUSE, headers=headers, data={"step": "confirm"}).status_code == 403
    assert Admin(settings).standing("checkout").state == "running"


def test_another_site_may_link_to_a_page_and_no_more(local):
    def status(**headers):
        return local(
            "GET", "/api/experiments", headers={k.replace("_", "-"): v for k, v in headers.items()}
        ).status_code

    assert status(sec_fetch_site="cross-site", sec_fetch_dest="document") == 200
    assert [status(sec_fetch_site="cross-site", sec_fetch_dest=dest) for dest in ("script", "iframe", "empty")] == [
        403
    ] * 3
    rebound = local("GET", "/", headers={"host": "other.test:8090"})
    assert rebound.status_code == 403 and "checkout" not in rebound.text
    for response in (rebound, local("GET", "/"), local("GET", "/nothing"), local("GET", "/static/console.js")):
        policy = response.headers["content-security-policy"]
        assert "frame-ancestors 'none'" in policy and "unsafe" not in policy


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (PAUSE, b"reason=" + b"x" * MAX_BODY_BYTES, 413),
        (PAUSE, b"a=1&" * 2_000, 400),
        (PAUSE, b"reason=\xff", 400),
        (PAUSE, b"reason=" + b"x" * 501, 422),
        ("/experiments/checkout/do/share", b"share=50", 409),
        ("/experiments/checkout/do/withdraw", b"choice=[1]", 422),
        ("/experiments/checkout/do/ship", b"step=confirm&what=plan&plan=[3]", 422),
        ("/experiments/checkout/do/ignore", b"step=confirm&from=soon&to=later", 422),
        ("/experiments/checkout/do/delete", b"confirm=check", 422),
        ("/experiments/checkout/do/other", b"", 404),
        ("/experiments/chekout/do/pause", b"", 404),
        ("/new", b"step=remove+slots+x", 200),
        ("/new", b"mode=file&toml=" + b"a=[" * 5_000, 422),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_forms_are_refused_and_change_nothing(local, settings, path, body, status):
    before = Admin(settings).history("checkout")
    assert local("POST", path, headers=OWN, content=body).status_code == status
    assert Admin(settings).history("checkout") == before


def test_with_a_key_nothing_is_shown_until_it_is_given(locked):
    for path in ("/", "/experiments/checkout/setup", "/api/experiments", "/experiments/checkout/edit"):
        for headers in ({}, {"authorization": "Bearer other"}, {"cookie": f"{COOKIE}=99999999999.QQ.00"}):
            response = locked("GET", path, headers=headers)
            assert response.status_code == 401 and "urgent" not in response.text and "Connected" not in response.text
        assert locked("GET", path, headers=BEARER | {"host": "console.shop.test"}).status_code == 200
    assert locked("POST", PAUSE, headers=OWN).status_code == 401
    assert locked("GET", "/healthz").status_code == 200


def test_signing_in_gives_a_session_that_names_who_acts_and_ends(locked, settings, monkeypatch):
    def sign_in(headers=OWN, **fields):
        return locked("POST", "/sign-in", headers=headers, data={"name": "opérateur", "key": KEY} | fields)

    refused = [sign_in(key="wrong"), sign_in(name=" "), sign_in({"origin": "http://other.test"})]
    assert [each.status_code for each in refused] == [401, 401, 403] and not any(each.cookies for each in refused)
    assert KEY not in refused[1].text
    assert [sign_in(next=to).headers["location"] for to in ("//other.test", "/\\x")] == ["/other.test", "/%5Cx"]
    cookie = sign_in({"origin": "https://localhost:8090"}).headers["set-cookie"]
    assert all(flag in cookie for flag in ("HttpOnly", "Secure", "SameSite=lax"))
    session, version = OWN | {"cookie": cookie.partition(";")[0]}, listed(locked)["experiments"][0]["version"]
    sent = locked("POST", "/experiments/checkout/do/share", headers=session, data={"share": "40", "version": version})
    assert sent.status_code == 303 and Admin(settings).history("checkout")[-1].by == "opérateur (console)"
    later = time.time() + SESSION_SECONDS + 1
    monkeypatch.setattr("stream.console.access.time.time", lambda: later)
    assert locked("GET", "/", headers=session).status_code == 401


def test_an_experiment_of_another_group_can_be_edited(local, settings):
    Admin(settings.in_group("other")).apply([checkout(name="theirs")])
    version = until(lambda: local("GET", "/api/experiments/theirs").json().get("version"))
    form = {
        "mode": "file",
        "toml": file_of(checkout(name="theirs", window="3h")),
        "version": version,
        "step": "confirm",
    }
    assert local("POST", "/experiments/theirs/edit", headers=OWN, data=form).status_code == 303
    edited = Admin(settings).definition("theirs")
    assert (edited.group, edited.experiment.window) == ("other", "3h")


def test_read_only_has_no_controls_and_refuses_them(settings):
    with opened(settings, read_only=True) as ask:
        until(lambda: listed(ask)["experiments"])
        for path in ("/", "/experiments/checkout", "/experiments/checkout/setup"):
            text = ask("GET", path).text
            assert "Read-only" in text and not any(link in text for link in ("/do/", "/edit", "/new"))
        for path in (PAUSE, "/experiments/checkout/edit", "/new"):
            assert ask("POST", path, headers=OWN, data={"step": "confirm"}).status_code == 403
    assert Admin(settings).standing("checkout").state == "running"


@pytest.mark.parametrize(
    ("host", "variables", "said"),
    [
        ("0.0.0.0", {}, "set MVT_CONSOLE_KEY"),
        ("127.0.0.1", {"MVT_CONSOLE_KEY": "short"}, "at least 16"),
        ("127.0.0.1", {"MVT_CONSOLE_KEY": KEY, "MVT_API_KEY": KEY}, "not be the workers'"),
    ],
)
def test_it_refuses_to_start_unsafely(host, variables, said, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=said):
        console.__wrapped__(Settings(f"127.0.0.1:{free_port()}"), host, 0)


def test_a_long_list_comes_in_pages_that_keep_the_search():
    def names(text):
        return re.findall(r'<tr id="row-(.*?)"', text)

    def follow(link, text):
        return ask("GET", html.unescape(re.search(f'id="{link}" href="(.*?)"', text)[1])).text

    every = [f"page{number:03}" for number in range(60)]
    with embedded_broker() as settings, opened(settings) as ask:
        Admin(settings).apply([checkout(name=name) for name in ["other", *every]])
        until(lambda: len(listed(ask)["experiments"]) == 61)
        first = ask("GET", "/?q=page").text
        second = follow("next", first)
        assert (names(first), names(second), names(follow("previous", second))) == (every[:50], every[50:], every[:50])
        assert "51 to 60 of 60" in second and 'id="next"' not in second and 'id="previous"' not in first
        assert names(ask("GET", "/?q=other&page=7").text) == ["other"]


def test_pages_say_that_kafka_is_away_at_the_start():
    with opened(Settings(f"127.0.0.1:{free_port()}")) as ask:
        assert "Waiting for Kafka" in ask("GET", "/").text
        until(lambda: "Cannot read from Kafka" in ask("GET", "/").text)
        assert not listed(ask)["kafka"]["connected"] and ask("GET", "/experiments/checkout").status_code == 503
        form = {"mode": "file", "toml": 'name = "kept"\nwindow = "1m"\n[slots]\na = ["b"]'}
        refused = ask("POST", "/new", headers=OWN, data=form)
        assert refused.status_code == 503 and "kept" in refused.text


def test_pages_keep_what_they_knew_when_kafka_goes_away():
    code = "from stream.kafka.embedded import embedded_broker as b\nwith b() as s: input(s.bootstrap_servers + '\\n')"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as broker:
        settings = embedded_settings(broker.stdout.readline().decode().strip())
        Admin(settings).apply([checkout()])
        with opened(settings) as ask:
            until(lambda: listed(ask)["experiments"])
            broker.kill()
            until(lambda: not listed(ask)["kafka"]["connected"])
            text = ask("GET", "/experiments/checkout/setup").text
            assert "This is how things stood at" in text and "urgent" in text
