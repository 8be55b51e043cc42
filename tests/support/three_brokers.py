"""A cluster as people have one: three brokers with Kafka's default timeouts, logins, ACLs and a topic policy."""

import secrets
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from confluent_kafka.admin import AdminClient

from tests.support.broker import Broker, classpath, free_port
from tests.support.processes import until

USERS = ("learner", "worker", "operator", "ingest", "creator")


class ThreeBrokers:
    """Whoever connects to `address` may do anything. At `login_address`, each of USERS may do what ACLs allow."""

    def __init__(self, folder):
        self.folder, self.password = Path(folder), secrets.token_hex(12)
        self.brokers = {id: Broker(self.folder / f"broker-{id}", classes=self.folder) for id in (1, 2, 3)}
        voters = ",".join(f"{id}@{broker.controller}" for id, broker in self.brokers.items())
        logins = {id: f"127.0.0.1:{free_port()}" for id in self.brokers}
        self.address = ",".join(broker.address for broker in self.brokers.values())
        self.login_address = ",".join(logins.values())
        passwords = " ".join(f'user_{user}="{self.password}"' for user in USERS)
        for id, broker in self.brokers.items():
            del broker.config["broker.session.timeout.ms"], broker.config["broker.heartbeat.interval.ms"]
            broker.config["listeners"] += f",LOGIN://{logins[id]}"
            broker.config["listener.security.protocol.map"] += ",LOGIN:SASL_PLAINTEXT"
            broker.config |= {
                "node.id": id,
                "controller.quorum.voters": voters,
                "auto.create.topics.enable": "true",  # Kafka's default, which must never make one of our topics
                "offsets.topic.replication.factor": 3,
                "transaction.state.log.replication.factor": 3,
                "transaction.state.log.min.isr": 2,
                "sasl.enabled.mechanisms": "PLAIN",
                "listener.name.login.plain.sasl.jaas.config": (
                    f"org.apache.kafka.common.security.plain.PlainLoginModule required {passwords};"
                ),
                "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
                "super.users": "User:ANONYMOUS",
                "create.topic.policy.class.name": "RefusingPolicy",
            }
        self._running = set(self.brokers)
        policy = Path(__file__).with_name("RefusingPolicy.java")
        self.folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["javac", "-proc:none", "-cp", classpath(), "-d", self.folder, policy], check=True)

    def admin(self):
        return AdminClient({"bootstrap.servers": self.address, "log_level": 0})

    def login(self, user):
        return {
            "security.protocol": "SASL_PLAINTEXT",
            "sasl.mechanism": "PLAIN",
            "sasl.username": user,
            "sasl.password": self.password,
        }

    def start(self):
        """Starts the brokers that are down, except those that `kill` ended."""
        down = [self.brokers[id] for id in self._running if not self.brokers[id].is_running()]
        with ThreadPoolExecutor() as pool:  # none is ready until it has a quorum
            list(pool.map(Broker.start, down))
        self.wait_for_live_brokers()
        return self

    def stop(self):
        for broker in self.brokers.values():
            broker.stop()

    def kill(self, id):
        """It stays dead until `revive`."""
        self._running.remove(id)
        self.brokers[id].stop()

    def revive(self):
        self._running = set(self.brokers)
        return self.start()

    def wait_for_live_brokers(self):
        admin = self.admin()
        until(lambda: admin.list_topics(timeout=30).brokers.keys() == self._running)

    def wait_until_in_sync(self):
        """A broker that has just come back must catch up before another may die."""
        admin = self.admin()

        def in_sync():
            topics = admin.list_topics(timeout=30).topics.values()
            return all(len(each.isrs) == len(each.replicas) for topic in topics for each in topic.partitions.values())

        until(in_sync)

    def coordinator(self, group):
        admin = self.admin()
        return admin.describe_consumer_groups([group], request_timeout=30)[group].result().coordinator.id
