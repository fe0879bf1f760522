"""A tokenizer's files *as used*: those from which transformers makes the very ids that a dataset has.

The files that a build is given may not do that. `AutoTokenizer` rebuilds many tokenizers by the rules of their class,
`--chat-template` replaces their template, and a template may end a turn with a token at which the model doesn't stop.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from shardmill.format.index import read_checked
from shardmill.format.manifest import Manifest, TokenizerInfo
from shardmill.format.paths import GENERATION_CONFIG, TOOL_TEMPLATE, tokenizer_path
from shardmill.format.receipt import StoredFile
from shardmill.storage import Location

DEFINITION = "tokenizer.json"
CONFIG = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
PLAIN_CLASS = "PreTrainedTokenizerFast"  # It runs tokenizer.json as it is.

Files = dict[str, bytes]
"""The content of a tokenizer's files, by their paths within its folder."""

_HASH_DIGITS = 32
# A tokenizer's own class knows these roles without being told, and the plain class doesn't.
_USUAL_TOKENS = {
    "unk_token": ("[UNK]", "<unk>"),
    "pad_token": ("[PAD]", "<pad>"),
    "mask_token": ("[MASK]", "<mask>"),
    "cls_token": ("[CLS]",),
    "sep_token": ("[SEP]",),
}


class _AddedToken(msgspec.Struct):
    id: int
    content: str
    special: bool = False


class _Definition(msgspec.Struct):
    added_tokens: list[_AddedToken] = []
    post_processor: dict[str, Any] | None = None


def as_used(files: Files, info: TokenizerInfo, template: Mapping[str, Any] | None, stops: Iterable[str]) -> Files:
    """Return the files as a build used them. Doing this again changes nothing.

    Args:
        template: The build's chat template, as a manifest's recipe has it, or None if it had no conversations.
        stops: The tokens with which that template ends what a model writes.
    """
    definition = msgspec.json.decode(files[DEFINITION], type=_Definition)
    config = _with_plain_class(files, info, definition)
    # A model's config.json can make AutoTokenizer take that model's class after all.
    used = {name: content for name, content in files.items() if name != "config.json"}
    used[CONFIG] = _encode(config)

    ids = {token.content: token.id for token in definition.added_tokens}
    generation = json.loads(files.get(GENERATION_CONFIG, b"{}"))
    stop_ids = [*stop_ids_in(generation), *(ids[token] for token in stops if token in ids)]
    if not stop_ids and info.eos_id is not None:
        stop_ids = [info.eos_id]
    if stop_ids:
        used[GENERATION_CONFIG] = _encode(generation | {"eos_token_id": list(dict.fromkeys(stop_ids))})
    return with_template(used, template) if template else used


def with_template(files: Files, template: Mapping[str, Any]) -> Files:
    """Return the files with this chat template in place of their own, and with the tokens that it names."""
    sources = {TEMPLATE: template["source"], TOOL_TEMPLATE: template.get("tool_source")}
    text = "".join(filter(None, sources.values()))
    config = json.loads(files.get(CONFIG, b"{}"))
    config.pop("chat_template", None)
    for name, token in template["tokens"].items():
        if name in text and _text_of(config.get(name)) != token:
            config[name] = token
    others = {name: content for name, content in files.items() if name not in sources}
    return others | {CONFIG: _encode(config)} | {name: source.encode() for name, source in sources.items() if source}


def stop_ids_in(generation_config: Mapping[str, Any]) -> list[int]:
    """Return a config's eos_token_id as a list. The config may have one id, several or none."""
    ids = generation_config.get("eos_token_id")
    if ids is None:
        return []
    return list(ids) if isinstance(ids, list | tuple) else [ids]


def read_files(root: Location, info: TokenizerInfo) -> Files:
    return {name_of(file, info): read_checked(root, file) for file in info.files}


def as_used_by(manifest: Manifest, files: Files) -> Files:
    """Return a version's stored files as it used them. An earlier release stored them as they were given."""
    assert manifest.tokenizer
    template = manifest.recipe.get("chat_template")
    stops = manifest.recipe.get("stop_tokens") or ([template["tokens"].get("eos_token")] if template else [])
    return as_used(files, manifest.tokenizer, template, stops)


def name_of(file: StoredFile, info: TokenizerInfo) -> str:
    """Return a stored file's path within the tokenizer's folder."""
    return file.path.removeprefix(tokenizer_path(info.hash, ""))


def with_files(info: TokenizerInfo, files: Files) -> TokenizerInfo:
    """Return the description of a tokenizer that is stored as these files."""
    digests = {name: hashlib.sha256(files[name]).hexdigest() for name in sorted(files)}
    folder = short_hash(json.dumps(digests).encode())
    stored = [StoredFile(tokenizer_path(folder, name), len(files[name]), digest) for name, digest in digests.items()]
    return msgspec.structs.replace(info, hash=folder, files=stored)


def short_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_HASH_DIGITS]


def _with_plain_class(files: Files, info: TokenizerInfo, definition: _Definition) -> dict[str, Any]:
    """Return the tokenizer's config with the plain class, and with all that its own class would have supplied."""
    config: dict[str, Any] = json.loads(files.get(CONFIG, b"{}"))
    config.pop("auto_map", None)
    config["tokenizer_class"] = PLAIN_CLASS

    special = {token.id: token.content for token in definition.added_tokens if token.special}
    roles = {"bos_token": special.get(info.bos_id), "eos_token": special.get(info.eos_id)}  # type: ignore[arg-type]
    for role, texts in _USUAL_TOKENS.items():
        roles[role] = next((text for text in texts if text in special.values()), None)
    named_elsewhere = json.loads(files.get("special_tokens_map.json", b"{}"))
    for role, text in roles.items():
        if text and role not in config and role not in named_elsewhere:
            config[role] = text
    if _marks_second_text(definition.post_processor or {}) and "[SEP]" in special.values():
        config.setdefault("model_input_names", ["input_ids", "token_type_ids", "attention_mask"])
    return config


def _marks_second_text(post_processor: dict[str, Any]) -> bool:
    """Return whether the second text of a pair gets a type id of its own, as with BERT."""
    pieces = [piece for item in post_processor.get("pair", []) for piece in item.values()]
    return post_processor.get("type") == "BertProcessing" or any(piece.get("type_id") for piece in pieces)


def _text_of(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _encode(config: Mapping[str, Any]) -> bytes:
    return json.dumps(config, indent=2, sort_keys=True).encode() + b"\n"
