"""Bring into tokenizer.json what its *companion files*, such as tokenizer_config.json, say about the ids.

transformers adds the tokens that those files list each time it loads a tokenizer. We add them once, in the same order,
so that every engine and every reader of the dataset needs only the one file.
"""

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from shardmill.errors import UsageError
from shardmill.format.tokenizer import load_tokenizer
from shardmill.format.tokenizer_files import DEFINITION
from shardmill.tokenizer.fetch import ADDED_TOKENS
from shardmill.tokenizer.reference import Outline

_Token = dict[str, Any]
"""An added token as tokenizer.json has it, with its "content" and its flags."""

_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_OWN_NAMES = "model_specific_special_tokens"  # Under this key are tokens with names that the model chose.
_MATCHING_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")  # They decide where a text has the token.
_MISTRAL_MODELS = ("mistral", "mistral3", "voxtral", "ministral", "pixtral")
_SAVE_AGAIN = "Load it with transformers, save it with save_pretrained, and pass that folder."


def read_settings(files: dict[str, bytes]) -> dict[str, Any]:
    """Return a tokenizer's settings. special_tokens_map.json counts only beside a config of the older kind."""
    settings: dict[str, Any] = json.loads(files.get("tokenizer_config.json", b"{}"))
    if "additional_special_tokens" in settings and not settings.get("extra_special_tokens"):
        settings["extra_special_tokens"] = settings.pop("additional_special_tokens")
    if isinstance(settings.get("extra_special_tokens"), dict):  # These have names, as bos_token has.
        settings[_OWN_NAMES] = settings.pop("extra_special_tokens")
    if "added_tokens_decoder" in settings:
        return settings

    for name, value in json.loads(files.get("special_tokens_map.json", b"{}")).items():
        if name == "extra_special_tokens" and isinstance(value, list):
            settings[name] = [*(settings.get(name) or []), *value]
        elif name == "extra_special_tokens" and isinstance(value, dict):
            settings[_OWN_NAMES] = settings.get(_OWN_NAMES, {}) | value
        elif isinstance(value, dict) and "content" in value:
            settings[name] = value | {"special": True}
        else:
            settings[name] = value
    return settings


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Return the texts of the special tokens that have names, such as bos_token. A chat template may use them."""
    return {name: _as_token(value)["content"] for name, value in _named_values(settings).items()}


def check_settings(name: str, files: dict[str, bytes], outline: Outline, *, is_chat: bool) -> None:
    """Raise for a setting by which transformers gives other ids, and which we don't follow."""
    settings = read_settings(files)
    if settings.get("fast_tokenizer_files"):
        raise UsageError(
            f"the tokenizer {name} names other files than tokenizer.json in fast_tokenizer_files. {_SAVE_AGAIN}"
        )
    if is_chat and settings.get("split_special_tokens"):
        raise UsageError(
            f"the tokenizer {name} has split_special_tokens, by which transformers spells out the chat template's "
            "tokens as text. Set that to false in its tokenizer_config.json."
        )
    is_mistral = json.loads(files.get("config.json", b"{}")).get("model_type") in _MISTRAL_MODELS
    has_fixed_pattern = "p{Lu}" in str(outline.pre_tokenizer)
    if settings.get("fix_mistral_regex") and is_mistral and outline.pre_tokenizer and not has_fixed_pattern:
        raise UsageError(
            f"the tokenizer {name} has fix_mistral_regex, and its tokenizer.json lacks that fix. {_SAVE_AGAIN}"
        )


def with_listed_tokens(files: dict[str, bytes]) -> bytes:
    """Return tokenizer.json with the tokens of its companion files. If it has them all, it is returned as it is."""
    definition = files[DEFINITION]
    fields = msgspec.json.decode(definition, type=dict[str, msgspec.Raw])
    own: list[_Token] = msgspec.json.decode(fields.get("added_tokens", b"[]"))
    tokens = {token["content"]: token for token in own}
    listed = {token["content"]: token for token in _listed_tokens(files, own)}  # The last mention has the flags.
    changes = [token for token in listed.values() if _differs(token, tokens.get(token["content"]))]
    if not changes:
        return definition

    # As in `tokenizers`, a new token gets the next free id, whatever number its file gives it.
    vocabulary = load_tokenizer(definition).get_vocab(with_added_tokens=True)
    next_id = max(vocabulary.values()) + 1
    for token in changes:
        content = token["content"]
        if content not in vocabulary:
            vocabulary[content] = next_id
            next_id += 1
        tokens[content] = {"id": vocabulary[content], **token}
    in_order = sorted(tokens.values(), key=lambda token: token["id"])
    return msgspec.json.encode(fields | {"added_tokens": in_order})


def _differs(token: _Token, own: _Token | None) -> bool:
    return own is None or any(token[flag] != own.get(flag, False) for flag in _MATCHING_FLAGS)


def _listed_tokens(files: dict[str, bytes], own: list[_Token]) -> Iterator[_Token]:
    """Yield the tokens that transformers adds: those with numbers, then those with names, and then the others."""
    settings = read_settings(files)
    named_texts = set(named_tokens(settings).values())

    if "added_tokens_decoder" in settings:
        numbered = {int(number): _as_token(token) for number, token in settings["added_tokens_decoder"].items()}
    else:
        special_texts = _special_in_added_tokens(settings)
        numbered = {
            number: _as_token({"content": text, "special": text in special_texts})
            for text, number in json.loads(files.get(ADDED_TOKENS, b"{}")).items()
        }
        numbered |= {token["id"]: _as_token(token) for token in own}

    tokens = [token for _, token in sorted(numbered.items())]
    known_texts = {token["content"] for token in [*own, *tokens]}
    further: list[Any] = []
    for value in [*_named_values(settings).values(), *_unnamed_values(settings)]:
        if _as_token(value)["content"] not in known_texts and value not in further:
            further.append(value)
    for token in [*tokens, *map(_as_token, further)]:
        if token["content"]:
            yield token | {"special": token["special"] or token["content"] in named_texts}


def _special_in_added_tokens(settings: dict[str, Any]) -> set[str]:
    """Return the texts that transformers takes for special tokens as it reads added_tokens.json.

    At that point it knows only the standard names, and has not yet read the config's objects, which have a "__type".
    """
    values = [*map(settings.get, _STANDARD_NAMES), *(settings.get("extra_special_tokens") or [])]
    texts = {value for value in values if isinstance(value, str)}
    return texts | {value["content"] for value in values if isinstance(value, dict) and "__type" not in value}


def _named_values(settings: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = dict.fromkeys(_STANDARD_NAMES)  # These come first.
    values |= {name: value for name, value in settings.items() if name.endswith("_token")}
    values |= settings.get(_OWN_NAMES) or {}
    return {name: value for name, value in values.items() if _is_token(value)}


def _unnamed_values(settings: dict[str, Any]) -> list[Any]:
    listed = settings.get("extra_special_tokens", settings.get("additional_special_tokens"))
    return [value for value in listed or [] if _is_token(value)]


def _is_token(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, dict) and "content" in value)


def _as_token(value: str | dict[str, Any]) -> _Token:
    """Return a token with all of its flags. One that is given as a bare text is a special token."""
    given: dict[str, Any] = {"content": value, "special": True} if isinstance(value, str) else value
    is_special = bool(given.get("special"))
    defaults = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not is_special}
    flags = {flag: bool(given.get(flag, default)) for flag, default in defaults.items()}
    return {"content": given["content"], **flags, "special": is_special}
