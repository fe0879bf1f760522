"""What a seed draws: a corpus, the names of its splits, its records' shape, a container and a build's options.

Each choice has a generator of its own, so a new option leaves the rest of every case as it was.
"""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from tests.support.prose import ENGLISH, GERMAN
from tests.together.vocabulary import LARGEST_NUMBER

CONTAINERS = ("folder", "zip", "tar", "shuffled tar", "dataset")
FORMATS = ("jsonl", "jsonl.gz", "csv", "parquet")

TRAINING_SPLITS = ("train", "train_sft", "sft_train")
HELD_OUT_SPLITS = ("validation", "test", "test_sft", "holdout")

# Each shape's flags, with the columns that they name.
SHAPES = {
    "text": {"text_column": "text"},
    "chat": {"messages_column": "messages"},
    "completion": {"prompt_column": "prompt", "completion_column": "completion"},
    "preference": {"prompt_column": "prompt", "chosen_column": "chosen", "rejected_column": "rejected"},
    "target": {"text_column": "text", "target_column": "summary"},
    "pair": {"text_column": "text", "pair_column": "hypothesis"},
}

BROKEN = "a line that is no record"
FOREIGN_SENTENCE = GERMAN  # --language drops the records that have it.
TEST_ITEM = ENGLISH  # --decontaminate drops the records that have it.
BLOCKED_HOST = "www.blocked.example"  # hosts.txt covers it.
EMAIL = "ada@mill.org"


@dataclass(frozen=True)
class File:
    split: str
    number: int
    format: str
    records: list  # Each is BROKEN, or a dict of an id and the shape's columns.

    @property
    def name(self):
        return f"{self.split}-{self.number:05}-of-00009.{self.format}"


@dataclass(frozen=True)
class Case:
    seed: int
    shape: str
    container: str
    splits: list[str]
    has_split_flags: bool  # Whether --split names each split. Otherwise the files' names do.
    options: dict = field(default_factory=dict)
    files: list[File] = field(default_factory=list)  # They are in the order in which a folder's files are read.

    @property
    def columns(self):
        return list(SHAPES[self.shape].values())

    def generator(self, purpose):
        return generator(self.seed, purpose)

    def describe(self):
        lines = [
            f"Seed {self.seed}. Run it alone with: SHARDMILL_SEEDS={self.seed} pytest tests/together",
            f"shape:     {self.shape}",
            f"container: {self.container}",
            f"splits:    {', '.join(self.splits)}, named by {'--split' if self.has_split_flags else 'their files'}",
            f"options:   {self.options}",
        ]
        for file in self.files:
            lines.append(file.name)
            lines += [f"    {json.dumps(record)}" for record in file.records]
        return "\n".join(lines)


def generator(seed, purpose):
    return random.Random(f"{seed} {purpose}")


def draw(seed):
    splits = _draw_splits(generator(seed, "splits"))
    # Files' names show splits only if there are several, of which one starts with "train".
    can_be_named_by_files = len(splits) > 1 and any(split.startswith("train") for split in splits)
    has_split_flags = not can_be_named_by_files or generator(seed, "split flags").random() < 0.2
    case = Case(
        seed=seed,
        shape=generator(seed, "shape").choice(["text", "text", "chat", *SHAPES]),
        container=generator(seed, "container").choice(CONTAINERS),
        splits=splits if has_split_flags else sorted(splits),
        has_split_flags=has_split_flags,
    )
    for option in OPTIONS:
        chance = generator(seed, option.name)
        if option.is_allowed(case) and chance.random() < option.share:
            case = replace(case, options=case.options | option.draw(chance, case))
    if "score" in case.options and "pack" in case.options:  # A packed row has no place for a score that is only stored.
        case = replace(case, options=case.options | _draw_where(None, case))
    if "extract" in case.options and not _stores_its_texts(case):
        case = replace(case, options=case.options | {"keep": ["id", "text"]})
    return replace(case, files=_draw_files(case))


def _draw_splits(chance):
    training = chance.choice(
        [["train"], ["train"], ["train_sft"], ["sft_train"], ["train", "train_sft"], ["sft_train", "train"]]
    )
    splits = training + chance.sample(HELD_OUT_SPLITS, chance.choice([0, 1, 1, 2, 2]))
    chance.shuffle(splits)
    return splits


# Options


class Option(NamedTuple):
    name: str
    share: float  # This share of the cases that allow it get it.
    draw: Callable  # It takes a generator and the case, and returns the option with any that go with it.
    is_allowed: Callable = lambda case: True  # The case has only the options that are listed before this one.


def _one_of(name, *values):
    return lambda chance, case: {name: chance.choice(values)}


def is_tokenized(case):
    return "no_tokenize" not in case.options


def _allows_stride(case):
    return "max_length" in case.options and case.shape in ("text", "pair")


def _allows_pack(case):
    return is_tokenized(case) and case.shape in ("text", "chat", "completion")


def _allows_extract(case):
    # Pages are sampled by their HTML, of which the oracle knows nothing.
    return case.shape == "text" and "sample" not in case.options


def _stores_its_texts(case):
    return is_tokenized(case) or case.options.get("keep") != ["id"]


def _draw_where(chance, case):
    return {"where": ["grade != 2", "digits >= 6"] if "score" in case.options else ["grade != 2"]}


def _draw_keep(chance, case):
    return {"keep": chance.choice([["id"], ["id", *case.columns]])}


def _draw_sample(chance, case):
    return {"sample": chance.choice([0.5, 0.8]), "seed": chance.randrange(3)}


def _draw_filter(chance, case):
    """Leave only the rules on short lines and empty texts, which are easy to predict."""
    rules = dict.fromkeys(["line_punct_ratio", "char_dup_ratio", "list_ratio"], "off")
    return {"filter": ["fineweb"], "thresholds": rules | {"short_line_length": chance.choice([8, 11])}}


OPTIONS = [
    Option("no_tokenize", 0.25, _one_of("no_tokenize", True)),
    Option("transform", 0.25, _one_of("transform", f"{Path(__file__).with_name('transform.py')}:rewrite_batch")),
    Option("sample", 0.3, _draw_sample),
    Option("validation_fraction", 0.4, _one_of("validation_fraction", 0.25, 0.4)),
    Option("extract", 0.3, _one_of("extract", "resiliparse"), _allows_extract),
    Option("block_urls", 0.12, _one_of("block_urls", [str(Path(__file__).with_name("hosts.txt"))])),
    Option("language", 0.12, _one_of("language", ["en", "unknown"])),
    Option("filter", 0.12, _draw_filter),
    Option("decontaminate", 0.12, _one_of("decontaminate", [str(Path(__file__).with_name("evals.txt"))])),
    Option("dedup", 0.35, _one_of("dedup", "exact")),
    Option("max_tokens", 0.4, _one_of("max_tokens", *range(80, 250)), is_tokenized),
    Option("max_length", 0.4, _one_of("max_length", *range(8, 16)), is_tokenized),
    Option("stride", 0.5, _one_of("stride", 0, 1, 3), _allows_stride),
    Option("pack", 0.3, _one_of("pack", 12, 20, 64), _allows_pack),
    Option("keep", 0.45, _draw_keep, lambda case: "pack" not in case.options),
    Option("score", 0.2, _one_of("score", [f"digits={Path(__file__).with_name('transform.py')}:count_digits"])),
    Option("where", 0.2, _draw_where),
    Option("mask_pii", 0.2, _one_of("mask_pii", True), _stores_its_texts),
    Option("keep_dropped", 0.3, _one_of("keep_dropped", True)),
    Option("split_by", 0.25, _one_of("split_by", "grade", "grade:2")),
    Option("shard_size", 0.5, _one_of("shard_size", 500, 1200, 3000)),
]


# The corpus


def _draw_files(case):
    chance = case.generator("corpus")
    records = _Records(case, chance)
    # A column of conversations has another type in each format, and a dataset stores it with one.
    formats = [chance.choice(FORMATS)] if case.shape == "chat" else FORMATS
    files = []
    for split in case.splits:
        is_training = split in TRAINING_SPLITS
        for number in range(chance.randint(2, 3) if is_training else chance.randint(1, 2)):
            file_format = chance.choice(formats)
            drawn = [records.new()]
            drawn += [records.any(file_format) for _ in range(chance.randint(5, 14))]
            files.append(File(split, number, file_format, drawn))
    return files


class _Records:
    """Draws the records of one corpus, many of which repeat an earlier one of any split."""

    def __init__(self, case, chance, id_prefix="r"):
        self._case = case
        self._chance = chance
        self._forms = case.generator(f"forms of {id_prefix}")
        self._grades = case.generator(f"grades of {id_prefix}")
        self._id_prefix = id_prefix
        self._count = 0
        self._earlier = []

    def any(self, file_format):
        kinds = {"new": 10, "copy": 2, "copy with another id": 3, "relative": 2, "blank": 1, "broken": 1}
        (kind,) = self._chance.choices(list(kinds), list(kinds.values()))
        if kind == "copy":
            return self._chance.choice(self._earlier)
        if kind == "copy with another id":
            return self._chance.choice(self._earlier) | {"id": self._new_id()}
        if kind == "relative":
            return self._relative()
        # The manual doesn't say what --no-tokenize does with a blank record of several texts.
        if kind == "blank" and (is_tokenized(self._case) or self._case.shape == "text"):
            return self._blank(file_format)
        if kind == "broken" and file_format != "parquet":
            return BROKEN
        return self.new()

    def new(self):
        record = {"id": self._new_id()} | {column: self._value(column) for column in self._case.columns}
        record |= self._grade()
        if "rejected" in record and self._forms.random() < 0.1:
            record["rejected"] = record["chosen"]
        self._earlier.append(record)
        return record

    def _relative(self):
        """Return a record that differs from an earlier one only in its last text, and so is no copy."""
        record = self._chance.choice(self._earlier) | {"id": self._new_id()}
        column = self._case.columns[-1]
        if column == "messages":
            record[column] = [*record[column][:-1], {"role": "assistant", "content": self._numbers(6)}]
        else:
            record[column] += " " + self._numbers(2)
        self._earlier.append(record)
        return record

    def _blank(self, file_format):
        blanks = [[]] if self._case.shape == "chat" else ["", "  "]
        # CSV has no null. And where a null text isn't stored, the columns that are stored identify its record.
        is_text_known = is_tokenized(self._case) or self._case.options.get("keep") != ["id"]
        blanks.append(None if is_text_known and file_format != "csv" else "")
        return {"id": self._new_id()} | dict.fromkeys(self._case.columns, self._chance.choice(blanks)) | self._grade()

    def _grade(self):
        """Return the columns for --split-by, --where and --block-urls. They are text, which every format can hold."""
        options = self._case.options
        columns = {"grade": self._grades.choice("123")} if options.keys() & {"split_by", "where"} else {}
        if "block_urls" in options:
            columns["url"] = f"https://{self._grades.choice([BLOCKED_HOST, 'a.example', 'b.example'])}/page"
        return columns

    def _new_id(self):
        self._count += 1
        return f"{self._id_prefix}{self._count}"

    def _value(self, column):
        if column == "messages":
            return self._conversation()
        if column == "prompt":
            return self._opening(8) + " "  # The answer is joined to it with nothing between them.
        if column == "text" and "extract" in self._case.options and self._forms.random() < 0.5:
            return f"<p>{self._opening(20)}"
        if column == "text":
            return self._opening(20 if self._case.shape == "text" else 8)
        first_word = {"chosen": "1 ", "rejected": "2 "}.get(column, "")
        return first_word + self._numbers(10)

    def _conversation(self):
        messages = []
        if self._chance.random() < 0.2:
            messages.append({"role": "system", "content": self._numbers(2)})
        messages.append({"role": "user", "content": self._opening(4)})
        if self._chance.random() < 0.3:
            # In Parquet, this weight gives every other message a null one.
            messages.append({"role": "assistant", "content": self._numbers(2), "weight": self._chance.choice([0, 1])})
            messages.append({"role": "user", "content": self._numbers(2)})
        messages.append({"role": "assistant", "content": self._numbers(6)})
        if self._forms.random() < 0.1:
            messages[-1]["masked"] = True  # Often this leaves nothing to train on.
        return messages

    def _opening(self, most_words):
        (sentence,) = self._chance.choices(["", f"{FOREIGN_SENTENCE} ", f"{TEST_ITEM} "], [12, 1, 1])
        if "mask_pii" in self._case.options and self._forms.random() < 0.3:
            sentence += f"{EMAIL} "
        return sentence + self._numbers(most_words)

    def _numbers(self, most_words):
        count = self._chance.randint(1, most_words)
        return " ".join(str(self._chance.randint(1, LARGEST_NUMBER)) for _ in range(count))


def other_records(case, count):
    """Return sound records of the case's shape, with ids that its corpus doesn't have."""
    records = _Records(case, case.generator("other records"), id_prefix="other")
    return [records.new() for _ in range(count)]


# Edits

EDITS = ("append records", "remove records", "change a record", "add a file", "remove a file")


def draw_edit(case):
    return case.generator("kind of edit").choice(EDITS)


def files_before_edit(case):
    """Return the files of which the case's edit makes its corpus."""
    chance = case.generator("edit")
    edit = draw_edit(case)
    files = list(case.files)
    place = chance.randrange(len(files))
    file = files[place]
    if edit == "add a file":
        # A training split has several files, so it doesn't vanish with one.
        files.remove(chance.choice([file for file in files if file.split in TRAINING_SPLITS]))
        return files

    # These records hide their copies from --dedup until the edit takes them away.
    copies = [chance.choice(files).records[0] for _ in range(3)]
    if edit == "append records":
        files[place] = replace(file, records=file.records[:3])
    elif edit == "remove records":
        files[place] = replace(file, records=copies + file.records)
    elif edit == "change a record":
        files[place] = replace(file, records=other_records(case, 1) + file.records[1:])
    else:
        files.append(replace(file, number=8, records=copies))
    return files
