"""What a rule is: it judges each document by itself."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from shardmill.curate.documents import Documents
from shardmill.format.arrays import Array


class Sieve:
    """A stage of the funnel. It gives each document the number of a reason, from 1, or 0 to keep it."""

    def __init__(self, name: str, reasons: Sequence[str]) -> None:
        self.name, self.reasons = name, reasons

    def excerpt(self, documents: Documents, place: int) -> str:
        """A dropped text, from the part that shows why."""
        return str(documents.bodies[place].as_py())


class Rule(Sieve, ABC):
    edits = False  # whether it changes the texts that it keeps

    @abstractmethod
    def judge(self, documents: Documents) -> tuple[Array, Documents]:
        """The reasons, and the documents as the rule leaves them."""
