"""What a Hub dataset's card and names say is honoured or refused. tests/trainers compares with `datasets` itself."""

import pyarrow as pa
import pytest

from shardmill.errors import ShardmillError, UsageError
from tests.support.building import build, column, write
from tests.support.files import parquet
from tests.support.hub_folders import GIT_ATTRIBUTES

TABLE = parquet(pa.table({"text": ["a", '"b"'], "lang": ["en", "de"], "label": ["good", "bad"], "number": [1, 2]}))


def card(config, more=""):
    return {"README.md": f"---\nconfigs:\n- {{config_name: default, {config}}}\n{more}\n---\n"}


@pytest.mark.parametrize(
    ("expected", "others"),
    [
        ({"train": ["train.jsonl"]}, ["more.jsonl", "notes.txt"]),
        ({"sft": ["data/sft-00000-of-00001.jsonl"], "holdout": ["data/holdout-00000-of-00001.jsonl"]}, ["train.txt"]),
        ({"train": ["train-00000-of-00001.jsonl"], "validation": ["valid-00000-of-00001.jsonl"]}, []),
        ({"validation": ["valid.jsonl", "dev.jsonl"], "train": ["train.jsonl"]}, []),
        ({"train": ["train/test.jsonl"]}, ["test.jsonl"]),
        ({"train": ["a.jsonl", "b.jsonl"]}, ["train.py", "notes.txt", "__old/c.jsonl", "metadata.json", "LICENSE"]),
        ({"train": ["wiki.train.raw"], "test": ["wiki.test.raw"]}, ["notes.txt"]),
    ],
    ids=str,
)
def test_the_hubs_patterns_come_first(splits, expected, others):
    names = [*(name for of_split in expected.values() for name in of_split), *others]
    assert splits(dict.fromkeys(names) | {".gitattributes": GIT_ATTRIBUTES}) == expected


def test_a_title_that_makes_most_files_no_part_of_the_dataset_gets_a_warning(splits):
    assert splits([".gitattributes", "a.txt", "b.txt", "night train.txt"]) == {"train": ["night train.txt"]}
    assert "a.txt, b.txt" in splits.built.warnings[0]


def test_another_git_repository_is_a_plain_folder(splits):
    files = {".gitattributes": "* text=auto\n", "README.md": "---\ntitle: a\ntitle: b\n---\n"}
    assert splits(files | dict.fromkeys(["more.jsonl", "train.jsonl"])) == {"train": ["more.jsonl", "train.jsonl"]}
    with pytest.raises(UsageError, match="different kinds"):
        splits(["notes.txt"])


def test_a_star_stays_within_one_folder_and_the_yaml_file_overrides_the_readme(splits):
    files = dict.fromkeys(["data/a.jsonl", "data/old/b.jsonl", "c.jsonl"]) | card("data_files: data/*")
    assert splits(files) == {"train": ["data/a.jsonl"]}
    assert splits({".huggingface.yaml": "configs: [{data_files: c.jsonl}]"}) == {"train": ["c.jsonl"]}


def test_a_listed_file_that_is_absent_is_refused_unless_its_split_is_not_wanted(splits, tmp_path):
    listing = "data_files: [{split: train, path: a.jsonl}, {split: test, path: [b.jsonl, c.jsonl]}]"
    with pytest.raises(UsageError, match=r'lists c\.jsonl for the split "test"'):
        splits(dict.fromkeys(["a.jsonl", "b.jsonl"]) | card(listing))
    assert splits({}, None, splits={"train": [tmp_path / "in"]}) == {"train": ["a.jsonl"]}
    assert splits(["c.jsonl"], exclude=["c.jsonl"]) == {"train": ["a.jsonl"], "test": ["b.jsonl"]}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("comment: '#'", "comment: '#', which shardmill can't follow"),
        ("skiprows: 1", "skiprows: 1"),
        ("nrows: 1", "nrows: 1"),
        ("quotechar: '|'", "quotechar"),
        ("sep: '::'", "sep: '::'"),
        ("header: 1", "header: 1"),
        ("header: 0, names: [a]", "header: 0"),
        ("header: null", "--columns A,B"),
        ("encoding: klingon", "encoding"),
        ("filters: [[text, ==, a]]", "filters"),
        ("invented_later: true", "invented_later"),
        ("sep: ',', sep: ';'", '"sep" is given twice, in lines 3 and 3'),
        ("data_dir: ../other", "no plain path"),
        ("features: [{name: text, dtype: {class_label: {names: [a]}}}]", "declares class labels"),
    ],
)
def test_a_setting_that_is_not_followed_is_refused(splits, settings, cause):
    with pytest.raises(UsageError, match=cause):
        splits({"a.csv": "text\na\n"} | card(f"data_files: a.csv, {settings}"))


def test_settings_hold_for_their_own_source_and_an_edit_rebuilds(tmp_path):
    sources = [write(tmp_path / name / "a.csv", 'text\n"a"\n').parent for name in ("hub", "plain")]
    for settings, built, texts in (
        ("description: Letters", 2, ["a", "a"]),
        ("sep: ',', encoding: utf8, quoting: 0, on_bad_lines: skip, comment: null", 0, ["a", "a"]),
        ("quoting: 3", 1, ['"a"', "a"]),
    ):
        write(tmp_path / "hub/README.md", card(f"data_files: a.csv, {settings}")["README.md"])
        assert (build(sources, tmp_path / "out").built, column(tmp_path / "out", "text")) == (built, texts)


def test_filters_choose_rows_by_a_column_that_is_not_kept(splits):
    assert splits({"a.parquet": TABLE} | card("filters: [[lang, ==, de]]")) == {"train": ['"b"']}
    for condition in ("[absent, ==, de]", "[lang, '>', 1]"):
        with pytest.raises(ShardmillError, match="doesn't suit the filters"):
            splits(card(f"filters: [{condition}]"))


@pytest.mark.parametrize(
    "feature",
    ["name: label, dtype: {class_label: {names: [bad]}}", "name: label, dtype: json", "name: number, dtype: string"],
)
def test_a_feature_that_would_change_a_column_is_refused_only_if_that_is_read(splits, feature):
    files = {"a.parquet": TABLE, "README.md": f"---\ndataset_info:\n  features:\n  - {{{feature}}}\n---\n"}
    assert splits(files) == {"train": ["a", '"b"']}
    with pytest.raises(UsageError, match="where the card of its dataset declares"):
        splits({}, keep=["text,label,number"])
