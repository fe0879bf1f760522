import json
import os
import shlex

import numpy as np
import pytest
import yaml

from shardmill.errors import DatasetError, ShardmillError, UsageError
from shardmill.storage import Location, upload
from tests.support.building import Recorder, build, column, counting, write
from tests.support.exporting import export
from tests.support.proxy import FAULTS, proxy


@pytest.fixture
def dataset(make_dataset, tmp_path):
    make_dataset(200, output=tmp_path / "set")
    return tmp_path / "set"


def contents(folder):
    folder = Location(str(folder))
    return {name: (folder / name).read() for name in folder.walk()}


def test_a_second_run_writes_only_what_is_missing(dataset, place):
    first, files = export(dataset, place, "nanotron"), contents(place)
    ids = np.frombuffer(b"".join(data for name, data in sorted(files.items()) if name.endswith(".ds")), "<u2")
    assert ids.tolist() == [token for row in column(dataset) for token in row]
    assert first.parts_written > 3
    assert first.tokens == len(ids)
    assert json.loads(files["export.json"])["is_complete"]
    (place / "train/00001.ds.index").delete()
    (place / "train/00002.ds").write(b"cut")
    (place / "train/.00002.ds.0123abcd.tmp").write(b"left by a killed worker")
    assert (export(dataset, place, "nanotron").parts_written, contents(place)) == (2, files)
    assert export(dataset, place, "nanotron").parts_written == 0


def test_faults_of_the_store_change_nothing(dataset, tmp_path, s3, s3_endpoint, quick_retries, monkeypatch):
    export(dataset, tmp_path / "plain", "megatron")
    faults = iter([fault for fault in FAULTS * 2 for fault in (None, fault, None)])
    with proxy(s3_endpoint, lambda *_: next(faults, None)) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        export(dataset, s3, "megatron")
        assert (next(faults, "all used"), contents(s3)) == ("all used", contents(tmp_path / "plain"))


def test_it_works_on_hdfs(dataset, tmp_path, hdfs):
    for output in (tmp_path / "plain", hdfs):
        export(dataset, output, "megatron")
    assert contents(hdfs) == contents(tmp_path / "plain")


def test_files_of_other_data_are_never_mixed_in(make_dataset, dataset, tmp_path):
    export(dataset, output := tmp_path / "out", "nanotron")
    make_dataset(50, output=dataset)
    with pytest.raises(UsageError, match=r"already holds an export of other data.*--replace"):
        export(dataset, output, "nanotron")
    assert export(dataset, output, "nanotron", version=1).parts_written == 0
    export(dataset, output, "nanotron", replace=True)
    export(dataset, tmp_path / "fresh", "nanotron")
    assert contents(output) == contents(tmp_path / "fresh")
    write(output / "train/mine.ds", b"ab")
    with pytest.raises(UsageError, match=r"mine\.ds, which the trainer would read too"):
        export(dataset, output, "nanotron", replace=True)


def test_a_users_own_files_are_left_alone(dataset, tmp_path):
    write(tmp_path / "out/prepare.py", "mine")
    write(tmp_path / "out/train.bin", "mine")
    with pytest.raises(UsageError, match=r"already holds train\.bin"):
        export(dataset, tmp_path / "out", "bin")
    export(dataset, tmp_path / "out", "bin", replace=True)
    assert sorted(os.listdir(tmp_path / "out")) == ["export.json", "prepare.py", "train.bin"]


@pytest.mark.parametrize("pack", [None, 16])
def test_a_loss_mask_is_kept_or_refused(tmp_path, numbers, pack):
    source = write(tmp_path / "in.jsonl", [{"q": text, "a": " 7 8"} for text in counting([2, 5, 1])])
    build(source, tmp_path / "set", numbers, prompt_column="q", completion_column="a", pack=pack)
    export(tmp_path / "set", tmp_path / "out", "nanotron")
    mask = [bit for row in column(tmp_path / "set", "loss_mask") for bit in row]
    assert list((tmp_path / "out/train/00000.ds.loss").read_bytes()) == mask
    assert (tmp_path / "out/train/00000.ds.metadata").read_text() == f"{numbers}|2\n17\n17 T"
    for to in ("megatron", "bin"):
        with pytest.raises(UsageError, match=r"can't hold loss_mask.*--tokens-only"):
            export(tmp_path / "set", tmp_path / to, to)
        assert not (tmp_path / to).exists()
        assert export(tmp_path / "set", tmp_path / to, to, tokens_only=True).tokens == 17


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": ["id"]}, "can't hold id"),
        ({"tokenizer": None}, "has no tokens"),
        ({"validation_fraction": 0.5}, "both be val.bin"),
    ],
)
def test_what_a_format_can_not_hold_is_refused(tmp_path, numbers, options, message):
    source = write(tmp_path / "in.jsonl", [{"text": text, "id": 1} for text in counting([2] * 20)])
    other = write(tmp_path / "other.jsonl", [{"text": "5", "id": 2}])
    build(source, tmp_path / "set", splits={"val": [str(other)]}, **{"tokenizer": numbers} | options)
    with pytest.raises(UsageError, match=message):
        export(tmp_path / "set", tmp_path / "out", "bin")


def test_damaged_data_is_never_exported(dataset, tmp_path):
    file = sorted(dataset.glob("data/train/*"))[1]
    file.write_bytes(file.read_bytes()[:30] + b"????" + file.read_bytes()[34:])
    with pytest.raises(DatasetError, match=f"{file.name} is damaged"):
        export(dataset, tmp_path / "out", "bin")
    assert list(contents(tmp_path / "out")) == ["export.json"]
    assert not json.loads(contents(tmp_path / "out")["export.json"])["is_complete"]


def test_a_file_of_more_than_ten_thousand_pieces_gets_larger_ones(dataset, s3, monkeypatch):
    assert upload.upload_memory(Location(s3), 10**12) * 10_000 / 5 >= 10**12
    monkeypatch.setattr(upload, "PART_SIZE", 2**28)
    with pytest.raises(ShardmillError, match=r"train\.bin has .*--worker-memory"):
        export(dataset, s3, "bin")


@pytest.fixture
def export_splits(tmp_path, numbers):
    """Export a dataset with these splits to `tmp_path / "out"`. The nth split has 10 * n tokens."""

    def run(names, to):
        splits = {}
        for number, name in enumerate(names.split(), 1):
            source = write(tmp_path / f"in/{number}.jsonl", counting([10 * number - 1]))
            splits[name] = [str(source)]
        build([], tmp_path / "set", numbers, splits=splits)
        reporter = Recorder()
        result = export(tmp_path / "set", tmp_path / "out", to, reporter=reporter)
        return result.settings, reporter.warnings

    return run


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("train", {"data": "train"}),
        ("holdout train_sft", {"data": "train_sft"}),
        ("train_gen train_sft", {"data": "train_gen train_sft"}),
        ("train train_gen", {"data": "train"}),
        ("test_sft train_sft", {"train-data": "train_sft", "test-data": "test_sft"}),
        ("dev test_sft train", {"train-data": "train", "valid-data": "dev", "test-data": "test_sft"}),
        (
            "dev test test_sft train validation",
            {"train-data": "train", "valid-data": "validation", "test-data": "test"},
        ),
        (
            "test_gen test_sft train_gen train_sft",
            {"train-data": "train_gen train_sft", "test-data": "test_gen test_sft"},
        ),
        ("test_sft", {"test-data": "test_sft"}),
        ("test validation", {"valid-data": "validation", "test-data": "test"}),
        ("holdout", {}),
    ],
)
def test_megatrons_flags_give_each_split_its_role(export_splits, tmp_path, numbers, names, expected):
    settings, _ = export_splits(names, "megatron")
    words = ["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", str(numbers)]
    for flag, splits in expected.items():
        words += [f"--{flag}-path", *(f"{tmp_path}/out/{split}-00000" for split in splits.split())]
    if "data" in expected:
        words += ["--split", "100,0,0"]
    assert shlex.split(settings.replace("\\\n", ""), comments=True) == words


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("test_sft train_sft", {"dataset_folder": "train_sft"}),
        ("test train train_gen", {"dataset_folder": "train"}),
        ("test_sft train_gen train_sft", {"dataset_folder": ["train_gen", "train_sft"], "dataset_weights": [20, 30]}),
    ],
)
def test_nanotron_trains_on_the_training_splits_by_their_size(export_splits, tmp_path, names, expected):
    settings, _ = export_splits(names, "nanotron")
    (stage,) = yaml.safe_load(settings.replace(f"{tmp_path}/out/", ""))["data_stages"]
    assert stage["data"]["dataset"] == expected


NEEDS_VALIDATION = "# nanoGPT also needs val.bin. To get one, build with --validation-fraction."


@pytest.mark.parametrize(
    ("names", "advice"),
    [
        ("train validation", []),
        ("dev train val", []),
        ("test train", [NEEDS_VALIDATION]),
        ("dev train", ["# nanoGPT opens val.bin. Have it open dev.bin instead."]),
        ("test_sft train_sft", ["# nanoGPT opens train.bin. Have it open train_sft.bin instead.", NEEDS_VALIDATION]),
        (
            "test_sft train_gen train_sft validation",
            ["# nanoGPT opens train.bin. Join these end to end to make it: train_gen.bin, train_sft.bin."],
        ),
    ],
)
def test_nanogpt_is_told_which_files_to_open(export_splits, names, advice):
    settings, _ = export_splits(names, "bin")
    assert settings.splitlines()[3:] == advice


@pytest.mark.parametrize("to", ["megatron", "nanotron", "bin"])
def test_held_out_splits_alone_are_exported_but_not_trained_on(export_splits, tmp_path, to):
    settings, warnings = export_splits("holdout test_sft", to)
    assert "# No training data is named, since every split is held out: holdout, test_sft." in settings.splitlines()
    assert warnings == ["the settings name no training data, since every split is held out: holdout, test_sft."]
    for training_setting in ("--data-path", "--train-data-path", "data_stages", "train.bin"):
        assert training_setting not in settings
    assert any(path.startswith("holdout") for path in contents(tmp_path / "out"))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("test train", []),
        ("train_gen train_sft", []),
        ("train train_gen", ["the settings train on train alone. To train on train_gen too, add those files."]),
    ],
)
def test_a_training_split_is_never_left_out_in_silence(export_splits, names, expected):
    _, warnings = export_splits(names, "megatron")
    assert warnings == expected
