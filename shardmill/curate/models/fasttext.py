"""Score texts with a supervised fastText model.

Planning reads the file's layout itself. Loading a model takes gigabytes, and the library hangs on a file that is cut
off in one place, and gives wrong scores for one that is cut off in another.
"""

import mmap
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

from shardmill.common.text import MIB, listed
from shardmill.common.watchdog import beat
from shardmill.curate.models import Scorer
from shardmill.errors import UsageError, import_extra

_MAGIC = struct.pack("<i", 793712314)
_SUPERVISED = 3
_LABEL_PREFIX = "__label__"
_CENTROIDS = 256
_FLOAT_BYTES = 4
# A dictionary's entry is its word, a NUL, a count of 8 bytes, and a byte that says whether it is a label.
_AFTER_WORD = 10
_MEMORY_PER_WORD = 256
_MEMORY_OF_LIBRARY = 16 * MIB


class FastTextModel(NamedTuple):
    """What planning learns of a model's file."""

    label: str  # the one whose probability is the score, as the model spells it
    memory: int


def import_fasttext() -> Any:
    return import_extra("fasttext", "fasttext", "this model is run by fastText")


def inspect_fasttext(path: Path, label: str | None) -> FastTextModel:
    """Raise unless the file is a whole classifier that has this label, with or without fastText's prefix."""
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise UsageError("it is no fastText model. Unpack it, or run git lfs pull, or name a classifier's folder.")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                words, labels = _read_layout(_Cursor(data))
            except (struct.error, ValueError, OverflowError):
                raise UsageError("the fastText model is cut off or damaged. Copy it again.") from None
    import_fasttext()
    by_short_name = {name.removeprefix(_LABEL_PREFIX): name for name in labels}
    found = by_short_name.get((label or "").removeprefix(_LABEL_PREFIX))
    if found is None:
        raise UsageError(f"add one of the model's labels, after a colon. It has {listed(sorted(by_short_name))}.")
    return FastTextModel(found, memory=path.stat().st_size + words * _MEMORY_PER_WORD + _MEMORY_OF_LIBRARY)


def load_fasttext(path: Path, label: str) -> Scorer:
    model = import_fasttext().load_model(str(path))

    def score(text: str) -> float:
        labels, probabilities = model.predict(text.replace("\n", " "), k=-1)
        beat()
        # A hierarchical softmax leaves out the labels that have next to no chance.
        return float(probabilities[labels.index(label)]) if label in labels else 0.0

    return lambda texts: [score(text) for text in texts]


class _Cursor:
    """Moves through a file, and raises `ValueError` or `struct.error` past its end."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        self.position = 0

    def read(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self.data, self.position)
        self.position += struct.calcsize(f"<{layout}")
        return values

    def skip(self, size: int) -> None:
        self.position += size
        if size < 0 or self.position > len(self.data):
            raise ValueError

    def skip_words(self, count: int) -> None:
        entries = re.compile(rb"(?:[^\0]*+.{%d}){%d}+" % (_AFTER_WORD, count), re.DOTALL).match(
            self.data, self.position
        )
        if entries is None:
            raise ValueError
        self.position = entries.end()

    def read_word(self) -> str:
        start = self.position
        self.skip_words(1)
        return self.data[start : self.position - _AFTER_WORD].decode(errors="replace")


def _read_layout(cursor: _Cursor) -> tuple[int, list[str]]:
    """Go through a model's file to its end. Return the number of its words, and its labels."""
    _magic, _version, *arguments, _sampling = cursor.read("2i12id")
    kind_of_model = arguments[7]
    if kind_of_model != _SUPERVISED:
        raise UsageError("this fastText model has word vectors, and no labels. Name a supervised one.")
    _entries, words, label_count, _tokens, pruned = cursor.read("3i2q")
    cursor.skip_words(words)
    labels = [cursor.read_word() for _ in range(label_count)]
    cursor.skip(8 * max(pruned, 0))
    (is_quantized,) = cursor.read("?")
    _skip_matrix(cursor, is_quantized=is_quantized)
    (is_output_quantized,) = cursor.read("?")
    _skip_matrix(cursor, is_quantized=is_quantized and is_output_quantized)
    return words, labels


def _skip_matrix(cursor: _Cursor, *, is_quantized: bool) -> None:
    if not is_quantized:
        rows, columns = cursor.read("2q")
        cursor.skip(rows * columns * _FLOAT_BYTES)
        return
    has_norms, rows, _columns, code_bytes = cursor.read("?2qi")
    for codes in [code_bytes, rows] if has_norms else [code_bytes]:
        cursor.skip(codes)
        dimension, *_ = cursor.read("4i")
        cursor.skip(dimension * _CENTROIDS * _FLOAT_BYTES)
