"""A tokenizer whose ids need no tokenizer to predict: the word "17" has the id 17, and any other word is unknown."""

import json

END = 0
LARGEST_NUMBER = 499
UNKNOWN = 500
ROLES = {"system": 501, "user": 502, "assistant": 503}

CHAT_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def ids_of(text):
    return [int(word) if word.isdigit() else UNKNOWN for word in text.split()]


def save_tokenizer(folder):
    """Write the tokenizer's files. It closes a text with END, and each text of a pair too."""
    special = {"<end>": END} | {f"<{role}>": number for role, number in ROLES.items()}
    numbers = {str(number): number for number in range(1, LARGEST_NUMBER + 1)}
    flags = {"special": True, "single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    first = [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "<end>", "type_id": 0}}]
    second = [{"Sequence": {"id": "B", "type_id": 1}}, {"SpecialToken": {"id": "<end>", "type_id": 1}}]
    definition = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "normalizer": None,
        "decoder": None,
        "added_tokens": [{"id": number, "content": token, **flags} for token, number in special.items()],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": special | numbers | {"<unk>": UNKNOWN}, "unk_token": "<unk>"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": first,
            "pair": first + second,
            "special_tokens": {"<end>": {"id": "<end>", "ids": [END], "tokens": ["<end>"]}},
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", "chat_template": CHAT_TEMPLATE}))
    return str(folder)
