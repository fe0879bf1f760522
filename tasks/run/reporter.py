"""Whoever follows a run: the terminal, Prefect's UI, or nobody."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Progress:
    """How far a step has come, in bytes."""

    what: str  # what the bytes are, such as "Source bytes read"
    done: int
    total: int
    tokens: int
    final: bool  # whether the step has ended
    is_main_step: bool = False  # whether it is the step that builds the shards, whose progress needs no label


class Reporter:
    """A reporter that says nothing. The terminal and Prefect each have a subclass."""

    def note(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        pass

    def progress(self, progress: Progress) -> None:
        pass
