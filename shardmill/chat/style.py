"""A chat template's habits: how it opens and closes the assistant's turns, and how it takes tool calls."""

import re
from dataclasses import dataclass
from enum import Enum, auto

_REASONING_WORD = re.compile("think|thought", re.IGNORECASE)


class ArgumentsForm(Enum):
    """The form in which a template needs a tool call's arguments."""

    EITHER = auto()
    OBJECT = auto()
    JSON_TEXT = auto()


@dataclass(frozen=True)
class TurnEnding:
    """How a template ends a turn of the assistant, where it doesn't simply write a stop token."""

    closers: tuple[str, ...] = ()
    """The tokens that close the turn, although the model doesn't stop at them."""
    appended: str = ""
    """The stop token that only the next message would bring. It is appended if the turn ends the conversation."""


@dataclass(frozen=True)
class ChatStyle:
    """What must be known of a template to give it a conversation and to find the assistant's turns in the result.

    Templates declare none of this, so `probing.learn_style` finds it out by trial.
    """

    stops: tuple[str, ...]
    """The tokens at which generating ends."""
    renamed_roles: tuple[tuple[str, str], ...] = ()
    """The roles that the template doesn't know, each with the usual role that takes its place."""

    # How a turn opens
    has_generation_prompt: bool = False
    """Whether the template's generation prompt is the opening of an assistant's turn."""
    filler: str = ""
    """What the template puts between that prompt and an answer, such as an empty reasoning block."""
    space_before_earlier_answer: str = ""
    """The white space that the template itself writes just before an answer that isn't the last message."""
    space_before_last_answer: str = ""

    # How a turn ends
    answer_ending: TurnEnding = TurnEnding()
    call_ending: TurnEnding = TurnEnding()
    stops_answers: bool = True
    """Whether an answer is followed by one of the `stops`."""

    # What the template shows of tools
    shows_tools: bool = True
    shows_arguments: bool = True
    shows_text_with_calls: bool = False
    """Whether it shows the text of a message that has calls, in the last turn at least."""
    most_calls: int | None = None
    """How many calls of one message it shows, if it has a limit."""
    writes_data_as_json: bool = False
    """Whether it writes a tool's result as JSON, so that data which is JSON text already would be quoted."""

    # How the template needs a call to be written
    arguments_form: ArgumentsForm = ArgumentsForm.EITHER
    needs_function: bool = False
    """Whether a call's name and arguments must be within "function"."""
    needs_ids: bool = False
    needs_null_text: bool = False
    """Whether it shows calls only where a message's content is None."""

    @property
    def filler_is_trained(self) -> bool:
        """Whether the filler is trained on. It usually is, since the model has to write it.

        The exceptions are white space, and an empty reasoning block, which would teach the model not to reason.
        """
        return bool(self.filler.strip()) and not is_reasoning_block(self.filler)


def is_reasoning_block(template_text: str) -> bool:
    """Return whether text that the template itself wrote looks like the tags of a reasoning block."""
    return bool(_REASONING_WORD.search(template_text))
