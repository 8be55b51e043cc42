"""Spaces out routine commits, so that what the learner writes stays in proportion to its traffic.

A commit stores the state and the snapshot of each experiment that has changed, though ten more visitors change
almost nothing in them. So each experiment earns bytes with time and with trials, and pays for what is written of it.
A routine commit waits until some changed experiment is out of debt. Waiting risks nothing: after a crash the same
events are read again.
"""

from collections.abc import Mapping
from dataclasses import dataclass

_BYTES_A_SECOND = 1_500
_BYTES_A_TRIAL = 100  # about half of its impression's own record
_FREE_COMMITS = 120  # that can be saved up, so that an experiment which is new or was quiet shows each event at once


@dataclass
class _Account:
    balance: float  # when it last paid. In commits, since an experiment's first are far smaller than the rest
    size: int  # of that commit, in bytes
    paid_at: float
    trials: int

    def balance_at(self, now: float, trials: int) -> float:
        earned = (now - self.paid_at) * _BYTES_A_SECOND + (trials - self.trials) * _BYTES_A_TRIAL
        return self.balance + earned / self.size


class ByteBudget:
    """`now` is in seconds, and `trials` is how many an experiment has had in all."""

    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}

    def all_in_debt(self, now: float, trials: Mapping[str, int]) -> bool:
        """False for no experiments."""
        accounts = self._accounts
        return bool(trials) and all(
            name in accounts and accounts[name].balance_at(now, count) < 0 for name, count in trials.items()
        )

    def is_short(self, name: str) -> bool:
        """Whether its last commit left it in debt."""
        return name in self._accounts and self._accounts[name].balance < 0

    def pay(self, name: str, size: int, now: float, trials: int) -> None:
        """Debt is at most one commit's, since others may force commits on it."""
        account = self._accounts.get(name)
        balance = _FREE_COMMITS if account is None else min(max(account.balance_at(now, trials), 0), _FREE_COMMITS)
        self._accounts[name] = _Account(balance - 1, size, now, trials)

    def forget(self, name: str) -> None:
        """Gives it its free commits again."""
        self._accounts.pop(name, None)
