"""Take one side of a preference record as a prompt and its completion."""

from typing import Any

from shardmill.chat.conversation import as_turns
from shardmill.chat.template import BadConversation, Message
from shardmill.common.text import common_length

SIDES = ("chosen", "rejected")


def one_side(record: dict[str, Any], side: str, *, is_chat: bool) -> dict[str, Any]:
    """Without a prompt, each side is whole, and the prompt is what both start with."""
    prompt = record.get("prompt")
    if is_chat:
        both = [as_turns(record[name], f"{name} answer", "assistant") for name in SIDES]
        most = min(map(len, both)) - 1
        shared = next((number for number in range(most) if both[0][number] != both[1][number]), most)
        given = as_turns(prompt, "prompt", "user") if "prompt" in record else []
        # Some sets have the prompt, and repeat it on both sides.
        if not given or _repeats(both[0][:shared], given):
            prompt, both = both[0][:shared], [turns[shared:] for turns in both]
        if not prompt:
            raise BadConversation(
                "the two sides don't start with the same message; pass --prompt-column, or drop --chat"
            )
        if any(turns[0]["role"] != "assistant" for turns in both):
            raise BadConversation("the two sides differ before the assistant answers, or from the prompt")
        return record | {"prompt": prompt, "completion": both[SIDES.index(side)]}
    if any(record[name] is None for name in SIDES):
        raise BadConversation("an answer is null")
    shared_text = record[side][: common_length(*(record[name] for name in SIDES))]
    if "prompt" in record and not (prompt and shared_text.startswith(prompt)):
        return record | {"completion": record[side]}
    if not (prompt := prompt or shared_text.removesuffix(" ")):
        raise BadConversation("the two sides don't start with the same prompt; see --prompt-column")
    if not (answer := record[side][len(prompt) :]).strip():
        raise BadConversation(f"the {side} side has nothing after the text that both start with")
    return record | {"prompt": prompt, "completion": answer}


def _repeats(opening: list[Message], prompt: list[Message]) -> bool:
    texts = {message["content"].strip() for message in opening}
    return all(message["content"].strip() in texts for message in prompt)
