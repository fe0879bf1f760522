"""Find the test item that each of a version's examples of contamination matches.

The workers' index has only hashes. So the test files are read once more, when the version is published.
"""

from functools import partial

import numpy as np

from shardmill.curate.contamination import LEAST_WORDS
from shardmill.curate.eval_sets import list_test_files, read_test_texts
from shardmill.explore.examples import DroppedFinder
from shardmill.explore.version import Version
from shardmill.format.arrays import Array, string_array
from shardmill.format.fates import Fate
from shardmill.format.matched_items import MatchedItems
from shardmill.pipeline.planning import redacted, stages_of
from shardmill.tasks.plan.planner import Plan

_STAGE = "decontaminate"
_SHOWN_BEFORE = 200  # bytes of a long item
_SHOWN = 1000


def find_matched_items(plan: Plan, version: Version) -> MatchedItems:
    rows = [row for row in version.manifest.funnel if row.stage == _STAGE]
    fates = [Fate(_STAGE, loss.reason) for row in rows for loss in row.dropped]
    examples = DroppedFinder(version).sample(fates) if fates else []
    passages = list({dropped.evidence.passage for _, dropped in examples if dropped.evidence})
    if not passages:
        return {}
    finder = _ItemFinder(passages)
    for source in plan.job.curate.decontaminate:
        for file in list_test_files(source, plan.job.source_options).used:
            for found in read_test_texts(file, plan.open, plan.job.read):
                finder.search(found.texts + found.questions)
    redact = partial(redacted, stages_of(plan.recipe))
    return {passage: redact(item) for passage, (_, item) in finder.best.items()}


class _ItemFinder:
    """Each passage starts with the words that it shares with an item. The item that shares the most wins."""

    def __init__(self, passages: list[str]) -> None:
        from shardmill.curate.compiled.shingles import hash_words

        words = hash_words(string_array(passages))
        openings = _openings(words.hashes)
        self._passages: dict[int, list[tuple[str, Array]]] = {}  # each with its words, by the hash of its opening
        for passage, start, end in zip(passages, words.edges[:-1], words.edges[1:], strict=True):
            if end - start >= LEAST_WORDS:
                self._passages.setdefault(int(openings[start]), []).append((passage, words.hashes[start:end]))
        self.best: dict[str, tuple[int, str]] = {}  # by passage, the number of shared words and the item

    def search(self, items: list[str]) -> None:
        from shardmill.curate.compiled.shingles import PUNCTUATIONS, hash_words

        wanted = np.array(list(self._passages), np.uint64)
        for punctuation in PUNCTUATIONS:
            words = hash_words(string_array(items), punctuation)
            openings = _openings(words.hashes)
            for start in np.flatnonzero(np.isin(openings, wanted)).tolist():
                item = int(words.edges.searchsorted(start, "right")) - 1
                rest_of_item = words.hashes[start : words.edges[item + 1]]
                for passage, passage_words in self._passages[int(openings[start])]:
                    shared = _common_length(rest_of_item, passage_words)
                    if shared > self.best.get(passage, (LEAST_WORDS - 1, ""))[0]:
                        self.best[passage] = (shared, _excerpt(items[item], int(words.places[start])))


def _openings(words: Array) -> Array:
    """Return a hash of the `LEAST_WORDS` words from each word on."""
    count = max(len(words) - LEAST_WORDS + 1, 0)
    hashes = np.zeros(count, np.uint64)
    for offset in range(LEAST_WORDS):
        hashes = hashes * np.uint64(31) + words[offset : offset + count]
    return hashes


def _common_length(words: Array, others: Array) -> int:
    count = min(len(words), len(others))
    return int(np.append(words[:count] != others[:count], True).argmax())


def _excerpt(item: str, match_start: int) -> str:
    """Return an item, or of a long one the part around the match."""
    data = item.encode()
    start = 0 if len(data) <= _SHOWN else max(match_start - _SHOWN_BEFORE, 0)
    text = data[start : start + _SHOWN].decode(errors="ignore")
    return ("…" if start else "") + text + ("…" if start + _SHOWN < len(data) else "")
