"""Which seeds run, and the combinations of features that they must cover."""

import os
from functools import cache

from tests.together import cases

FIRST_SEEDS = range(10)
SLOW_SEEDS = range(10_000, 10_100)
SEARCHED_SEEDS = range(5_000)

# Some case of the default run has all the traits of each of these.
COMBINATIONS = [
    *({container} for container in cases.CONTAINERS),
    *({file_format} for file_format in cases.FORMATS),
    *({shape} for shape in cases.SHAPES),
    *({split} for split in cases.TRAINING_SPLITS + cases.HELD_OUT_SPLITS),
    *({option.name} for option in cases.OPTIONS),
    *({edit} for edit in cases.EDITS),
    *({shape, "max_length"} for shape in cases.SHAPES),
    *({shape, "no_tokenize", "validation_fraction"} for shape in cases.SHAPES),
    # The limit must spare the held-out members of an archive, and span the training splits.
    {"max_tokens", "zip", "validation", "splits named by files"},
    {"max_tokens", "shuffled tar", "test", "splits named by files"},
    {"max_tokens", "two training splits", "splits named by files"},
    {"max_tokens", "train_sft", "no split named train"},
    {"max_tokens", "validation_fraction"},
    {"max_tokens", "dedup", "shard_size"},
    # A training split needn't be named train.
    {"validation_fraction", "train_sft", "no split named train"},
    {"validation_fraction", "two training splits", "validation"},
    {"dedup", "sft_train", "test"},
    {"text", "tokenized", "train_sft", "test_sft", "no split named train", "splits named by files"},
    # A record's fate depends on neither its other columns nor how its file stores it.
    {"chat", "no_tokenize", "validation_fraction", "parquet"},
    {"chat", "no_tokenize", "sample", "csv"},
    {"chat", "tokenized", "validation_fraction", "csv"},
    {"chat", "tokenized", "sample", "parquet"},
    {"text", "no_tokenize", "validation_fraction", "keep"},
    {"validation_fraction", "dedup"},
    {"validation_fraction", "stride"},
    {"validation_fraction", "pack"},
    {"split_by", "validation_fraction", "max_tokens"},
    {"split_by", "pack"},
    {"split_by", "stride", "dedup"},
    {"pair", "stride"},
    {"chat", "pack"},
    {"transform", "dedup"},
    {"extract", "dedup"},
    {"extract", "transform"},
    {"keep_dropped", "extract", "dedup"},
    {"score", "where", "dedup"},
    {"score", "pack"},
    {"mask_pii", "no_tokenize", "chat"},
    {"mask_pii", "validation_fraction", "keep"},
]


@cache
def traits(seed):
    """Return the names of all that the seed's case has."""
    case = cases.draw(seed)
    found = {case.shape, case.container, cases.draw_edit(case), *case.splits, *case.options}
    found |= {file.format for file in case.files}
    found.add("splits named by flags" if case.has_split_flags else "splits named by files")
    if cases.is_tokenized(case):
        found.add("tokenized")
    if "train" not in case.splits:
        found.add("no split named train")
    if len(set(case.splits) & set(cases.TRAINING_SPLITS)) == 2:
        found.add("two training splits")
    return found


def uncovered(seeds):
    return [wanted for wanted in COMBINATIONS if not any(wanted <= traits(seed) for seed in seeds)]


@cache
def default_seeds():
    """Return the first seeds, and after them each one that has a combination which those before it lack."""
    seeds = list(FIRST_SEEDS)
    missing = uncovered(seeds)
    for seed in SEARCHED_SEEDS:
        if not missing:
            break
        if any(wanted <= traits(seed) for wanted in missing):
            seeds.append(seed)
            missing = uncovered(seeds)
    return seeds


def requested_seeds():
    """Return the seeds that SHARDMILL_SEEDS names, as in "17", "100-199" or "3,17", and none if it is unset."""
    seeds = []
    for span in os.environ.get("SHARDMILL_SEEDS", "").replace(",", " ").split():
        first, _, last = span.partition("-")
        seeds += range(int(first), int(last or first) + 1)
    return seeds
