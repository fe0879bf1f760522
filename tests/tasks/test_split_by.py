"""--split-by, apart from how it goes with other options, which the test of features together covers."""

import pyarrow as pa
import pytest

import shardmill
from shardmill.errors import ShardmillError, UsageError
from shardmill.options.job import SPLIT_NAME
from shardmill.options.split_rule import MOST_SPLITS, SplitRule
from tests.support.building import build, column, job, rejects, write
from tests.support.files import parquet


def records_with(values):
    return [{"text": str(number), "about": {"topic": value}} for number, value in enumerate(values, 1)]


def numbers_by_split(built, output):
    return {split: [ids[0] for ids in column(output, split=split)] for split in built.manifest.splits}


def test_each_value_has_a_split_however_a_file_spells_it(tmp_path, numbers):
    source = write(tmp_path / "in.jsonl", records_with(["news", 3, None, " news", 3.0, "3", True, "", [1]]))
    held_out = {"test": [str(write(tmp_path / "more.jsonl", records_with([[1]])))]}
    built = build(source, tmp_path / "out", numbers, split_by="about.topic", max_rejected=1, splits=held_out)
    assert numbers_by_split(built, tmp_path / "out") == {
        "train_news": [1, 4],
        "train_3": [2, 5, 6],
        "train_null": [3, 8],
        "train_true": [7],
        "test": [1],
    }
    assert ["no single text or number" in reject.reason for reject in rejects(tmp_path / "out")] == [True]
    assert not built.warnings

    namespace = {}
    exec(built.summary.partition("Read it with:")[2], namespace)
    assert len(namespace["stream"].stats()["epochs"]) == 4


def test_values_that_cannot_be_names_stay_apart():
    values = ["C++", "C#", "C_", "a b", "a_b", "a/b", "..", "../..", "null", None, "é" * 99, "é" * 100, "\ud800", "a."]
    splits = [SplitRule("x").split_of(value) for value in values]
    assert len(set(splits)) == len(values)
    assert all(SPLIT_NAME.fullmatch(split) and len(split.encode()) < 255 for split in splits)


@pytest.mark.parametrize("kind", [pa.float32(), pa.float64(), pa.string()])
def test_a_number_on_an_edge_is_in_the_upper_bucket(tmp_path, numbers, kind):
    scores = pa.array([0.1, 0.3, 0.5, 0.7, 9, None, float("nan")]).cast(kind)
    source = write(tmp_path / "in.parquet", parquet(pa.table({"text": list("1234567"), "score": scores})))
    built = build(source, tmp_path / "out", numbers, split_by="score:0.3, 0.7", keep=["score"])
    assert numbers_by_split(built, tmp_path / "out") == {
        "train_under_0.3": [1],
        "train_0.3_to_0.7": [2, 3],
        "train_from_0.7": [4, 5],
        "train_null": [6, 7],
    }
    assert shardmill.Dataset(tmp_path / "out", "train_from_0.7").columns == ["input_ids", "score"]


def test_a_dataset_is_split_by_a_column_that_it_kept(tmp_path, numbers):
    source = write(tmp_path / "in.jsonl", [{"text": str(n), "topic": "ab"[n % 2]} for n in range(1, 5)])
    build(source, tmp_path / "whole", numbers, keep=["topic"])
    built = build(tmp_path / "whole", tmp_path / "out", no_tokenize=False, split_by="topic", pack=2)
    assert numbers_by_split(built, tmp_path / "out") == {"train_a": [2, 4], "train_b": [1, 3]}


@pytest.mark.parametrize("rule", ["score:", "score:0.7,0.3", "score:high", ":1", "score:1,1", "score:nan"])
def test_a_malformed_rule_is_refused(rule):
    with pytest.raises(UsageError, match="neither COLUMN"):
        job("in", "out", split_by=rule)


@pytest.mark.parametrize(("name", "problem"), [("topik", "topik"), ("text", "names the text itself")])
def test_a_wrong_column_is_refused(tmp_path, numbers, name, problem):
    with pytest.raises(UsageError, match=problem):
        build(write(tmp_path / "in.jsonl", records_with("ab")), tmp_path / "out", numbers, split_by=name)


def test_a_column_that_a_transform_leaves_empty_publishes_nothing(tmp_path, numbers):
    def without_topics(batch):
        return {"text": batch["text"], "topic": [None] * len(batch["text"])}

    source = write(tmp_path / "in.jsonl", records_with("ab"))
    with pytest.raises(UsageError, match='no training record has a value in "topic"'):
        build(source, tmp_path / "out", numbers, split_by="topic", transform=without_topics)


@pytest.mark.parametrize("shard_size", [500, 2**20])
def test_too_many_values_publish_nothing(tmp_path, numbers, shard_size):
    source = write(tmp_path / "in.jsonl", records_with(range(MOST_SPLITS + 1)))
    with pytest.raises(ShardmillError, match=f"more than {MOST_SPLITS} values"):
        build(source, tmp_path / "out", numbers, split_by="about.topic", shard_size=shard_size)
    assert not (tmp_path / "out/manifests").exists()


def test_the_error_for_too_little_memory_gives_enough(tmp_path, numbers):
    source = write(tmp_path / "in.jsonl", records_with(range(MOST_SPLITS)))
    with pytest.raises(ShardmillError, match="--worker-memory") as raised:
        build(source, tmp_path / "out", numbers, split_by="about.topic")
    enough = str(raised.value).partition("--worker-memory ")[2].split()[0]
    built = build(source, tmp_path / "out", numbers, split_by="about.topic", worker_memory=enough)
    assert len(built.manifest.splits) == MOST_SPLITS
