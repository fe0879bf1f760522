"""Whoever follows a run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    what: str  # what the bytes are, such as "Source bytes read"
    done: int
    total: int
    tokens: int
    final: bool


class Reporter:
    """This one says nothing. The terminal and Prefect each have a subclass."""

    def note(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        pass

    def progress(self, progress: Progress) -> None:
        pass
