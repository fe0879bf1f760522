"""Hub folders against `datasets.load_dataset`, and files that `datasets` wrote against what it reads back."""

import json
import os
import random
from unittest.mock import patch

import datasets
import pytest

from shardmill.errors import UsageError
from shardmill.tasks.build import protocol
from tests.support import hub_folders
from tests.support.building import build, column, rows, write
from tests.support.exporting import export

FIRST_SEED, LAST_SEED = map(int, os.environ.get("SHARDMILL_SEEDS", "0-5").split("-"))
SEEDS = range(FIRST_SEED, LAST_SEED + 1)
FOLDERS_OF_A_SEED = 5


@pytest.fixture(autouse=True)
def quiet_and_offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    datasets.disable_progress_bars()


def loaded(folder):
    return {split: list(data) for split, data in datasets.load_dataset(str(folder)).items()}


def built(folder, **options):
    output = folder.with_name(f"{folder.name}-out")
    return {split: rows(output, split) for split in build(folder, output, **options).manifest.splits}


@pytest.mark.parametrize("generate", [hub_folders.with_any_names, hub_folders.with_configs])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_hub_folder_has_the_same_splits_and_rows(tmp_path, generate, seed):
    rng = random.Random(seed)
    compared = 0
    for number in range(100):
        folder = tmp_path / f"set{number}"
        generate(folder, rng)
        try:
            expected = loaded(folder)
        except FileNotFoundError as error:
            if "absent" in str(error):
                with pytest.raises(UsageError):
                    built(folder)
            continue
        except (ValueError, datasets.exceptions.DatasetGenerationError):  # It has files of several kinds, or none.
            continue
        if not all(is_from_one_kind_of_file(records) for records in expected.values()):
            continue

        # A file that two of a split's globs match is read once, and one that is in two splits is refused.
        texts = {split: list(dict.fromkeys(row["text"] for row in records)) for split, records in expected.items()}
        every_text = [text for of_split in texts.values() for text in of_split]
        if len(set(every_text)) < len(every_text):
            with pytest.raises(UsageError, match="would be doubled"):
                built(folder)
            continue
        assert {split: [row["text"] for row in records] for split, records in built(folder).items()} == texts, folder
        compared += 1
        if compared == FOLDERS_OF_A_SEED:
            break
    assert compared == FOLDERS_OF_A_SEED


def is_from_one_kind_of_file(records):
    """With a card's globs, `datasets` reads every file as the commonest kind, and so may take JSON for plain text."""
    texts = [str(row.get("text")) for row in records]
    are_whole = all(list(row) == ["text"] for row in records) and all(text[-2:] in (" 0", " 1") for text in texts)
    return are_whole and len({text[:-2].rpartition(".")[2] for text in texts}) == 1


@pytest.mark.parametrize(
    "generate", [hub_folders.with_csv_settings, hub_folders.with_parquet_settings, hub_folders.with_json_field]
)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_cards_settings_give_the_same_rows(tmp_path, generate, seed):
    options = generate(tmp_path / "set", random.Random(seed))
    assert built(tmp_path / "set", **options) == loaded(tmp_path / "set")


def any_json(rng, depth=2):
    leaves = [None, True, 42, -1.5, *hub_folders.TEXTS, "two\nlines", "a/b", "😀", ""]
    if depth == 0 or rng.random() < 0.5:
        return rng.choice(leaves)
    items = [any_json(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    return rng.choice([items, dict(zip("abc", items, strict=False))])


def any_feature(rng, depth=3):
    """Return a feature with `Json()` somewhere in it, and a function that makes a value of it."""
    shape = rng.choice(["json", "list", "large list", "struct"]) if depth else "json"
    if shape == "json":
        return datasets.Json(), lambda: any_json(rng)
    inner, make = any_feature(rng, depth - 1)
    if shape == "struct":
        return {"name": datasets.Value("string"), "inner": inner}, lambda: {"name": '"kept"', "inner": make()}
    list_type = datasets.List if shape == "list" else datasets.LargeList
    # `datasets` forgets to decode a list that starts with a null.
    return list_type(inner), lambda: sorted((make() for _ in range(rng.randint(0, 3))), key=lambda item: item is None)


def save(data, form, folder):
    """Return a source that holds the data, and what `datasets` reads back from it."""
    if form == "parquet":
        data.to_parquet(folder / "in.parquet", batch_size=7)
        return folder / "in.parquet", datasets.Dataset.from_parquet(str(folder / "in.parquet"))
    data.save_to_disk(folder / "saved")
    source = folder / "saved" if form == "save_to_disk" else next((folder / "saved").glob("*.arrow"))
    return source, datasets.load_from_disk(folder / "saved")


def as_json_text(batch):
    return {"seen": [json.dumps(value) for value in batch["value"]]}


@pytest.mark.parametrize("form", ["parquet", "arrow", "save_to_disk"])
@pytest.mark.parametrize("seed", SEEDS)
def test_json_features_give_what_datasets_reads_back(tmp_path, form, seed):
    rng = random.Random(seed)
    feature, make = any_feature(rng)
    features = datasets.Features({"value": feature, "text": datasets.Json(), "meta": datasets.Json()})
    texts = rng.choices(hub_folders.TEXTS, k=30)
    records = [{"value": make(), "text": text, "meta": {"about": {"title": text}}} for text in texts]
    source, read_back = save(datasets.Dataset.from_list(records, features=features), form, tmp_path)
    values = [row["value"] for row in read_back]

    build(source, tmp_path / "transformed", transform=as_json_text, keep=["seen"])
    assert list(map(json.loads, column(tmp_path / "transformed", "seen"))) == values

    build(source, tmp_path / "kept", keep=["value:json,text,meta.about.title"])
    assert [text and json.loads(text) for text in column(tmp_path / "kept", "value")] == values
    assert column(tmp_path / "kept", "text") == column(tmp_path / "kept", "meta.about.title") == texts

    # Where types are left to the data, they are those that JSON Lines would give.
    build(source, tmp_path / "all")
    build(write(tmp_path / "in.jsonl", list(read_back)), tmp_path / "plain")
    assert rows(tmp_path / "all") == rows(tmp_path / "plain")


def test_json_that_datasets_leaves_undecoded_stays_text(tmp_path):
    features = datasets.Features({"text": datasets.Json(decode=False), "list": datasets.List(datasets.Json(False))})
    data = datasets.Dataset.from_list([{"text": {"a": 1}, "list": [{"b": 2}]}], features=features)
    source, read_back = save(data, "parquet", tmp_path)
    build(source, tmp_path / "out")
    assert rows(tmp_path / "out") == list(read_back)


def test_it_loads_the_latest_version_of_our_dataset_and_an_export_of_any(tmp_path, numbers):
    output = tmp_path / "out"
    held_out = {name: str(write(tmp_path / f"{name}.jsonl", ["9"])) for name in ("my-test", "all")}
    write(output / "README.md", "---\nlicense: mit\n---\n# Ours\n")
    for texts in (["1", "2"], ["1", "3", "4"]):
        build(write(tmp_path / "a.jsonl", texts), output, numbers, splits=held_out)
        assert loaded(output) == {
            "train": rows(output),
            "my_test": rows(output, "my-test"),
            "all_": rows(output, "all"),
        }

    with patch.object(protocol, "publish", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        build(write(tmp_path / "a.jsonl", ["5", "6", "7"]), output, numbers, splits=held_out)
    assert loaded(output)["train"] == rows(output, version=2)
    export(f"{output}@1", tmp_path / "plain", "parquet")
    assert loaded(tmp_path / "plain")["train"] == rows(output, version=1)
