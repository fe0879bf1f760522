import json
import os
import pickle
import shlex

import numpy as np
import pytest
import yaml

import shardmill
from shardmill.errors import DatasetError, ShardmillError, UsageError
from shardmill.storage import Location, upload
from shardmill.tasks.export import shuffled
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
    first, files = export(dataset, place, "nanotron", shuffle=False), contents(place)
    ids = np.frombuffer(b"".join(data for name, data in sorted(files.items()) if name.endswith(".ds")), "<u2")
    assert ids.tolist() == [token for row in column(dataset) for token in row]
    assert first.parts_written > 3
    assert first.tokens == len(ids)
    assert json.loads(files["export.json"])["is_complete"]
    (place / "train/00001.ds.index").delete()
    (place / "train/00002.ds").write(b"cut")
    (place / "train/.00002.ds.0123abcd.tmp").write(b"left by a killed worker")
    assert (export(dataset, place, "nanotron", shuffle=False).parts_written, contents(place)) == (2, files)
    assert export(dataset, place, "nanotron", shuffle=False).parts_written == 0


@pytest.mark.parametrize("path", ["train-00000.idx", "train/00000.ds.index", "train/00000.ds.metadata"])
@pytest.mark.parametrize("size", [0, 16, -8, -1])
def test_a_side_file_that_is_cut_off_is_written_again(dataset, tmp_path, path, size):
    to = "megatron" if path.endswith(".idx") else "nanotron"
    export(dataset, output := tmp_path / "out", to)
    files = contents(output)
    write(output / path, files[path][:size])
    assert (export(dataset, output, to).parts_written, contents(output)) == (1, files)


@pytest.mark.parametrize("replace", [False, True])
def test_an_export_that_is_killed_as_it_changes_files_never_says_complete(dataset, tmp_path, monkeypatch, replace):
    export(dataset, output := tmp_path / "out", "megatron")
    if not replace:
        (output / "train-00001.idx").unlink()
    delete = Location.delete
    monkeypatch.setattr(Location, "delete", lambda self: (delete(self), 1 / 0))
    with pytest.raises((ZeroDivisionError, ShardmillError)):
        export(dataset, output, "bin" if replace else "megatron", replace=replace, retries=0)
    assert not json.loads(contents(output)["export.json"])["is_complete"]


def nanotrons_documents(folder):
    documents = []
    for path in sorted(folder.glob("*.ds")):
        ends = np.fromfile(f"{path}.index", "<u8")
        documents += [document.tolist() for document in np.split(np.fromfile(path, "<u2"), ends[:-1].astype(int))]
    return documents


@pytest.mark.parametrize("window", [9000, 2**28])
@pytest.mark.parametrize("pack", [None, 32])
def test_a_shuffled_export_has_the_readers_order(make_dataset, tmp_path, monkeypatch, window, pack):
    monkeypatch.setattr(shuffled, "DEFAULT_WINDOW", window)
    dataset = make_dataset(400, output=tmp_path / "set", pack=pack, validation_fraction=0.1)
    for seed in (None, 7):
        result = export(tmp_path / "set", output := tmp_path / f"seed{seed}", "nanotron", seed=seed)
        stream = shardmill.Stream(dataset, 1, seed=seed or 0, shuffle_window=window, columns=["input_ids"])
        documents = nanotrons_documents(output / "train")
        assert [token for ids in documents for token in ids if token] == [
            token for batch in stream for token in batch["input_ids"][0].tolist() if token
        ]
        assert all(0 not in ids[:-1] for ids in documents)
        assert sum(map(len, documents)) == dataset.num_tokens
        assert (len(list(output.glob("train/*.ds"))) > 1) == (window == 9000)
        assert export(tmp_path / "set", output, "nanotron", seed=seed).parts_reused == result.parts_written
    held_out = [token for ids in nanotrons_documents(output / "validation") for token in ids]
    assert held_out == [token for row in column(tmp_path / "set", split="validation") for token in row]

    export(tmp_path / "set", tmp_path / "bin", "bin", seed=7)
    assert np.fromfile(tmp_path / "bin/train.bin", "<u2").tolist() == [token for ids in documents for token in ids]
    with pytest.raises(UsageError, match="in another format or order"):
        export(tmp_path / "set", output, "nanotron", seed=8)


def test_a_window_that_a_worker_cannot_hold_is_refused(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(shuffled, "_BYTES_TO_SHUFFLE_A_ROW", 2**23)
    with pytest.raises(UsageError, match=r"--worker-memory .* or --no-shuffle"):
        export(dataset, tmp_path / "out", "nanotron")


def test_nanogpt_finds_the_folder_and_the_vocabulary(dataset, tmp_path):
    """Its train.py runs a config, and then works out these two."""
    config = {"dataset": "openwebtext"}
    exec(export(dataset, tmp_path / "out", "bin").settings, config)
    data_dir = os.path.join("data", config["dataset"])
    with open(os.path.join(data_dir, "meta.pkl"), "rb") as file:
        assert pickle.load(file)["vocab_size"] == shardmill.Dataset(dataset).vocab_size
    assert os.path.exists(os.path.join(data_dir, "train.bin"))


def test_an_export_from_before_there_was_a_meta_file_only_gets_that(dataset, tmp_path):
    export(dataset, output := tmp_path / "out", "bin")
    files = contents(output)
    (output / "meta.pkl").unlink()
    claim = json.loads(files["export.json"])
    write(
        output / "export.json",
        json.dumps({key: claim[key] for key in claim if key not in ("seed", "dataset")} | {"files": ["train.bin"]}),
    )
    assert (export(dataset, output, "bin").parts_written, contents(output)) == (0, files)


def test_the_settings_say_what_a_trainer_needs_for_s3(dataset, s3):
    megatron = shlex.split(export(dataset, f"{s3}/a", "megatron").settings.replace("\\\n", ""))
    assert {"--object-storage-cache-path", "--no-mmap-bin-files"} <= set(megatron)
    assert "# nanoGPT can't read s3://" in export(dataset, f"{s3}/b", "bin").settings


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
    assert sorted(os.listdir(tmp_path / "out")) == ["export.json", "meta.pkl", "prepare.py", "train.bin"]


@pytest.mark.parametrize("pack", [None, 16])
def test_a_loss_mask_is_left_out_only_on_request(tmp_path, numbers, pack):
    source = write(tmp_path / "in.jsonl", [{"q": text, "a": " 7 8"} for text in counting([2, 5, 1])])
    build(source, tmp_path / "set", numbers, prompt_column="q", completion_column="a", pack=pack)
    for to in ("megatron", "nanotron", "bin"):
        with pytest.raises(UsageError, match=r"can't hold loss_mask.*--tokens-only"):
            export(tmp_path / "set", tmp_path / to, to)
        assert not (tmp_path / to).exists()
        assert export(tmp_path / "set", tmp_path / to, to, tokens_only=True).tokens == 17
    assert (tmp_path / "nanotron/train/00000.ds.metadata").read_text() == f"{numbers}|2\n17\n17 T"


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
        words.append(f"--{flag}-path")
        for split in splits.split():
            if " " in splits:  # Several are weighed by their tokens.
                words.append(str(10 * (names.split().index(split) + 1)))
            words.append(f"{tmp_path}/out/{split}-00000")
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
def test_nanotron_trains_on_the_training_splits_by_their_size(export_splits, tmp_path, numbers, names, expected):
    settings, _ = export_splits(names, "nanotron")
    (stage,) = yaml.safe_load(settings.replace(f"{tmp_path}/out/", ""))["data_stages"]
    assert stage["data"]["dataset"] == expected | {
        "tokenizer_name": numbers,
        "vocab_size": 23_001,
        "token_size_in_bytes": 2,
    }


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
