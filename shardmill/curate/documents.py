"""What curation sees of a record: one text, however many columns or turns hold it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from shardmill.chat.conversation import as_messages, as_turns, parse_cell, strings_in, without_nulls
from shardmill.chat.template import BadConversation
from shardmill.format.arrays import Array, byte_values, from_numpy, offsets, string_array, to_numpy
from shardmill.records.batch import Values, as_list

_ROLES = {"prompt": "user", "completion": "assistant", "chosen": "assistant", "rejected": "assistant"}
_ROLES |= {"text": "user", "target": "assistant", "pair": "assistant"}
_SHORT = 200  # characters


@dataclass(frozen=True)
class Documents:
    rows: Array  # of their records in the batch
    bodies: pa.Array  # without system messages and tools, which a whole source may share
    wholes: pa.Array  # with them
    identities: pa.Array  # equal for exact duplicates, and null where there is no text
    salts: Array  # equal for near-duplicates
    answers: pa.Array | None = None  # of records with several texts; alike for near-duplicates

    @classmethod
    def of_texts(cls, texts: pa.Array, rows: Array | None = None) -> "Documents":
        filled = texts.fill_null("") if texts.null_count else texts
        rows = np.arange(len(texts)) if rows is None else rows
        return cls(rows, filled, filled, texts, np.zeros(len(texts), np.uint64))

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, mask: Array) -> "Documents":
        if mask.all():
            return self
        chosen, fields = from_numpy(mask), ["bodies", "wholes", "identities", *["answers"] * (self.answers is not None)]
        distinct = {id(getattr(self, name)): getattr(self, name) for name in fields}  # mostly they are one array
        taken = {key: texts.filter(chosen) for key, texts in distinct.items()}
        arrays = {name: taken[id(getattr(self, name))] for name in fields}
        return replace(self, rows=self.rows[mask], salts=self.salts[mask], **arrays)

    @property
    def sizes(self) -> Array:
        return np.diff(offsets(self.wholes))

    @property
    def has_text(self) -> Array:
        return to_numpy(self.identities.is_valid())

    @cached_property
    def hashes(self) -> Array:
        """128 bits of each identity, as two numbers."""
        data, edges = byte_values(self.identities).tobytes(), offsets(self.identities)
        digests = [xxhash.xxh3_128_digest(data[start:end]) for start, end in pairwise((edges - edges[0]).tolist())]
        return np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2)


def read_documents(columns: Mapping[str, Values], *, is_chat: bool) -> tuple[Documents, dict[int, str]]:
    """`columns` are named for what they hold. A record that is no conversation gets a reason in place of a document."""
    if set(columns) == {"text"}:
        return Documents.of_texts(columns["text"]), {}
    found, reasons = [], {}
    for row, values in enumerate(zip(*map(as_list, columns.values()), strict=True)):
        try:
            found.append(_read_parts(dict(zip(columns, values, strict=True)), is_chat))
        except BadConversation as error:
            reasons[row] = str(error)
    *texts, salts = (_encodable([parts[field] for parts in found]) for field in range(5))
    hashes = np.array([xxhash.xxh3_64_intdigest(salt.encode()) for salt in salts], np.uint64)
    bodies, wholes, identities, answers = map(string_array, texts)
    return Documents(np.arange(len(found)), bodies, wholes, identities, hashes, answers), reasons


def _encodable(texts: list[str]) -> list[str]:
    """JSON within a cell can spell half of a surrogate pair."""
    return [text if text.isascii() else text.encode(errors="backslashreplace").decode() for text in texts]


def _read_parts(record: dict[str, Any], is_chat: bool) -> tuple[str, str, str, str, str]:
    parts: dict[str, Any] = {}
    said: list[tuple[str, str]] = []  # by role
    for name, value in record.items():
        if name == "messages" or name in _ROLES:
            if not is_chat:
                turns = [{"role": _ROLES[name], "content": value or ""}]
            else:
                turns = as_messages(value) if name == "messages" else as_turns(value, name, _ROLES[name])
            parts[name] = turns = without_nulls(turns)
            said += [(turn["role"], text) for turn in turns for text in strings_in(turn | {"role": None}, keys=False)]
        elif value is not None and value != "":
            parts[name] = without_nulls(parse_cell(value))
            role = "user" if name in ("input", "history") else "system"
            said += [(role, text) for text in strings_in(parts[name], keys=False)]
    setting = "\n\n".join(text for role, text in said if role in ("system", "developer"))
    body = "\n\n".join(text for role, text in said if text and role not in ("system", "developer"))
    answers = "\n\n".join(text for role, text in said if role == "assistant")
    # A short exchange may be about what its system message holds. And with a short answer, such as a label, a few words
    # of a long prompt may be all that sets two records apart. So those must be equal, and not just alike.
    salt = f"{setting if len(body) < _SHORT else ''}\0{body if len(answers) < _SHORT else ''}"
    whole = f"{setting}\n\n{body}" if setting else body
    return body, whole, json.dumps(parts, sort_keys=True, ensure_ascii=False, default=str), answers, salt
