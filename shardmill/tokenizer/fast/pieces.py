"""tokie, for the WordPiece tokenizers of BERT's kind and the Unigram ones of XLM-R's and T5's.

Where it differs from `tokenizers` depends on the tokenizer's normalizer, so no list can be made beforehand. Instead the
two are compared on each code point when it is first met.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.format.arrays import Array, running_total, string_array
from shardmill.records.tokens import Tokens
from shardmill.tokenizer.reference import Outline, Reference

# tokie has other code for a text that is all ASCII, and for long stretches of it.
_CONTEXTS = (
    "{0}",
    "{0}a{0}b {0} A{0}{0} 1{0}. " + "x " * 32 + "y{0}z" + " x" * 32,
    "e{0}\u0301 a\u0315{0}\u0323 你{0} {0}a",
)
_SAME, _UNTRIED, _DIFFERENT = 0, 1, 2


def is_known_to_tokie(outline: Outline) -> bool:
    """It loads others too, but guesses at their parts."""
    match outline.normalizer, outline.pre_tokenizer:
        case {"type": "BertNormalizer"}, {"type": "BertPreTokenizer"}:
            return outline.model.max_input_chars_per_word == 100
        case {"type": "Precompiled"}, {"pretokenizers": [{"type": "WhitespaceSplit"}, {"type": "Metaspace"}]}:
            return outline.model.unk_id is not None and not outline.model.byte_fallback
    return False


class Tokie:
    name, memory_per_byte = "tokie", 24

    def __init__(self, reference: Reference) -> None:
        import tokie

        self._reference, self._verdicts = reference, np.full(0x110000, _UNTRIED, np.uint8)
        self._space = reference.tokenizer.token_to_id("▁")
        fields = reference.fields() | {"truncation": None, "padding": None}
        with _seeing_one_core(), _as_a_file(msgspec.json.encode(fields)) as path:
            self._backend: Any = tokie.Tokenizer.from_json(path)
            self.encode(string_array(["a b " * 8192] * 4))

    def reload(self) -> None:
        """Its cache has a fixed size."""

    def doubtful(self, texts: pa.Array) -> Array:
        sure_ascii = bytes(np.flatnonzero(self._verdicts[:128] == _SAME).tolist())
        rests = [text.translate(None, sure_ascii).decode() for text in texts.cast(pa.large_binary()).to_pylist()]
        points = np.frombuffer("".join(rests).encode("utf-32-le"), np.uint32)
        places = np.flatnonzero(self._verdicts.take(points) != _SAME)
        unsure = points[places]
        self._compare(np.unique(unsure[self._verdicts[unsure] == _UNTRIED]))
        different = places[self._verdicts[unsure] == _DIFFERENT]
        return np.unique(np.cumsum(list(map(len, rests))).searchsorted(different, side="right"))

    def _compare(self, points: Array) -> None:
        for start in range(0, len(points), 2000):
            block = points[start : start + 2000]
            texts = string_array([context.format(chr(point)) for point in block.tolist() for context in _CONTEXTS])
            ours, theirs = self.encode(texts), self._reference.encode(texts)
            self._verdicts[block] = _SAME
            for row in () if ours.equals(theirs) else range(len(texts)):
                if not np.array_equal(ours.document(row), theirs.document(row)):
                    self._verdicts[block[row // len(_CONTEXTS)]] = _DIFFERENT

    def encode(self, texts: pa.Array) -> Tokens:
        ids, lengths = self._backend.encode_batch_flat(texts.to_pylist(), add_special_tokens=False)
        tokens = Tokens(ids.view(np.int32), running_total(lengths.astype(np.int64)))
        # It gives a lone space for a text that the normalizer leaves nothing of.
        lone = np.flatnonzero(lengths == 1)
        if len(blank := lone[tokens.ids[tokens.edges[lone]] == self._space]):
            return tokens.replaced(blank, self._reference.encode(texts.take(pa.array(blank))))
        return tokens


@contextmanager
def _seeing_one_core() -> Iterator[None]:
    """tokie counts the cores once, and from then on starts a thread for each, in every worker. It has no setting."""
    if not hasattr(os, "sched_setaffinity"):  # macOS
        yield
        return
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {sorted(cores)[os.getpid() % len(cores)]})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


@contextmanager
def _as_a_file(data: bytes) -> Iterator[str]:
    """tokie loads only from a path. On Linux this one's file is in memory."""
    in_memory = hasattr(os, "memfd_create")
    with open(os.memfd_create("tokenizer"), "w+b") if in_memory else tempfile.TemporaryFile() as file:
        file.write(data)
        file.seek(0)
        yield f"/dev/fd/{file.fileno()}"
