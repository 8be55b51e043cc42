"""In a group too large to fit every posterior at each heartbeat, counts still go out and commands still count."""

import numpy as np
import pytest
from msgspec.structs import replace

from stream import Snapshot
from stream.experiment.actions import Apply
from stream.leader import publisher as publisher_module
from stream.leader.publisher import Publisher
from stream.records.snapshot import CommandsRead
from tests.support.events import SLOTS, T0, conversion, experiment, impression
from tests.support.group import Group


class Topic(list):
    def put(self, topic, key, value):
        self.append(Snapshot.from_bytes(value))


@pytest.mark.parametrize(("share", "is_fitted"), [(1e-9, False), (1e9, True)])
def test_a_heartbeat_fits_the_posterior_again_only_if_there_is_time(monkeypatch, share, is_fitted):
    monkeypatch.setattr(publisher_module, "HEARTBEAT_SECONDS", 0)
    monkeypatch.setattr(publisher_module, "_SHARE", share)
    group, topic = Group(page := experiment()), Topic()
    publisher = Publisher(group.pipeline, "snapshots", 1_000_000)

    def publish():
        publisher.changed(group.take_changes().to_publish)
        publisher.write(topic, publisher.due(backlog=False, last=False), [], [], CommandsRead("", 0))
        return topic.pop()

    first = publish()
    group.add_impressions([impression(n) for n in range(500)])
    group.add_conversions([conversion(n) for n in range(200)])
    group.advance(T0 + 60_000)
    second = publish()
    assert (second.sequence, second.counts.converted) == (first.sequence + 1, 200)
    assert np.array_equal(second.posterior.mean, first.posterior.mean) != is_fitted
    assert publisher.waiting == (set() if is_fitted else {"page"})

    group.do("page", Apply(replace(page, slots=SLOTS | {"image": [*SLOTS["image"], "video"]})))
    assert len(publish().posterior.mean) > len(first.posterior.mean)
