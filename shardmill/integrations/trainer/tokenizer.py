"""Make the tokenizer, the chat template and the stop tokens that a trainer saves those that made its data.

The trainer's own tokenizer may differ from the dataset's in ways that nothing else shows. It is saved with the
dataset's rules, and keeps the tokens that the user has added or renamed.
"""

import json
import logging
from pathlib import Path
from typing import Any

from shardmill.errors import UsageError
from shardmill.format.chat_templates import templates_behind
from shardmill.format.paths import GENERATION_CONFIG, TOOL_TEMPLATE
from shardmill.format.tokenizer_files import (
    CONFIG,
    DEFINITION,
    PLAIN_CLASS,
    TEMPLATE,
    Files,
    as_used_by,
    read_files,
    stop_ids_in,
    with_template,
)
from shardmill.reader.dataset import dataset_of
from shardmill.reader.io.catalog import Catalog

_LEAST_SHARE_OF_SAME_TOKENS = 0.9
_STEPS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")  # A tokenizer.json has these beside its model.
_log = logging.getLogger("shardmill")


def check_tokenizer(tokenizer: Any, catalog: Catalog) -> None:
    """Raise unless most ids mean to the trainer's tokenizer what they meant in the build.

    A few may differ, since users add and rename tokens, but not those that the chat template writes.
    """
    if not catalog.manifest or not catalog.tokenizer or not hasattr(tokenizer, "get_vocab"):
        return
    stored = dataset_of(catalog).tokenizer.get_vocab()
    own = tokenizer.get_vocab()
    differing = stored.items() - own.items()
    template = catalog.manifest.recipe.get("chat_template", {}).get("source", "")
    own_ids = set(own.values())
    is_template_changed = any(token in template and number in own_ids for token, number in differing)
    if len(differing) > (1 - _LEAST_SHARE_OF_SAME_TOKENS) * len(stored) or is_template_changed:
        raise UsageError(
            f"{catalog.root} was built with the tokenizer {catalog.tokenizer.name}, and the trainer has "
            f"{tokenizer.name_or_path}, whose ids mean other tokens. Build it with the model's tokenizer, or pass that "
            "one as processing_class."
        )


class DataTokenizer:
    """The tokenizer of the datasets that a trainer trains on. `find` makes one, if any of them records its tokenizer.

    Attributes:
        template: The chat template, as a recipe has it, or None if the data has no conversations.
        stop_ids: The tokens with which the data ends what a model writes.
    """

    def __init__(self, files_by_catalog: dict[Catalog, Files]) -> None:
        # Where the templates differ, as they may on request, the first one is saved.
        source = max(files_by_catalog, key=_has_conversations)
        self._files = files_by_catalog[source]
        self.template = _template_in(self._files) if _has_conversations(source) else None
        configs = [json.loads(files.get(GENERATION_CONFIG, b"{}")) for files in files_by_catalog.values()]
        self.stop_ids = list(dict.fromkeys(number for config in configs for number in stop_ids_in(config)))

    @classmethod
    def find(cls, catalogs: list[Catalog]) -> "DataTokenizer | None":
        files_by_hash: dict[str, Files] = {}
        files_by_catalog = {}
        for catalog in catalogs:
            if catalog.manifest and catalog.tokenizer:
                if catalog.tokenizer.hash not in files_by_hash:
                    files_by_hash[catalog.tokenizer.hash] = read_files(catalog.root, catalog.tokenizer)
                files_by_catalog[catalog] = as_used_by(catalog.manifest, files_by_hash[catalog.tokenizer.hash])
        return cls(files_by_catalog) if files_by_catalog else None

    def apply(self, model: Any, processing_class: Any) -> None:
        """Give the model the stop tokens, and the trainer's tokenizer the template, before either is used."""
        generation_config = getattr(model, "generation_config", None)
        if generation_config is not None:
            own_ids = stop_ids_in(vars(generation_config))
            if missing := [number for number in self.stop_ids if number not in own_ids]:
                generation_config.eos_token_id = [*own_ids, *missing]
        if self.template and hasattr(processing_class, "chat_template"):
            template = self.template["source"]
            if self.template["tool_source"]:
                template = {"default": template, "tool_use": self.template["tool_source"]}
            if processing_class.chat_template not in (None, template):
                _log.warning("The trainer's tokenizer now has the chat template that its dataset was built with.")
            processing_class.chat_template = template

    def save(self, folder: Path, model: Any, tokenizer: Any) -> None:
        """Mend the files that the trainer has just saved in a folder. `tokenizer` is its own, or None."""
        files = self._files if tokenizer is None else self._joined_with(folder, tokenizer)
        for name in (TEMPLATE, TOOL_TEMPLATE):
            if self.template and name not in files:
                (folder / name).unlink(missing_ok=True)
        for name, content in files.items():
            if name != GENERATION_CONFIG:
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(content)
        generation_config = getattr(model, "generation_config", None)
        if generation_config is not None and not (folder / GENERATION_CONFIG).exists():  # PEFT saves none.
            generation_config.save_pretrained(folder)

    def _joined_with(self, folder: Path, tokenizer: Any) -> Files:
        """Return the files to write over those of the trainer's own tokenizer."""
        if not (folder / DEFINITION).exists():  # It isn't of the `tokenizers` library, so nothing of it can be kept.
            return self._files
        config = json.loads((folder / CONFIG).read_bytes())
        own = json.loads((folder / DEFINITION).read_bytes())
        # The library writes the same tokenizer in several ways, so the dataset's is written again in this version's.
        stored = json.loads(type(tokenizer.backend_tokenizer).from_str(self._files[DEFINITION].decode()).to_str())
        joined = _with_rules_of(stored, own)
        files = {}
        if joined != own:
            config.pop("auto_map", None)
            config |= {"tokenizer_class": PLAIN_CLASS, "model_input_names": tokenizer.model_input_names}
            files[DEFINITION] = json.dumps(joined, ensure_ascii=False).encode()
        files[CONFIG] = json.dumps(config, indent=2).encode()
        return with_template(files, self.template) if self.template else files


def _has_conversations(catalog: Catalog) -> bool:
    """Return whether a dataset has conversations, and its stored files are known to have their template."""
    manifest = catalog.manifest
    return bool(manifest and templates_behind([manifest]))


def _template_in(files: Files) -> dict[str, Any] | None:
    """Return the template of a tokenizer's files as they were used, in the form that a recipe has."""
    if TEMPLATE not in files:
        return None
    config = json.loads(files[CONFIG])
    tokens = {
        name: value for name, value in config.items() if name.endswith("_token") and isinstance(value, str | dict)
    }
    return {
        "source": files[TEMPLATE].decode(),
        "tool_source": files[TOOL_TEMPLATE].decode() if TOOL_TEMPLATE in files else None,
        "tokens": {name: token if isinstance(token, str) else token["content"] for name, token in tokens.items()},
    }


def _with_rules_of(stored: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Return the trainer's own tokenizer.json with the dataset's rules, and with any of its tokens that it lacks."""
    model = stored["model"]
    if own["model"]["type"] == model["type"] and len(own["model"]["vocab"]) >= len(model["vocab"]):
        model = model | {"vocab": own["model"]["vocab"]}  # It may have further or renamed tokens.

    added_by_id = {token["id"]: token for token in own["added_tokens"]}
    for token in stored["added_tokens"]:
        is_renamed = added_by_id.get(token["id"], token)["content"] != token["content"]
        if not is_renamed:
            added_by_id[token["id"]] = token
    added_tokens = [added_by_id[number] for number in sorted(added_by_id)]
    return own | {name: stored[name] for name in _STEPS} | {"model": model, "added_tokens": added_tokens}
