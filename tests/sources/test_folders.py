"""Which files of a folder are read, and into which split."""

import os

import pytest

from shardmill.errors import ShardmillError, UsageError
from shardmill.options.job_file import load_job_file
from tests.support.building import build, column, rows, write

NOT_DATA = [
    "data.jsonl.md5",
    "SHA256SUMS",
    "checksums.txt",
    "prepare.py",
    "get.sh",
    "LICENSE-DATA",
    "COPYING",
    "logo.png",
    "a.txt~",
]


@pytest.mark.parametrize("data", [["a.jsonl", "sub/b.json"], ["a.txt", "license-plates.txt", "notice period.txt"]])
def test_what_lies_beside_the_data_is_passed_over_and_listed(splits, data):
    assert splits([*data, *NOT_DATA, "metadata.json"]) == {"train": data}
    assert len(splits.built.manifest.passed_over) == len(NOT_DATA) + 1


def test_a_corpus_of_code_is_data(splits):
    assert splits(["a.py", "b.sh", "LICENSE"]) == {"train": ["a.py", "b.sh"]}


@pytest.mark.parametrize(
    ("files", "question"),
    [
        (["a.jsonl", "notes.txt"], "different kinds.*--exclude '\\*.txt"),
        (["package.json", *(f"{n}.py" for n in range(30))], "different kinds"),
        (["a.jsonl", "a.json"], "same records twice"),
        (["a.zip", "a/b.jsonl"], "same records twice"),
        (["train.jsonl", "test.jsonl", "more.jsonl"], "--split"),
    ],
)
def test_a_doubtful_folder_gets_a_question(splits, files, question):
    with pytest.raises(UsageError, match=question):
        splits(files)


@pytest.mark.parametrize(
    "expected",
    [
        {"train": ["train.jsonl"], "test": ["test.jsonl"], "validation": ["dev.jsonl"]},
        {"train": ["train/a.txt", "train/test of time.txt"], "test": ["test/b.txt"]},
        {"train": ["wiki.train.raw"], "validation": ["wiki.valid.raw"]},
        {"train": ["c4-train.00001-of-00002.json"], "validation": ["c4-validation.00000-of-00001.json"]},
        {"train": ["split=train/a.jsonl"], "test": ["split=test/a.jsonl"]},
        {"train_sft": ["train_sft-00000-of-00001.jsonl"], "extra": ["extra-00000-of-00001.jsonl"]},
        {"train": ["blood-test.txt", "mills.txt"]},
        {"train": ["test-cricket.txt", "train-journeys.txt"]},
        {"train": ["a.jsonl", "b.jsonl", "c.jsonl", "test-cricket.jsonl", "train-journeys.jsonl"]},
        {"train": ["a.txt", "b.txt", "c.txt", "test.txt", "train.txt"]},
        {"train": ["contest.jsonl", "training.jsonl"]},
        {"train": ["test-1.jsonl", "test-2.jsonl"]},
    ],
    ids=str,
)
def test_names_give_splits_but_titles_do_not(splits, expected):
    assert splits([name for names in expected.values() for name in names]) == expected


def test_split_overrules_the_names_and_a_lone_held_out_name_is_never_trained_on_unasked(splits, tmp_path):
    both = ["test.jsonl", "train.jsonl"]
    assert splits(both, source=None, splits={"train": [tmp_path / "in"]}) == {"train": both}
    with pytest.raises(
        UsageError, match=r"test.jsonl looks held out, but data.jsonl names no split.*--split test=/.*/in/test.jsonl"
    ):
        splits(["data.jsonl"], exclude=["train.jsonl"])


@pytest.mark.parametrize(
    "names", [["data.txt", "dev.txt"], ["a.txt", "b.txt", "test/c.txt"], ["a.jsonl", "b.jsonl", "validation-1.jsonl"]]
)
def test_a_held_out_name_among_others_gets_a_question(splits, names):
    with pytest.raises(UsageError, match="looks held out"):
        splits(names)


def test_a_title_that_is_only_a_keyword_gets_a_warning(splits):
    names = ["a.txt", "b.txt", "c.txt", "test.txt"]
    assert splits(names) == {"train": names}
    assert "--split" in splits.built.warnings[0]


CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: ["en/a*", "./extra/**.jsonl"]}
  - {split: held, path: en/b.jsonl}
- config_name: de
  data_dir: de
- config_name: all
  data_files: "*/*.jsonl"
---
"""
CLONE = dict.fromkeys(["en/a.jsonl", "en/b.jsonl", "extra/x/c.jsonl", "de/train.jsonl", "de/test.jsonl"]) | {
    "README.md": CARD
}


def test_a_hub_card_gives_subsets_and_splits(splits, place):
    with pytest.raises(UsageError, match="--subset: en, de, all"):
        splits(CLONE, folder=place)
    assert splits({}, folder=place, subset="en") == {"train": ["en/a.jsonl", "extra/x/c.jsonl"], "held": ["en/b.jsonl"]}
    assert splits({}, folder=place, subset="de") == {"train": ["de/train.jsonl"], "test": ["de/test.jsonl"]}
    assert len(splits({}, folder=place, subset="all")["train"]) == 4
    assert splits({}, None, subset="de", splits={"test": [place.url]}) == {"test": ["de/test.jsonl"]}
    with pytest.raises(UsageError, match="--subset de needs a Hub dataset"):
        splits({}, "en", folder=place, subset="de")


def test_a_clone_with_no_configs_follows_the_hubs_names(splits):
    files = [".gitattributes", "data/train-00000-of-00001.jsonl", "data/odd-00000-of-00001.jsonl", "sample.jsonl"]
    assert splits(files) == {"train": [files[1]], "odd": [files[2]]}


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.gz", "a.parquet", "a.csv"])
@pytest.mark.parametrize("keep", [[], ["text:string"]])
def test_a_git_lfs_pointer_is_refused(read, name, keep):
    with pytest.raises(ShardmillError, match=r"Git LFS pointer.*git lfs pull"):
        read(name, f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n", keep=keep)


def test_partition_folders_give_columns(tmp_path):
    write(tmp_path / "in/lang=de/year=2024/a.jsonl", ["eins"])
    write(tmp_path / "in/lang=a%2Fb/year=__HIVE_DEFAULT_PARTITION__/a.csv", "text\nzwei\n")
    build(tmp_path / "in", tmp_path / "all")
    assert rows(tmp_path / "all") == [
        {"text": "zwei", "lang": "a/b", "year": None},
        {"text": "eins", "lang": "de", "year": "2024"},
    ]
    build(tmp_path / "in/lang=de", tmp_path / "part", keep=["lang,year:int"])
    assert rows(tmp_path / "part") == [{"lang": "de", "year": 2024}]


def test_links_never_double_a_file_or_bring_one_back(splits, tmp_path):
    real, held, out = (write(tmp_path / f"in/{name}.jsonl", [name]) for name in ("z/real", "held", "out"))
    for name, target in {"a.jsonl": real, "b": real.parent, "c.jsonl": held, "d.jsonl": out}.items():
        (tmp_path / "in" / name).symlink_to(target)
    os.link(real, tmp_path / "in/z/twin.jsonl")
    (tmp_path / "in/elsewhere.jsonl").symlink_to(write(tmp_path / "other.jsonl", ["other"]))
    assert splits({}, splits={"test": [held]}, exclude=["out.jsonl"]) == {
        "train": ["other", "z/real"],
        "test": ["held"],
    }


@pytest.mark.parametrize(
    "pattern", ["raw/sub/b.jsonl", "./raw/sub", "raw/*/b*", "b.jsonl", "sub/b.jsonl", "raw/../raw/sub/*"]
)
def test_a_job_files_exclusions_hold_from_any_folder(tmp_path, pattern):
    for name in ("a", "sub/b"):
        write(tmp_path / f"a [1]/raw/{name}.jsonl", [name])
    job = load_job_file(
        write(tmp_path / "a [1]/job.yaml", f"sources: [raw]\nread: {{exclude: ['{pattern}', raw/typo]}}")
    )
    built = build(job.parameters["sources"], tmp_path / "out", **job.parameters["read"])
    assert (column(tmp_path / "out", "text"), built.warnings) == (
        ["a"],
        ["--exclude raw/typo matches no source file. Check it."],
    )


def test_a_cards_way_of_reading_is_asked_for(splits):
    files = {"README.md": "---\nconfigs:\n- {data_files: a.txt, sample_by: paragraph}\n---", "a.txt": "a\nb\n\nc"}
    with pytest.raises(UsageError, match="--text-unit paragraph"):
        splits(files)
    assert splits(files, text_unit="paragraph") == {"train": ["a\nb", "c"]}
