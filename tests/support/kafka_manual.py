"""Does to a cluster what docs/kafka.md tells its administrator to do, by reading that page's tables."""

import re
from pathlib import Path

from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    NewTopic,
    ResourcePatternType,
    ResourceType,
)

PAGE = (Path(__file__).parents[2] / "docs" / "kafka.md").read_text()
KINDS = {"Topic": ResourceType.TOPIC, "Group": ResourceType.GROUP, "Transactional id": ResourceType.TRANSACTIONAL_ID}


def _table(header, name):
    """The rows of the table whose header starts so, for a prefix and group called `name`."""
    lines = PAGE[PAGE.index(header) :].split("\n\n")[0].replace("mvt", name).splitlines()
    titles, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(titles, row, strict=True)) for row in rows]


def _quoted(cell):
    return re.findall("`(.*?)`", cell)


def topic_settings(name, *columns):
    return {
        topic: dict(setting.split("=") for column in columns for setting in _quoted(row[column]))
        for row in _table("| Topic | Partitions |", name)
        for topic in _quoted(row["Topic"])
    }


def create_topics(admin, name):
    topics = [
        NewTopic(topic, 1, 3, config=config | {"min.insync.replicas": "2"})
        for topic, config in topic_settings(name, "Needed").items()
    ]
    for created in admin.create_topics(topics).values():
        created.result()


def rights(name):
    """Each is (user, kind of resource, its name, operation)."""
    return [
        (role.lower(), row["Resource"].split(" `")[0], *_quoted(row["Resource"]), operation)
        for row in _table("| Resource | Learner |", name)
        for role in ("Learner", "Worker", "Operator", "Ingest")
        for operation in re.findall(r"\w+", row[role])
    ]


def _binding(make, user, kind, resource, operation):
    operation = AclOperation[re.sub("(?<=.)(?=[A-Z])", "_", operation).upper()]
    return make(
        KINDS[kind], resource, ResourcePatternType.LITERAL, f"User:{user}", "*", operation, AclPermissionType.ALLOW
    )


def grant(admin, rights):
    for done in admin.create_acls([_binding(AclBinding, *right) for right in rights]).values():
        done.result()


def revoke(admin, rights):
    for done in admin.delete_acls([_binding(AclBindingFilter, *right) for right in rights]).values():
        assert done.result()
