"""tokie, the fast engine for WordPiece tokenizers like BERT's, and for Unigram ones like XLM-R's and T5's.

Where it differs from `tokenizers` depends on the tokenizer's normalizer, so no list can be made beforehand. Instead the
two are compared on each code point when it is first met.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.format.arrays import Array, running_total, string_array
from shardmill.records.tokens import NO_WRAPPING, Tokens, Wrapping
from shardmill.tokenizer.reference import Outline, Reference

# A character is tried in each of these texts. tokie has other code for a text that is all ASCII, and for long
# stretches of it.
_CONTEXTS = (
    "{0}",
    "{0}a{0}b {0} A{0}{0} 1{0}. " + "x " * 32 + "y{0}z" + " x" * 32,
    "e{0}\u0301 a\u0315{0}\u0323 你{0} {0}a",
)
_CODE_POINTS = 0x110000
_POINTS_PER_TRIAL = 2000

# These are the verdicts on a code point.
_SAME = 0
_UNTRIED = 1
_DIFFERENT = 2


def is_known_to_tokie(outline: Outline) -> bool:
    """Return whether tokie runs this kind of tokenizer rightly. It loads others too, but guesses at their parts."""
    match outline.normalizer, outline.pre_tokenizer:
        case {"type": "BertNormalizer"}, {"type": "BertPreTokenizer"}:
            return outline.model.max_input_chars_per_word == 100
        case {"type": "Precompiled"}, {"pretokenizers": [{"type": "WhitespaceSplit"}, {"type": "Metaspace"}]}:
            return outline.model.unk_id is not None and not outline.model.byte_fallback
    return False


class Tokie:
    """Runs a WordPiece or Unigram tokenizer with tokie. See `FastEngine` for the methods."""

    name = "tokie"
    memory_per_byte = 24

    def __init__(self, reference: Reference) -> None:
        import tokie

        self._reference = reference
        self._verdicts = np.full(_CODE_POINTS, _UNTRIED, np.uint8)
        self._space_id = reference.tokenizer.token_to_id("▁")
        fields = reference.fields() | {"truncation": None, "padding": None}
        with _seeing_one_core(), _as_a_file(msgspec.json.encode(fields)) as path:
            self._backend: Any = tokie.Tokenizer.from_json(path)
            self.encode(string_array(["a b " * 8192] * 4))  # A batch this large makes it count the cores now.

    def reload(self) -> None:
        """Do nothing, since tokie's cache has a fixed size."""

    def doubtful(self, texts: pa.Array) -> Array:
        # Most characters are ASCII ones that have passed their trial. Deleting those leaves few to look up.
        trusted_ascii = bytes(np.flatnonzero(self._verdicts[:128] == _SAME).tolist())
        encoded_texts = texts.cast(pa.large_binary()).to_pylist()
        remainders = [text.translate(None, delete=trusted_ascii).decode() for text in encoded_texts]
        points = np.frombuffer("".join(remainders).encode("utf-32-le"), np.uint32)

        untrusted_positions = np.flatnonzero(self._verdicts.take(points) != _SAME)
        untrusted_points = points[untrusted_positions]
        untried_points = np.unique(untrusted_points[self._verdicts[untrusted_points] == _UNTRIED])
        for start in range(0, len(untried_points), _POINTS_PER_TRIAL):
            self._try_points(untried_points[start : start + _POINTS_PER_TRIAL])

        doubtful_positions = untrusted_positions[self._verdicts[untrusted_points] == _DIFFERENT]
        text_ends = np.cumsum([len(remainder) for remainder in remainders])
        return np.unique(text_ends.searchsorted(doubtful_positions, side="right"))

    def _try_points(self, points: Array) -> None:
        """Encode each code point in every context with both engines, and record the verdicts."""
        texts = string_array([context.format(chr(point)) for point in points.tolist() for context in _CONTEXTS])
        actual = self.encode(texts)
        expected = self._reference.encode(texts)
        self._verdicts[points] = _SAME
        if actual.equals(expected):
            return
        for row in range(len(texts)):
            if not np.array_equal(actual.document(row), expected.document(row)):
                self._verdicts[points[row // len(_CONTEXTS)]] = _DIFFERENT

    def encode(self, texts: pa.Array, wrapping: Wrapping = NO_WRAPPING) -> Tokens:
        ids, lengths = self._backend.encode_batch_flat(texts.to_pylist(), add_special_tokens=False)
        tokens = Tokens(ids.view(np.int32), running_total(lengths.astype(np.int64)))
        # tokie gives a lone space for a text that the normalizer leaves nothing of. `tokenizers` does those again.
        one_token_rows = np.flatnonzero(lengths == 1)
        their_ids = tokens.ids[tokens.edges[one_token_rows]]
        lone_space_rows = one_token_rows[their_ids == self._space_id]
        if len(lone_space_rows) > 0:
            tokens = tokens.replaced(lone_space_rows, self._reference.encode(texts.take(pa.array(lone_space_rows))))
        return tokens.wrapped(*wrapping)


@contextmanager
def _seeing_one_core() -> Iterator[None]:
    """Hide all cores but one during a block.

    tokie counts the cores once, and from then on starts a thread for each, in every worker. It has no setting.
    """
    if not hasattr(os, "sched_setaffinity"):  # macOS lacks it.
        yield
        return
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[os.getpid() % len(cores)]})  # Workers that start together get different ones.
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


@contextmanager
def _as_a_file(data: bytes) -> Iterator[str]:
    """Give the path of a temporary file with this content, since tokie loads only from a path."""
    with _temporary_file() as file:
        file.write(data)
        file.seek(0)
        yield f"/dev/fd/{file.fileno()}"


def _temporary_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # On Linux the file can stay in memory.
        return open(os.memfd_create("tokenizer"), "w+b")
    return tempfile.TemporaryFile()
