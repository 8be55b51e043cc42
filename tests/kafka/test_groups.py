"""Groups that share the input topics. `python -m tests.bench.groups` runs the same with many more visitors."""

from tests.support import two_groups


def test_each_of_two_groups_counts_only_its_own_events_though_one_learner_is_killed(site):
    assert two_groups.run(site, visitors=12_000) > 30_000
