"""What curation sees of a record: one text, however many columns or turns hold it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from shardmill.chat.cells import strings_in
from shardmill.chat.template import BadConversation
from shardmill.common.text import common_length
from shardmill.format.arrays import Array, byte_values, from_numpy, offsets, running_total, string_array, to_numpy
from shardmill.options.shape import ColumnRole
from shardmill.records.batch import Values, as_list
from shardmill.records.identity import SPEAKERS, canonical_record, exact_identity

_SHORT = 200  # characters
_SYSTEM_SPEAKERS = ("system", "developer")
_PART_OF_THE_PROMPT = (ColumnRole.INPUT, ColumnRole.HISTORY, ColumnRole.DOCUMENTS)


@dataclass(frozen=True)
class Documents:
    """The documents of a batch. Each array has one item for each, and the texts are Arrow strings.

    For records of a single text, `bodies`, `wholes` and `identities` are all that text.
    """

    rows: Array
    """The number of each one's record, in the batch as it came to curation."""
    bodies: pa.Array
    """The text to judge. It lacks system messages and tools, which a whole source may share."""
    wholes: pa.Array
    """The text with the system messages and tools."""
    identities: pa.Array
    """These are equal for exact duplicates, and null where there is no text."""
    salts: Array
    """Two documents can be near-duplicates only if these hashes are equal."""
    sizes: Array
    """The bytes of each whole text."""
    trained: pa.Array | None = None
    """For records with several texts, a list of those that are trained on. Near-duplicates are alike in each."""

    @classmethod
    def of_texts(cls, texts: pa.Array, rows: Array | None = None) -> "Documents":
        filled = texts.fill_null("") if texts.null_count else texts
        return cls(
            rows=np.arange(len(texts)) if rows is None else rows,
            bodies=filled,
            wholes=filled,
            identities=texts,
            salts=np.zeros(len(texts), np.uint64),
            sizes=np.diff(offsets(filled)),
        )

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, mask: Array) -> "Documents":
        """Return the documents for which the mask is true."""
        if mask.all():
            return self
        chosen = from_numpy(mask)
        bodies = self.bodies.filter(chosen)

        def filtered(texts: pa.Array) -> pa.Array:
            return bodies if texts is self.bodies else texts.filter(chosen)  # The same array is not copied twice.

        return Documents(
            rows=self.rows[mask],
            bodies=bodies,
            wholes=filtered(self.wholes),
            identities=filtered(self.identities),
            salts=self.salts[mask],
            sizes=self.sizes[mask],
            trained=None if self.trained is None else filtered(self.trained),
        )

    @property
    def has_text(self) -> Array:
        return to_numpy(self.identities.is_valid())

    @cached_property
    def hashes(self) -> Array:
        """A hash of 128 bits for each identity, as a row of two uint64."""
        data = byte_values(self.identities).tobytes()
        edges = offsets(self.identities)
        spans = pairwise((edges - edges[0]).tolist())
        digests = [xxhash.xxh3_128_digest(data[start:end]) for start, end in spans]
        return np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2)


class _Document(NamedTuple):
    """One record's item in each field of `Documents`. Its salt is still the text that will be hashed."""

    body: str
    whole: str
    identity: str
    trained: list[str]
    salt: str


def read_documents(columns: Mapping[ColumnRole, Values], *, is_chat: bool) -> tuple[Documents, dict[int, str]]:
    """Return the documents of a batch's columns, and a reason for each row that is no conversation and so has none.

    The caller must remove those rows from the batch, since the documents are numbered without them.
    """
    if set(columns) == {ColumnRole.TEXT}:
        return Documents.of_texts(columns[ColumnRole.TEXT]), {}
    found: list[_Document] = []
    reasons = {}
    for row, values in enumerate(zip(*map(as_list, columns.values()), strict=True)):
        try:
            canonical = canonical_record(dict(zip(columns, values, strict=True)), is_chat=is_chat)
        except BadConversation as error:
            reasons[row] = str(error)
        else:
            found.append(_as_document(canonical))
    wholes = string_array([document.whole for document in found])
    trained_edges = running_total(np.array([len(document.trained) for document in found], np.int64))
    trained_texts = string_array([text for document in found for text in document.trained])
    documents = Documents(
        rows=np.arange(len(found)),
        bodies=string_array([document.body for document in found]),
        wholes=wholes,
        identities=string_array([document.identity for document in found]),
        salts=np.array([xxhash.xxh3_64_intdigest(document.salt.encode()) for document in found], np.uint64),
        sizes=np.diff(offsets(wholes)),
        trained=pa.ListArray.from_arrays(from_numpy(trained_edges.astype(np.int32)), trained_texts),
    )
    return documents, reasons


def _as_document(canonical: Mapping[ColumnRole, Any]) -> _Document:
    said = list(_texts_by_speaker(canonical))
    system_text = "\n\n".join(text for speaker, text in said if speaker in _SYSTEM_SPEAKERS)
    body = "\n\n".join(text for speaker, text in said if text and speaker not in _SYSTEM_SPEAKERS)
    trained = _trained_texts(canonical)
    # A short exchange may be about what its system message holds. With a short answer, such as a label, a few words of
    # a long prompt may be all that sets two records apart. And one word can turn a short answer into its opposite. So
    # those must be equal, and not just alike.
    exact_system_text = system_text if len(body) < _SHORT else ""
    exact_body = body if sum(map(len, trained)) < _SHORT else ""
    exact_turns = [text if len(text) < _SHORT else "" for text in trained]
    return _Document(
        body=_encodable(body),
        whole=_encodable(f"{system_text}\n\n{body}" if system_text else body),
        identity=_encodable(exact_identity(canonical)),
        trained=[_encodable(text) for text in trained],
        salt=_encodable("\0".join([exact_system_text, exact_body, *exact_turns])),
    )


def _trained_texts(canonical: Mapping[ColumnRole, Any]) -> list[str]:
    """Return the text of each of the assistant's turns, but not of those in a prompt."""
    turns_by_column = {
        column: [_text_of(message) for message in messages if message["role"] == "assistant"]
        for column, messages in canonical.items()
        if column is ColumnRole.MESSAGES or SPEAKERS.get(column) == "assistant"
    }
    if ColumnRole.CHOSEN in canonical and ColumnRole.PROMPT not in canonical:
        # The prompt is then what the two sides start with.
        chosen, rejected = ("\n\n".join(turns) for turns in turns_by_column.values())
        prompt_length = common_length(chosen, rejected)
        return [chosen[prompt_length:], rejected[prompt_length:]]
    return [text for turns in turns_by_column.values() for text in turns]


def _text_of(message: dict[str, Any]) -> str:
    return "\n\n".join(strings_in(message | {"role": None}, keys=False))


def _texts_by_speaker(canonical: Mapping[ColumnRole, Any]) -> Iterator[tuple[str, str]]:
    """Yield every text of a record, with the role of the message that holds it."""
    for column, value in canonical.items():
        if column is ColumnRole.MESSAGES or column in SPEAKERS:
            for message in value:
                for text in strings_in(message | {"role": None}, keys=False):
                    yield message["role"], text
        else:
            speaker = "user" if column in _PART_OF_THE_PROMPT else "system"
            for text in strings_in(value, keys=False):
                yield speaker, text


def _encodable(text: str) -> str:
    """Spell out half of a surrogate pair, which JSON within a cell can hold and UTF-8 can't."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
