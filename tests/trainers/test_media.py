"""Media folders, WebDataset archives and features, beside what `datasets` and transformers make of them."""

import csv
import io
import json
import random
from pathlib import Path

import datasets
import numpy as np
import pytest
import soundfile
from datasets import Audio, ClassLabel, Features, Image, List, Value
from transformers import AutoTokenizer, WhisperFeatureExtractor

import shardmill
from shardmill.errors import ShardmillError
from tests.support.building import ROOT, build, column, rows, write
from tests.support.launch import python
from tests.support.media import png, random_samples, tar, wav, write_folder


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    # `datasets` encodes audio with torchcodec, which needs FFmpeg. Names and bytes need no encoding.
    monkeypatch.setattr(Audio, "encode_example", lambda _, value: Image().encode_example(value))


def read_back(output, split="train"):
    return datasets.Dataset.from_parquet(shardmill.Dataset(str(output), split).files)


def media_bytes(values):
    """Return the bytes of a column of media. `datasets` keeps only the path of a file that is on the disk."""
    return [value["bytes"] or Path(value["path"]).read_bytes() for value in values]


def write_metadata(folder, records, suffix):
    if suffix == "jsonl":
        write(folder / "metadata.jsonl", records)
        return
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]))
    writer.writeheader()
    writer.writerows(records)
    write(folder / "metadata.csv", text.getvalue())


@pytest.mark.parametrize("seed", range(8))
def test_a_media_folder_gives_the_splits_rows_and_features_that_datasets_loads(tmp_path, seed):
    generator = random.Random(seed)
    kind, suffix, make = [("image", "png", png), ("audio", "wav", wav)][seed % 2]
    metadata_suffix = generator.choice(["csv", "jsonl"])
    media = [kind, "other"] if generator.random() < 0.4 else [kind]
    for place in generator.choice([[""], ["train", "test"], ["data/train", "data/dev", "data/test"]]):
        folder = tmp_path / "in" / place
        names = [generator.choice(["", "a/", "é b/c/"]) + f"{number}.{suffix}" for number in range(8)]
        write_folder(folder, {name: make(generator.randrange(999)) for name in names})
        records = []
        for number in range(10):
            record = {"file_name": generator.choice(names), "text": f'a "line",\nno. {number}'}
            records.append(record | {"other_file_name": generator.choice(names)} if "other" in media else record)
        write_metadata(folder, records, metadata_suffix)

    expected = datasets.load_dataset(f"{kind}folder", data_dir=str(tmp_path / "in"))
    built = build(tmp_path / "in", tmp_path / "out")
    assert built.manifest.splits.keys() == expected.keys()
    for split, theirs in expected.items():
        ours = read_back(tmp_path / "out", split)
        assert {name: ours.features[name] for name in media} == {name: theirs.features[name] for name in media}
        assert sorted(ours.column_names) == sorted(theirs.column_names)
        assert list(ours["text"]) == list(theirs["text"])
        for name in media:
            assert media_bytes(ours.data[name].to_pylist()) == media_bytes(theirs.data[name].to_pylist())


@pytest.mark.parametrize("seed", range(6))
def test_a_webdataset_archive_gives_the_rows_and_features_that_datasets_loads(tmp_path, seed):
    source = write(tmp_path / "a.tar", tar(random_samples(random.Random(seed), 12)))
    theirs = datasets.load_dataset("webdataset", data_files=str(source), split="train").remove_columns("__url__")
    build(source, tmp_path / "out")
    stored = rows(tmp_path / "out")
    for row in stored:
        row.update({name: json.loads(value) for name, value in row.items() if name.startswith("json")})
    assert stored == theirs.data.table.to_pylist()
    features = read_back(tmp_path / "out").features
    for name in theirs.features.keys() - {"json", "json.gz"}:
        assert features[name] == theirs.features[name]


def labelled(path, names):
    features = Features(
        {
            "text": Value("string"),
            "label": ClassLabel(names=names),
            "tags": List(ClassLabel(names=["O", "NAME"])),
            "image": Image(mode="L"),
            "audio": Audio(sampling_rate=8000),
            "more": {"views": List(Image()), "score": Value("float32")},
        }
    )
    media = {"bytes": png(0), "path": None}
    row = {"text": "1 2", "tags": [0, 1], "image": media, "audio": media, "more": {"views": [media], "score": 0.5}}
    data = datasets.Dataset.from_list([row | {"label": 0}, row | {"label": 1}], features=features)
    save = data.to_parquet if path.suffix == ".parquet" else data.save_to_disk
    save(path)
    return data


@pytest.mark.parametrize("name", ["in.parquet", "saved"])
def test_features_outlive_a_chain_of_builds(tmp_path, numbers, name):
    source = labelled(tmp_path / name, ["cat", "dog"])
    code = write(tmp_path / "t.py", "f = lambda batch: {'text': ['3'] * len(batch['text'])}")
    kept = ["label", "tags", "image", "audio", "more"]
    build(tmp_path / name, tmp_path / "plain")
    build(tmp_path / "plain", tmp_path / "transformed", transform=f"{code}:f")
    build(tmp_path / "transformed", tmp_path / "tokenized", numbers, keep=kept)
    build(tmp_path / "tokenized", tmp_path / "again", no_tokenize=False)
    assert read_back(tmp_path / "plain").features == read_back(tmp_path / "transformed").features == source.features
    last = read_back(tmp_path / "again").select_columns(kept)
    assert last.features == source.select_columns(kept).features
    assert last.data.table.to_pylist() == source.select_columns(kept).data.table.to_pylist()
    assert last.select_columns(["image"])[0]["image"].size == (5, 4)


@pytest.mark.parametrize("agreeing", [1, 9])  # Planning reads only the first sources.
def test_classes_that_disagree_are_refused_unless_the_column_has_a_type(tmp_path, agreeing):
    sources = [tmp_path / f"{number}.parquet" for number in range(agreeing + 1)]
    for source in sources:
        labelled(source, ["dog", "cat"] if source is sources[-1] else ["cat", "dog"])
    with pytest.raises(ShardmillError, match=rf'{agreeing}\.parquet numbers the classes of "label" as dog, cat'):
        build(sources, tmp_path / "out")
    build(sources, tmp_path / "out", keep=["label:int64"])
    assert read_back(tmp_path / "out").features == {"label": Value("int64")}


def test_renamed_classes_rebuild_and_numbers_of_unknown_meaning_get_no_names(tmp_path):
    for names in (["cat", "dog"], ["lion", "wolf"]):
        labelled(tmp_path / "a.parquet", names)
        build(tmp_path / "a.parquet", tmp_path / "out", keep=["label"])
        assert read_back(tmp_path / "out").features["label"].names == names
    build([tmp_path / "a.parquet", write(tmp_path / "b.jsonl", [{"label": 7}])], tmp_path / "out", keep=["label"])
    assert read_back(tmp_path / "out").features == {"label": Value("int64")}


@pytest.mark.parametrize("convert", [str, float])
def test_a_transform_that_gives_a_column_another_type_ends_its_feature(tmp_path, convert):
    labelled(tmp_path / "a.parquet", ["cat", "dog"])
    code = write(tmp_path / "t.py", f"f = lambda batch: {{'label': list(map({convert.__name__}, batch['label']))}}")
    build(tmp_path / "a.parquet", tmp_path / "out", keep=["label"], transform=f"{code}:f")
    assert list(map(type, column(tmp_path / "out", "label"))) == [convert, convert]


@pytest.mark.slow
def test_the_example_makes_whispers_features_within_the_default_memory(tmp_path):
    """The features of these clips take 1.1 GB, and a worker may have 1 GiB."""
    clips = {"long.wav": wav(0, seconds=30), "short.wav": wav(1, seconds=1), "other_rate.wav": wav(2, 1, rate=44_100)}
    records = [{"file_name": name, "text": f" Say {name}."} for name in [*clips, *["short.wav"] * 1197]]
    write_metadata(write_folder(tmp_path / "in", clips), records, "csv")
    done = python(ROOT / "examples/whisper_features.py", tmp_path / "in", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("(8, 80, 3000)") == len(records) // 8

    dataset = shardmill.Dataset(str(tmp_path / "out"))
    tokenizer = AutoTokenizer.from_pretrained("openai/whisper-tiny.en")
    for number, name in enumerate(["long.wav", "short.wav"]):
        samples, rate = soundfile.read(io.BytesIO(clips[name]))
        expected = WhisperFeatureExtractor()(samples, sampling_rate=rate).input_features[0]
        np.testing.assert_allclose(dataset[number]["input_features"], expected, atol=1e-4)
        assert list(dataset[number]["input_ids"]) == tokenizer(records[number]["text"]).input_ids
