"""Batches of data that another tool has tokenized, with its labels, its masks and its other lists."""

import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill import Dataset, Mix, ShardmillError, Stream
from tests.support.building import build

IGNORED = -100


def saved(path, records, schema=None):
    pq.write_table(pa.Table.from_pylist(records, schema), path, row_group_size=7)
    return Dataset.from_parquet(path)


def first_batch(dataset, batch_size=2, **options):
    batch = next(iter(Stream(dataset, batch_size, shuffle=False, **options)))
    return {name: values.tolist() for name, values in batch.items()}


def generated(rng, columns, first_id=1):
    """Return records whose ids are all different, and the ids that are trained on."""
    records, trained = [], set()
    for number in range(40):
        ids = list(range(first_id + 20 * number, first_id + 20 * number + rng.randint(2, 9)))
        switches = {name: [int(rng.random() < 0.8) for _ in ids] for name in columns}
        trained.update(token for token, *flags in zip(ids, *switches.values(), strict=True) if all(flags))
        if "attention_mask" in columns and not switches["attention_mask"][0]:  # Padding on the left has its own test.
            switches["attention_mask"][0] = 1
            trained.update(ids[:1] if all(flags[0] for flags in switches.values()) else [])
        if "labels" in columns:
            switches["labels"] = [token if on else IGNORED for token, on in zip(ids, switches["labels"], strict=True)]
        records.append({"input_ids": ids, **switches})
    return records, trained


WAYS_TO_MASK = [
    ["labels"],
    ["assistant_masks"],
    ["completion_mask"],
    ["loss_mask"],
    ["attention_mask"],
    ["labels", "completion_mask"],
    ["loss_mask", "assistant_masks", "attention_mask"],
]


@pytest.mark.parametrize("seq_len", [None, 5])
@pytest.mark.parametrize("others", [None, [], ["labels"], ["completion_mask"]])
@pytest.mark.parametrize("columns", WAYS_TO_MASK, ids="+".join)
def test_labels_leave_out_padding_and_all_that_the_data_masks(tmp_path, columns, others, seq_len):
    rng = random.Random(0)
    records, trained = generated(rng, columns)
    source = saved(tmp_path / "a.parquet", records)
    if others is not None:
        more_records, more_trained = generated(rng, others, first_id=1001)
        source = Mix({source: 1, saved(tmp_path / "b.parquet", more_records): 1})
        trained |= more_trained

    checked = 0
    for batch in Stream(source, 4, seq_len, columns=["input_ids", "labels"]):
        for ids, labels in zip(batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True):
            # Nothing predicts the first token of a sample or of a document, and a document's first id ends in 1.
            is_first = [place == 0 or token % 20 == 1 for place, token in enumerate(ids)]
            for token, label, first in zip(ids, labels, is_first, strict=True):
                if not first or seq_len:
                    assert label == (token if token in trained and not first else IGNORED)
                    checked += 1
    assert checked > 100


@pytest.mark.parametrize("name", ["labels", "assistant_masks", "completion_mask", "attention_mask"])
def test_sequences_come_with_what_masks_them(tmp_path, name):
    records = [{"input_ids": [1, 2, 3], name: [1, 0, 1]}, {"input_ids": [4, 5, 6], name: [0, 1, 1]}]
    build(saved(tmp_path / "a.parquet", records).files, tmp_path / "built")
    expected = [[IGNORED, 0, 1, IGNORED, 1, 1]] if name == "labels" else [[1, 0, 1, 0, 1, 1]]
    with pytest.raises(ShardmillError, match=r"pass Dataset.from_parquet\(dataset.files\)"):
        Stream(tmp_path / "built", seq_len=6)
    dataset = Dataset.from_parquet(Dataset(tmp_path / "built").files)
    assert first_batch(dataset, 1, seq_len=6) == {"input_ids": [[1, 2, 3, 4, 5, 6]], name: expected}


@pytest.mark.parametrize("kind", [pa.int64(), pa.int8(), pa.uint16()])
def test_targets_of_another_length_are_padded_with_ignored_labels(tmp_path, kind):
    schema = pa.schema({"input_ids": pa.list_(pa.int32()), "labels": pa.list_(kind)})
    records = [{"input_ids": [1, 2], "labels": [0, 7, 8]}, {"input_ids": [3], "labels": [9]}]
    dataset = saved(tmp_path / "a.parquet", records, schema)
    assert first_batch(dataset) == {
        "input_ids": [[1, 2], [3, 0]],
        "labels": [[0, 7, 8], [9, IGNORED, IGNORED]],
        "attention_mask": [[1, 1], [1, 0]],
    }
    with pytest.raises(ShardmillError, match=r'a.parquet has a row whose "labels" and input_ids differ'):
        first_batch(dataset, 1, seq_len=2)


def test_rows_of_one_fixed_length_are_masked_too(tmp_path):
    schema = pa.schema(dict.fromkeys(["input_ids", "attention_mask"], pa.list_(pa.int32(), 3)))
    dataset = saved(tmp_path / "a.parquet", [{"input_ids": [1, 2, 9], "attention_mask": [1, 1, 0]}], schema)
    assert first_batch(dataset, 1, columns=["labels"]) == {"labels": [[IGNORED, 2, IGNORED]]}


def test_other_lists_come_with_their_lengths(tmp_path):
    records = [{"input_ids": [1], "tags": [0, 3, 0], "x": [0.5]}, {"input_ids": [2, 3], "tags": [0], "x": []}]
    dataset = saved(tmp_path / "a.parquet", records)
    batch = first_batch(dataset, 3, drop_last=False)
    assert list(batch) == ["input_ids", "tags", "tags_lengths", "x", "x_lengths", "attention_mask", "sample_mask"]
    assert (batch["tags_lengths"], batch["x_lengths"]) == ([3, 1, 0], [1, 0, 0])
    assert first_batch(dataset, columns=["tags"]) == {"tags": [[0, 3, 0], [0, 0, 0]], "tags_lengths": [3, 1]}
    assert first_batch(dataset, columns=["input_ids_lengths"]) == {"input_ids_lengths": [1, 2]}


def test_a_stored_column_keeps_a_name_that_lengths_would_have(tmp_path):
    dataset = saved(tmp_path / "a.parquet", [{"x": [1, 2], "x_lengths": 7}])
    assert first_batch(dataset, 1) == {"x": [[1, 2]], "x_lengths": [7]}


def test_rows_that_trl_has_packed_keep_their_documents_apart(tmp_path):
    records = [{"input_ids": [1, 2, 3, 4], "seq_lengths": [2, 2]}, {"input_ids": [5, 6, 7], "seq_lengths": [3]}]
    assert first_batch(saved(tmp_path / "a.parquet", records), columns=["labels", "position_ids"]) == {
        "labels": [[IGNORED, 2, IGNORED, 4], [IGNORED, 6, 7, IGNORED]],
        "position_ids": [[0, 1, 0, 1], [0, 1, 2, 0]],
    }
    records[0]["seq_lengths"] = [2, 1]
    with pytest.raises(ShardmillError, match="don't add up"):
        first_batch(saved(tmp_path / "b.parquet", records), columns=["labels"])


def test_positions_that_restart_keep_documents_apart(tmp_path):
    packed = saved(tmp_path / "a.parquet", [{"input_ids": [1, 2, 3, 4], "position_ids": [0, 1, 0, 1]}] * 2)
    plain = saved(tmp_path / "b.parquet", [{"input_ids": [5, 6, 7, 8]}] * 2)
    expected = {"labels": [[IGNORED, 2, IGNORED, 4]], "position_ids": [[0, 1, 0, 1]]}
    for seq_len in (None, 4):
        assert first_batch(packed, 1, seq_len=seq_len, columns=list(expected)) == expected
    mixed = first_batch(Mix({packed: 1, plain: 1}), columns=["position_ids"])
    assert sorted(mixed["position_ids"]) == [[0, 1, 0, 1], [0, 1, 2, 3]]


@pytest.mark.parametrize("seq_len", [None, 4])
def test_stored_padding_stays_masked_in_a_mix(tmp_path, seq_len):
    padded = saved(tmp_path / "a.parquet", [{"input_ids": [0, 0, 3, 4], "attention_mask": [0, 0, 1, 1]}] * 2)
    plain = saved(tmp_path / "b.parquet", [{"input_ids": [5, 6, 7, 8]}] * 2)
    for columns in (None, ["attention_mask"]):
        mixed = first_batch(Mix({padded: 1, plain: 1}), seq_len=seq_len, columns=columns)
        assert sorted(mixed["attention_mask"]) == [[0, 0, 1, 1], [1, 1, 1, 1]]


def test_a_joined_document_starts_after_its_padding(tmp_path):
    records = [{"input_ids": [0, 0, 3, 4], "attention_mask": [0, 0, 1, 1]}, {"input_ids": [0], "attention_mask": [0]}]
    assert first_batch(saved(tmp_path / "a.parquet", records), 1, seq_len=5, columns=["labels", "position_ids"]) == {
        "labels": [[IGNORED, IGNORED, IGNORED, 4, IGNORED]],
        "position_ids": [[0, 1, 0, 1, 0]],
    }


@pytest.mark.parametrize("labels", [1, [8, 9]])
def test_classes_and_tags_are_never_replaced_in_a_mix(tmp_path, labels):
    labelled = saved(tmp_path / "a.parquet", [{"input_ids": [1, 2], "labels": labels}] * 4)
    plain = saved(tmp_path / "b.parquet", [{"input_ids": [1, 2]}] * 4)
    with pytest.raises(ShardmillError, match="Mix datasets of one kind"):
        list(Stream(Mix({labelled: 1, plain: 1}), 2, columns=["input_ids", "labels"]))
