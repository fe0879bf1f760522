"""A shardmill dataset as a source."""

from itertools import accumulate, pairwise

import pytest

import shardmill
from shardmill.errors import UsageError
from tests.support import chats, tokenizers
from tests.support.building import build, column, counting, number_ids, rejects, rows, write

TEXTS = counting([3, 7, 1, 5] * 10)


def documents(output, name="input_ids"):
    return sorted(
        row[name][a:b] for row in rows(output) for a, b in pairwise(accumulate(row["doc_lengths"], initial=0))
    )


@pytest.fixture
def old(tmp_path, place, numbers):
    """Its second version, with the first one's files still there."""
    build(write(tmp_path / "first.jsonl", ["999"]), place, numbers)
    source = write(tmp_path / "in.jsonl", [{"text": t, "meta": {"n": n}, "x": [n, n]} for n, t in enumerate(TEXTS)])
    held = write(tmp_path / "held.jsonl", [{"text": "5 5", "meta": {}, "x": [0, 0]}])
    build(
        source,
        place,
        numbers,
        keep=["meta"],
        tensor=["x:int8:2"],
        splits={"test": [held]},
        shard_size=500,
        replace=True,
    )
    return place


@pytest.fixture
def rebuild(tmp_path):
    return lambda sources, name="new", **options: build(sources, tmp_path / name, **{"no_tokenize": False} | options)


@pytest.mark.parametrize("part", ["", "data", "data/*/*.parquet"])
def test_its_current_version_is_copied_with_its_tokenizer_columns_and_splits(old, rebuild, tmp_path, part):
    new = rebuild(old / part).manifest
    assert [rows(tmp_path / "new", split) for split in new.splits] == [rows(old, split) for split in ("train", "test")]
    assert (new.schema[1].type, new.schema[2].tensor.shape, new.tokenizer.eos_id) == ("json", (2,), 0)


def test_it_is_packed_repacked_and_merged(old, rebuild, tmp_path, numbers):
    rebuild(old, "packed", pack=16)
    assert documents(tmp_path / "packed") == sorted(number_ids(TEXTS))
    assert rebuild(tmp_path / "packed", "same").manifest.pack == 16
    build(write(tmp_path / "more.jsonl", ["900 901"]), tmp_path / "more", numbers)
    assert rebuild([tmp_path / "packed", tmp_path / "more"], pack=64).counts.documents == 42
    assert documents(tmp_path / "new") == sorted(number_ids([*TEXTS, "900 901"]))


def test_one_split_is_taken(old, rebuild, tmp_path):
    assert list(rebuild(old / "data/test").manifest.splits) == ["train"]
    assert list(rebuild([], "named", splits={"test": [old.url]}).manifest.splits) == ["test"]
    assert column(tmp_path / "new") == column(tmp_path / "named", split="test") == [[5, 5, 0]]


def test_a_transform_gets_the_ids_and_bad_ones_are_rejected(old, rebuild, tmp_path):
    code = write(
        tmp_path / "t.py", "f = lambda b: {'input_ids': [i if len(i) > 2 else [10**6] for i in b['input_ids']]}"
    )
    rebuild(old, transform=f"{code}:f", max_length=4, max_rejected=1)
    assert column(tmp_path / "new") == [[*ids[:-1][:3], 0] for ids in number_ids(TEXTS) if len(ids) > 2]
    assert {reject.reason for reject in rejects(tmp_path / "new")} == {"input_ids holds an id that the tokenizer lacks"}


def test_masks_survive_and_merged_text_is_all_trained(rebuild, tmp_path):
    build(
        write(tmp_path / "c.jsonl", [{"m": chats.chat("Hi", "Hello!")}]),
        tmp_path / "chat",
        chats.SMOL,
        messages_column="m",
    )
    build(write(tmp_path / "t.jsonl", ["plain"]), tmp_path / "text", chats.SMOL)
    rebuild([tmp_path / "chat", tmp_path / "text"], pack=128)
    expected = [*column(tmp_path / "chat", "loss_mask"), [True] * shardmill.Dataset(tmp_path / "text").num_tokens]
    assert documents(tmp_path / "new", "loss_mask") == sorted(expected)


def test_an_untokenized_dataset_can_be_tokenized(rebuild, tmp_path, numbers):
    build(write(tmp_path / "in.jsonl", TEXTS), tmp_path / "clean")
    rebuild(tmp_path / "clean", tokenizer=numbers)
    assert column(tmp_path / "new") == number_ids(TEXTS)


def test_what_cannot_be_merged_is_refused(old, rebuild, tmp_path):
    with pytest.raises(UsageError, match="has another"):
        rebuild(old, tokenizer=tokenizers.numbers(tmp_path, 9))
    with pytest.raises(UsageError, match=r"in\.jsonl is not"):
        rebuild([old, tmp_path / "in.jsonl"])
    with pytest.raises(UsageError, match="--tokenizer NAME_OR_PATH or --no-tokenize"):
        rebuild(tmp_path / "in.jsonl")


def test_a_transform_gets_a_packed_dataset_as_documents(old, rebuild, tmp_path):
    rebuild(old, "packed", pack=16)
    code = write(tmp_path / "t.py", "f = lambda b: {'input_ids': [ids for ids in b['input_ids'] if len(ids) > 4]}")
    rebuild(tmp_path / "packed", transform=f"{code}:f")
    assert documents(tmp_path / "new") == sorted(ids for ids in number_ids(TEXTS) if len(ids) > 4)


def test_datasets_with_other_columns_are_merged_as_the_error_says(old, rebuild, tmp_path):
    rebuild(old, "packed", pack=16)
    with pytest.raises(UsageError, match=r"only some .* meta, x\. Pass --keep , "):
        rebuild([old, tmp_path / "packed"])
    rebuild([old, tmp_path / "packed"], keep=[","])
    assert sorted(column(tmp_path / "new")) == sorted(number_ids(TEXTS) * 2)


def test_packing_never_drops_a_kept_mask(tmp_path, numbers):
    source = write(tmp_path / "in.jsonl", [{"text": "1 2", "completion_mask": [0, 1, 1]}])
    build(source, tmp_path / "rows", numbers, keep=["completion_mask"])
    with pytest.raises(UsageError, match="no place for completion_mask"):
        build(tmp_path / "rows", tmp_path / "packed", no_tokenize=False, pack=8)
