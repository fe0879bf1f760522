"""What identifies a record, and so when two records are copies of each other.

Two rules build on a record's *texts*, such as its prompt and completion, and its *extras*, such as its system message
and tools. Neither depends on how a file stores a value.

- `content_hashes` covers the texts alone. --sample and --validation-fraction choose by it, so records with the same
  texts share their fate, even under different system messages.
- `exact_identity` covers the extras too. --dedup drops by it.

Stored datasets depend on every detail of both. A change needs a new revision, in `tasks/build/revisions.py`.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from shardmill.chat.cells import parse_cell, without_nulls
from shardmill.chat.conversation import as_messages, as_turns
from shardmill.format.arrays import Array
from shardmill.options.shape import ColumnRole
from shardmill.records.batch import Values, as_list
from shardmill.records.tokens import Tokens

SPEAKERS = {
    ColumnRole.TEXT: "user",
    ColumnRole.PROMPT: "user",
    ColumnRole.COMPLETION: "assistant",
    ColumnRole.CHOSEN: "assistant",
    ColumnRole.REJECTED: "assistant",
    ColumnRole.TARGET: "assistant",
    ColumnRole.PAIR: "assistant",
}
"""Who says each of a record's texts, when the record is seen as a conversation."""


def content_hashes(columns: Sequence[Values], seed: int, *, may_hold_messages: bool) -> Array:
    """Return 64 bits for each record, from its values in these columns alone."""
    lists = [as_list(column) for column in columns]
    if may_hold_messages:
        lists = [[_normalize_messages(value) for value in values] for values in lists]
    return _hash_each(map(_as_bytes, zip(*lists, strict=True)), seed)


def token_hashes(tokens: Tokens, seed: int) -> Array:
    """Return 64 bits for each record of a source that has ids in place of texts."""
    return _hash_each((tokens.document(row).tobytes() for row in range(len(tokens))), seed)


def canonical_record(record: Mapping[ColumnRole, Any], *, is_chat: bool) -> dict[ColumnRole, Any]:
    """Return a record with each text as a list of messages, and without the extras that are empty.

    It raises BadConversation for a record that can't be read as one.
    """
    canonical: dict[ColumnRole, Any] = {}
    for role, value in record.items():
        if role is ColumnRole.MESSAGES:
            canonical[role] = without_nulls(as_messages(value))
        elif role in SPEAKERS and is_chat:
            canonical[role] = without_nulls(as_turns(value, role, SPEAKERS[role]))
        elif role in SPEAKERS:
            canonical[role] = [{"role": SPEAKERS[role], "content": value or ""}]
        elif value is not None and value != "":
            canonical[role] = without_nulls(parse_cell(value))
    return canonical


def exact_identity(canonical: Mapping[ColumnRole, Any]) -> str:
    """Return a text that is equal for two records only if they are exact duplicates.

    Records of one plain text don't come here, since that text serves as their identity.
    """
    return json.dumps(canonical, sort_keys=True, ensure_ascii=False, default=str)


def _normalize_messages(value: Any) -> Any:
    """Return messages as JSON Lines would give them, though CSV holds them as text and Parquet fills in nulls."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        parsed = parse_cell(value)
        if isinstance(parsed, list) and parsed and all(isinstance(item, dict) for item in parsed):
            value = parsed
    return without_nulls(value)


def _as_bytes(values: tuple[Any, ...]) -> bytes:
    if len(values) == 1 and isinstance(values[0], str):
        return values[0].encode()
    return json.dumps(values, sort_keys=True, default=str).encode()


def _hash_each(contents: Iterable[bytes], seed: int) -> Array:
    return np.fromiter((xxhash.xxh3_64_intdigest(content, seed) for content in contents), np.uint64)
