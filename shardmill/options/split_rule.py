"""The rule of --split-by, which names a training split for each value of a column, or for each range of a number."""

import hashlib
import math
import re
import struct
from bisect import bisect_right
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from shardmill.errors import UsageError
from shardmill.format.splits import TRAIN

MOST_SPLITS = 128

_WITHOUT_VALUE = "null"
_PLAIN_VALUE = re.compile(r"[\w.-]{0,59}[\w-]")
_OTHER_CHARACTERS = re.compile(r"[^\w-]+")
_LONGEST_STEM = 40
_HASH_DIGITS = 6


@dataclass(frozen=True)
class SplitRule:
    """A column, and the numbers at which its buckets meet. With no `edges`, each value has a split of its own."""

    column: str
    edges: tuple[float, ...] = ()

    def split_of(self, value: Any) -> str:
        """Return the split of a record with this value. Raise `ValueError`, with the reason, if it has none."""
        if isinstance(value, str):
            value = value.strip()
        if value is None or value == "" or value != value:  # Only NaN differs from itself.
            return f"{TRAIN}_{_WITHOUT_VALUE}"
        if isinstance(value, list | dict | bytes):
            raise ValueError(f'"{self.column}" is no single text or number, so --split-by has no split for it')
        return f"{TRAIN}_{self._bucket_of(value) if self.edges else _name_of(value)}"

    def check_splits(self, splits: Collection[str]) -> None:
        """Raise if a version's training splits are too many, or show that no record had the column."""
        if len(splits) > MOST_SPLITS:
            raise too_many_splits(self.column)
        if list(splits) == [self.split_of(None)]:
            raise UsageError(f'no training record has a value in "{self.column}". Check the name in --split-by.')

    def _bucket_of(self, value: Any) -> str:
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            raise ValueError(f'"{self.column}" is no number, so --split-by has no bucket for it') from None
        if math.isnan(number):
            return _WITHOUT_VALUE
        return self._bucket_names[bisect_right(self.edges, self._edges_as_float32.get(number, number))]

    @cached_property
    def _bucket_names(self) -> list[str]:
        edges = [_number_text(edge) for edge in self.edges]
        return [f"under_{edges[0]}", *(f"{low}_to_{high}" for low, high in pairwise(edges)), f"from_{edges[-1]}"]

    @cached_property
    def _edges_as_float32(self) -> dict[float, float]:
        """Each edge, by what a float32 column makes of it. A score of 0.7 is a little less than that there."""
        return {struct.unpack("f", struct.pack("f", edge))[0]: edge for edge in self.edges if abs(edge) < 1e38}


def parse_split_rule(text: str) -> SplitRule:
    """Return the rule that is written as COLUMN, or as COLUMN:0.3,0.7."""
    column, has_edges, edges_text = text.strip().rpartition(":")
    if not has_edges:
        return SplitRule(edges_text)
    try:
        edges = tuple(float(edge) for edge in edges_text.split(","))
    except ValueError:
        edges = ()
    is_rising = all(low < high for low, high in pairwise(edges))
    if not column.strip() or not edges or not is_rising or not all(map(math.isfinite, edges)):
        raise UsageError(f"--split-by {text} is neither COLUMN, nor a column with rising numbers, as in score:0.3,0.7.")
    if len(edges) >= MOST_SPLITS:
        raise UsageError(f"--split-by makes at most {MOST_SPLITS} splits. Give fewer numbers.")
    return SplitRule(column.strip(), edges)


def too_many_splits(column: str) -> UsageError:
    return UsageError(
        f'"{column}" has more than {MOST_SPLITS} values, and --split-by makes at most that many splits. If it is a '
        f"number, give the edges of some buckets, as in {column}:0.3,0.7. Otherwise group its values in a --transform."
    )


def _name_of(value: Any) -> str:
    """Return a value as a part of a split's name. One that must be changed for that gets a hash, to stay apart."""
    if isinstance(value, bool):
        return str(value).lower()
    text = _number_text(value) if isinstance(value, float) else str(value)
    if _PLAIN_VALUE.fullmatch(text) and text != _WITHOUT_VALUE:
        return text
    stem = _OTHER_CHARACTERS.sub("_", text)[:_LONGEST_STEM].strip("_")
    return f"{stem}-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:_HASH_DIGITS]}"


def _number_text(number: float) -> str:
    return repr(number).removesuffix(".0").replace("+", "")
