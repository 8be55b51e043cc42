"""Finds lost impressions by making their decisions again.

A decision follows from the snapshot, the context and a hash of the visitor, and hashes are uniform. So if no
impression is lost, the policy chooses each variant as often for the visitors who were seen as for made-up twins in the
same contexts. If a variant's impressions are lost, the visitors whom the policy sends to it are too few.

The layout that was shown plays no part in that comparison. A stale snapshot, a cached layout, a caller's exclusions or
a site that chooses for itself therefore cannot raise a false alarm; they only make a loss harder to see.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stream.arrays import Array, Codes, Hashes, Ints, Readings
from stream.decide.keys import Key
from stream.decide.policy import Policy
from stream.health.traffic import TWINS
from stream.records.snapshot import Snapshot

_PROBE = 32  # decisions that show whether the policy in hand is still the one that is being served


class Replayed(NamedTuple):
    """The first axis has the visitors who were seen, and then each set of twins."""

    codes: Codes
    held: Array


class Replayer:
    """Keeps a policy for as long as it explains the impressions, since workers may be far behind the learner."""

    def __init__(self) -> None:
        self.latest: Snapshot | None = None
        self._policy: Policy | None = None

    def replay(
        self, visitors: Sequence[Key | None], ids: Sequence[str], shown: Codes, readings: Readings, slots: Ints
    ) -> Replayed:
        """Needs `latest`. `slots` are the columns of the layout. Raises InputError if the rules leave no layout."""
        assert self.latest is not None
        policy = self._policy = self._policy or Policy(self.latest)
        seeds = policy.seeds(visitors, ids)
        rng = np.random.default_rng([int(seeds.sum()), self.latest.sequence])
        all_seeds = np.vstack([seeds, rng.integers(2**64, size=(TWINS, len(seeds)), dtype=np.uint64)])
        if policy.snapshot is self.latest:
            return _decide(policy, all_seeds, shown, readings)
        # The probe counts under the old policy either way. Were a row to choose its own policy, it would bias the test.
        probe = _decide(policy, all_seeds[:, :_PROBE], shown[:_PROBE], readings[:_PROBE])
        if (probe.codes[0][:, slots] != shown[:_PROBE, slots]).any():
            policy = self._policy = Policy(self.latest)
        rest = _decide(policy, all_seeds[:, _PROBE:], shown[_PROBE:], readings[_PROBE:])
        return Replayed(*(np.concatenate(parts, axis=1) for parts in zip(probe, rest, strict=True)))


def _decide(policy: Policy, seeds: Hashes, shown: Codes, readings: Readings) -> Replayed:
    codes = policy.choose(seeds.ravel(), np.tile(policy.snapshot.catalog.binned(shown, readings), (len(seeds), 1)))
    return Replayed(codes.reshape(*seeds.shape, shown.shape[1]), policy.held_out(seeds))
