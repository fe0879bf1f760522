"""Which chat templates lie behind a dataset, and whether datasets agree in that.

A model that is trained on two templates learns two ways to end a turn or to call a tool, and is served with only one.
So datasets that differ are merged or mixed only on request. A dataset without conversations goes with any other.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from shardmill.errors import UsageError
from shardmill.format.manifest import Manifest

_HASH_DIGITS = 16


def templates_behind(manifests: Iterable[Manifest]) -> list[str]:
    """Return a hash of each template that rendered rows of these datasets, or of those that they were made from."""
    hashes = set()
    for manifest in manifests:
        hashes.update(manifest.source_templates)
        if template := manifest.recipe.get("chat_template"):
            hashes.add(_hash_of(template))
    return sorted(hashes)


def check_same_templates(datasets: Mapping[str, Manifest], *, remedy: str) -> None:
    """Raise if two of the datasets, which are given by name, have conversations and differ in their templates."""
    hashes = {name: templates_behind([manifest]) for name, manifest in datasets.items()}
    names = [name for name in datasets if hashes[name]]
    for name in names[1:]:
        if hashes[name] != hashes[names[0]]:
            raise UsageError(
                f"{names[0]} and {name} were built with different chat templates, so a model would learn both. "
                f"Build them with one --chat-template. {remedy}"
            )


def _hash_of(template: Mapping[str, Any]) -> str:
    """Hash a template as a recipe has it. Its date, its kind of line ends and the tokens it never uses don't count."""
    sources = ["\n".join((template.get(key) or "").splitlines()) for key in ("source", "tool_source")]
    used_tokens = {name: text for name, text in template["tokens"].items() if name in "".join(sources)}
    described = json.dumps([sources, used_tokens], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:_HASH_DIGITS]
