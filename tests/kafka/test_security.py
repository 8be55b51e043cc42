"""Every command over TLS with SASL/SCRAM, and a login with tokens."""

import os
import secrets
import subprocess

import httpx
import pytest

from tests.support.broker import Broker, free_port
from tests.support.processes import Site, until
from tests.support.traffic import page_toml

PASSWORD = secrets.token_hex(12)
TOKENS = """
import base64, json, os, time

def token(subject):
    now = time.time()
    with open(os.path.join(os.path.dirname(__file__), f"calls-{os.getpid()}"), "a") as calls:
        calls.write("x")
    parts = [{"alg": "none"}, {"sub": subject, "iat": now - 1, "exp": now + 6}]
    encoded = [base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") for part in parts]
    return ".".join(encoded) + ".", now + 6

def forged(subject):
    return "not.a.token", time.time() + 600

def broken(subject):
    raise OSError("no credentials were found")
"""


@pytest.fixture(scope="module")
def secure_broker(java, tmp_path_factory):
    """Its address, and the file of its certificate."""
    tmp_path = tmp_path_factory.mktemp("secure")
    store, certificate, port = tmp_path / "broker.p12", tmp_path / "ca.pem", free_port()
    keytool = ["keytool", "-keystore", store, "-storepass", PASSWORD, "-alias", "broker"]
    names = ["-dname", "CN=localhost", "-ext", "SAN=ip:127.0.0.1"]
    subprocess.run([*keytool, "-genkeypair", "-keyalg", "EC", *names], check=True, capture_output=True)
    subprocess.run([*keytool, "-exportcert", "-rfc", "-file", certificate], check=True, capture_output=True)
    broker = Broker(tmp_path / "kafka")
    broker.config["listeners"] += f",SECURE://127.0.0.1:{port}"
    broker.config["listener.security.protocol.map"] += ",SECURE:SASL_SSL"
    broker.config |= {
        "sasl.enabled.mechanisms": "SCRAM-SHA-512,OAUTHBEARER",
        # Kafka's own validator for tests, which checks a token's subject and expiry and needs no signature.
        "listener.name.secure.oauthbearer.sasl.jaas.config": (
            "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required "
            'unsecuredLoginStringClaim_sub="broker";'
        ),
        "listener.name.secure.oauthbearer.connections.max.reauth.ms": 60_000,
        "listener.name.secure.scram-sha-512.sasl.jaas.config": (
            "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        ),
        "ssl.keystore.location": store,
        "ssl.keystore.password": PASSWORD,
    }
    broker.start(["--add-scram", f"SCRAM-SHA-512=[name=mvt,password={PASSWORD}]"])
    yield f"127.0.0.1:{port}", certificate
    broker.stop()


@pytest.fixture
def secure_site(secure_broker, tmp_path):
    address, certificate = secure_broker
    site = Site(address, tmp_path)
    (tmp_path / "kafka.properties").write_text(
        "# As a user would write it\nsecurity.protocol = SASL_SSL\nsasl.mechanism=SCRAM-SHA-512\n"
        f"sasl.username=mvt\nsasl.password={PASSWORD}\nssl.ca.location={certificate}\n"
    )
    site.variables["MVT_KAFKA_CONFIG"] = str(tmp_path / "kafka.properties")
    yield site
    site.close()


def test_every_command_works_and_no_secret_or_visitor_is_shown(secure_site):
    site, visitor = secure_site, "visitor-4f9a"
    site.apply(page_toml(grace="3s"))
    learner, worker = site.learner(), site.worker().ready()
    request = {"experiment": "page", "visitor": visitor, "record": True}
    until(lambda: httpx.post(f"{worker.url}/v1/decide", json=request).json().get("recorded"), 120, learner.log)
    until(lambda: learner.metric("mvt_outcomes_total"), 60, learner.log)
    table = site.folder / "past.csv"
    table.write_text("title,image,impressions,conversions\nplain,none,100,5\n")
    commands = ["status page", f"import page {table}", "export page", "report page", "dead-letters"]
    commands += ["ship page title=plain image=none", "reset page -y", "delete page -y"]
    results = [site.run(*command.split()) for command in commands]
    assert "done" in results[-1].stdout

    good = (site.folder / "kafka.properties").read_text()
    for bad, cause in (
        (good.replace(PASSWORD, f"{PASSWORD}x"), "authentication"),
        (good.replace("ssl.ca.location", "#"), "certificate"),
        (good.replace("sasl.password=", "sasl.password "), "line 5"),
        (good.replace("sasl.password", "sasl.pasword"), "sasl.pasword"),
        (good + "isolation.level=read_uncommitted", "remove isolation.level"),
    ):
        (site.folder / "bad.properties").write_text(bad)
        results.append(site.run("status", "--kafka-config", site.folder / "bad.properties", check=False))
        assert results[-1].returncode
        assert cause in results[-1].stderr.lower()

    shown = [done.stdout + done.stderr for done in results]
    shown += [service.log() + service.get("/metrics").text for service in (learner, worker)]
    assert not [text for text in shown if PASSWORD in text or visitor in text]


def test_a_token_function_logs_in_and_is_called_again_as_tokens_expire(secure_site, secure_broker):
    site = secure_site
    (site.folder / "login.py").write_text(TOKENS)
    site.variables["PYTHONPATH"] = os.pathsep.join(
        [str(site.folder), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    )

    def use(function):
        (site.folder / "kafka.properties").write_text(
            f"security.protocol=SASL_SSL\nssl.ca.location={secure_broker[1]}\nsasl.mechanism=OAUTHBEARER\n"
            f"sasl.oauthbearer.config=shop\noauth_cb={function}\n"
        )

    use("login:token")
    site.apply(page_toml(grace="3s"))
    learner, worker = site.learner(), site.worker().ready()  # the learner takes longer to start than a token lasts
    request = {"experiment": "page", "visitor": "v", "record": True}
    until(lambda: httpx.post(f"{worker.url}/v1/decide", json=request).json().get("recorded"), 120, learner.log)
    until(lambda: learner.metric("mvt_outcomes_total"), 60, learner.log)
    assert len((site.folder / f"calls-{worker.process.pid}").read_text()) > 6

    for function, status, cause in (
        ("login:forged", 1, "authentication"),
        ("login:broken", 2, "no credentials were found"),
        ("login:absent", 2, "write module:function"),
    ):
        use(function)
        done = site.run("status", check=False)
        assert (done.returncode, len(done.stderr.splitlines())) == (status, 1), done.stderr
        assert cause in done.stderr
