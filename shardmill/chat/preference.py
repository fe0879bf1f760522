"""Turn one side of a preference record, the chosen or the rejected, into a prompt and its completion.

Datasets store the prompt in three ways: in a column of its own, at the start of both sides, or in both places.
"""

from typing import Any

from shardmill.chat.conversation import as_turns
from shardmill.chat.template import BadConversation, EqualSides, Message
from shardmill.common.text import common_length

SIDES = ("chosen", "rejected")


def one_side(record: dict[str, Any], side: str, *, is_chat: bool) -> dict[str, Any]:
    """Return the record with a "prompt" and a "completion" for one of the `SIDES`.

    If the record has no prompt, the prompt is what both sides start with. Equal sides raise `EqualSides`.
    """
    if is_chat:
        return _one_side_of_conversation(record, side)
    return _one_side_of_text(record, side)


def _one_side_of_conversation(record: dict[str, Any], side: str) -> dict[str, Any]:
    answers = {name: as_turns(record[name], f"{name} answer", "assistant") for name in SIDES}
    if answers["chosen"] == answers["rejected"]:
        raise EqualSides
    shared = _shared_messages(answers["chosen"], answers["rejected"])
    prompt = record.get("prompt")
    prompt_messages = as_turns(prompt, "prompt", "user") if "prompt" in record else []
    if not prompt_messages or _repeats_prompt(shared, prompt_messages):
        prompt = shared
        answers = {name: turns[len(shared) :] for name, turns in answers.items()}

    if not prompt:
        raise BadConversation("the two sides don't start with the same message; pass --prompt-column, or drop --chat")
    if any(turns[0]["role"] != "assistant" for turns in answers.values()):
        raise BadConversation("the two sides differ before the assistant answers, or from the prompt")
    return record | {"prompt": prompt, "completion": answers[side]}


def _shared_messages(chosen: list[Message], rejected: list[Message]) -> list[Message]:
    """Return the messages that both sides start with, leaving each side at least its last one."""
    most = min(len(chosen), len(rejected)) - 1
    count = 0
    while count < most and chosen[count] == rejected[count]:
        count += 1
    return chosen[:count]


def _repeats_prompt(shared: list[Message], prompt: list[Message]) -> bool:
    shared_texts = {message["content"].strip() for message in shared}
    return all(message["content"].strip() in shared_texts for message in prompt)


def _one_side_of_text(record: dict[str, Any], side: str) -> dict[str, Any]:
    chosen = record["chosen"]
    rejected = record["rejected"]
    if chosen is None or rejected is None:
        raise BadConversation("an answer is null")
    if chosen == rejected:
        raise EqualSides
    shared = chosen[: common_length(chosen, rejected)]

    if "prompt" in record:
        prompt = record["prompt"]
        sides_repeat_prompt = prompt and shared.startswith(prompt)
        if not sides_repeat_prompt:
            return record | {"completion": record[side]}
    else:
        prompt = shared.removesuffix(" ")  # A space belongs to the token of the word after it.
        if not prompt:
            raise BadConversation("the two sides don't start with the same prompt; see --prompt-column")

    completion = record[side][len(prompt) :]
    if not completion.strip():
        raise BadConversation(f"the {side} side has nothing after the text that both start with")
    return record | {"prompt": prompt, "completion": completion}
