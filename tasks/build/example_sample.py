"""Choose an even sample of each reason's drops as they come by, without knowing how many will come.

The n-th drop of a reason gets a random number that depends only on n and the shard. The sample is the drops with the
lowest numbers, so it doesn't depend on where batches end.
"""

import math
from collections import Counter
from typing import Generic, TypeVar

import numpy as np
import xxhash

from shardmill.common.text import MIB
from shardmill.format.dropped import EXAMPLES
from shardmill.format.fates import Fate
from shardmill.reader.order.hashing import hashes
from shardmill.tasks.plan.shards import Shard

T = TypeVar("T")

_EXAMPLES_OF_A_DATASET = 1500
_BYTES_FOR_AN_EXAMPLE = 2 * MIB
_MOST_FOR_SIZE = 64


def example_budget(shard: Shard, share_of_build: float) -> int:
    """Return how many examples a shard may store, over all reasons.

    It gets its share of the dataset's, and a few for its size, for the reasons that are common only in it.
    """
    return math.ceil(
        _EXAMPLES_OF_A_DATASET * share_of_build + min(shard.weight / _BYTES_FOR_AN_EXAMPLE, _MOST_FOR_SIZE)
    )


class ExampleSample(Generic[T]):
    """Holds at most `budget` examples, shared evenly among the reasons, and at least one of each."""

    def __init__(self, shard: Shard, budget: int) -> None:
        self._budget = budget
        self._seed = xxhash.xxh3_64_intdigest(shard.label.encode())
        self._seen = Counter[Fate]()
        self._most_of_a_reason = EXAMPLES
        self._chosen: dict[Fate, list[tuple[int, T]]] = {}  # each example after its number, the lowest first

    def wanted(self, fate: Fate, count: int) -> dict[int, int]:
        """Return the random number of each of the next `count` drops that would enter the sample, by its index."""
        seen = self._seen[fate]
        numbers = hashes(np.arange(seen, seen + count), self._seed)
        indices = np.argsort(numbers)[: self._most_of_a_reason]
        chosen = self._chosen.get(fate, [])
        if len(chosen) >= self._most_of_a_reason:
            indices = indices[numbers[indices] < np.uint64(chosen[-1][0])]
        return dict(zip(indices.tolist(), numbers[indices].tolist(), strict=True))

    def add(self, fate: Fate, count: int, examples: list[tuple[int, T]]) -> None:
        """Take note of `count` drops. `examples` are those that were `wanted`, each after its random number."""
        self._seen[fate] += count
        if not examples:
            return
        chosen = self._chosen.setdefault(fate, [])
        chosen += examples
        chosen.sort(key=lambda example: example[0])
        while self._most_of_a_reason > 1 and self._size() > self._budget:
            self._most_of_a_reason -= 1
        for of_reason in self._chosen.values():
            del of_reason[self._most_of_a_reason :]

    def examples(self) -> list[T]:
        return [example for fate in sorted(self._chosen) for _, example in self._chosen[fate]]

    def _size(self) -> int:
        return sum(min(count, self._most_of_a_reason) for count in self._seen.values())
