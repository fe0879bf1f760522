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


class HeldReporter(Reporter):
    """Keeps messages until it is known that they should be shown."""

    def __init__(self) -> None:
        self._messages: list[tuple[bool, str]] = []

    def note(self, text: str) -> None:
        self._messages.append((False, text))

    def warn(self, text: str) -> None:
        self._messages.append((True, text))

    def pass_on(self, reporter: Reporter) -> None:
        for is_warning, text in self._messages:
            (reporter.warn if is_warning else reporter.note)(text)
