"""What an experiment needs from the program that runs it."""

from stream.records.snapshot import Snapshot


class Host:
    """As it stands, it suits a caller in the same process."""

    def took_step(self, name: str, text: str) -> None:
        """The learner has done something by itself."""

    def failed(self, name: str, error: Exception) -> None:
        """If this returns, the experiment is set aside."""
        raise error

    def last_snapshot(self, name: str) -> Snapshot | None:
        return None
