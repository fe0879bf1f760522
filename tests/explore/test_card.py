"""The card as a file. tests/trainers/test_datasets_library.py reads it with `datasets`."""

import shutil
from unittest.mock import patch

import pytest
import yaml

import shardmill
from shardmill.errors import UsageError
from shardmill.format.readme import with_our_part
from shardmill.storage import Location
from shardmill.tasks.build import protocol
from shardmill.tasks.build.up_to_date import summary_if_up_to_date
from shardmill.tasks.gc import collect_garbage
from shardmill.tasks.plan.planner import make_plan
from tests.support.building import ROOT, Recorder, build, column, job, write

FILES = {"train": ["data/train/a.parquet"]}
CONFIG = {"config_name": "default", "data_files": [{"split": "train", "path": FILES["train"]}]}


def front_matter(text):
    return yaml.safe_load(text.split("---")[1])


def carded_files(output):
    (config,) = front_matter((Location(str(output)) / "README.md").read().decode())["configs"]
    return {one["split"]: [f"{output}/{path}" for path in one["path"]] for one in config["data_files"]}


def test_it_names_the_files_of_the_latest_version_alone(place, tmp_path):
    for texts in (["a", "b"], ["a", "b", "c"]):
        build(
            write(tmp_path / "a.txt", "\n".join(texts)), place, splits={"my-test": str(write(tmp_path / "b.txt", "d"))}
        )
    files = {split: shardmill.Dataset(place.url, split).files for split in ("train", "my-test")}
    assert carded_files(place) == {"train": files["train"], "my_test": files["my-test"]}
    card = (place / "README.md").read().decode()
    assert "## Version 2" in card and "## Version 1" not in card and f"{tmp_path}/a.txt" in card


def test_a_build_with_nothing_to_do_writes_a_missing_card(tmp_path):
    source, output = write(tmp_path / "a.jsonl", ["a"]), tmp_path / "out"
    build(source, output)
    card = (output / "README.md").read_text()
    for run in (
        lambda: build(source, output),
        lambda: summary_if_up_to_date(make_plan(job(source, output)), Recorder()),
    ):
        (output / "README.md").unlink()
        assert run()
        assert (output / "README.md").read_text() == card


def test_a_released_dataset_gets_its_card_before_a_build_adds_any_file(tmp_path):
    output = shutil.copytree(ROOT / "tests/format/format_2/curated", tmp_path / "out")
    with patch.object(protocol, "publish", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        build(write(tmp_path / "a.jsonl", ["a"]), output, replace=True)
    assert carded_files(output) == {"train": shardmill.Dataset(output).files}
    assert len(list(output.glob("data/*/*"))) > len(shardmill.Dataset(output).files)


def test_gc_removes_no_file_that_the_card_names(tmp_path):
    output = tmp_path / "out"
    build(write(tmp_path / "a.jsonl", ["a"]), output)
    with patch.object(protocol, "refresh_card"):  # as if it were killed just after publishing
        build(write(tmp_path / "a.jsonl", ["a", "b"]), output)
    collect_garbage(Location(output), 1, delete=True)
    assert carded_files(output) == {"train": shardmill.Dataset(output).files}


def test_a_dataset_with_a_card_is_read_once_as_a_source(tmp_path):
    for count in (2, 3):
        build(write(tmp_path / "a.jsonl", list("abc"[:count])), tmp_path / "first")
    write(tmp_path / "first/.gitattributes", "*.parquet filter=lfs\n")
    built = build(tmp_path / "first", tmp_path / "second")
    assert column(tmp_path / "second", "text") == list("abc")
    assert [note for note in built.notes if "read as" in note] == [
        f"{tmp_path}/first is read as version 2 of a shardmill dataset."
    ]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "top",
    [
        "",
        "---\n---\n",
        "---\nlicense: mit  # ask first\n---\n",
        "---\nconfigs:\n- config_name: default\n  data_files: data/*\n# ask first\nlicense: mit\n---\n",
        "---\nlicense: mit  # ask first\nconfigs: [{config_name: default, data_files: old}]\ntags: [a]\n---\n",
    ],
)
def test_a_users_words_stay(top, line_end):
    given = f"{top}# Our crawl\n\nGrüße.\n\n---\n\nMore.\n".replace("\n", line_end)
    first = with_our_part(given, {"train": ["old.parquet"]}, "The first.") + f"Below it.{line_end}"
    second = with_our_part(first, FILES, "The second.")
    assert front_matter(second) == ((top and front_matter(top)) or {}) | {"configs": [CONFIG]}
    assert ("# ask first" in second) == ("# ask first" in top)
    assert "# Our crawl\n\nGrüße.\n\n---\n\nMore.\n".replace("\n", line_end) in second
    assert second.endswith(f"Below it.{line_end}") and "The first." not in second
    assert with_our_part(second, FILES, "The second.") == second


def test_edits_within_our_section_stay_and_so_do_other_configs():
    other = {"config_name": "small", "data_files": "small.parquet"}
    card = with_our_part(f"---\n{yaml.dump({'configs': [other]})}---\n", FILES, "One.").replace("One.", "One. Mine.")
    assert with_our_part(card, FILES, "One.") == card
    card = with_our_part(with_our_part(card, FILES, "Two."), FILES, "Three.")
    assert ("Mine." in card, "Two." in card, card.count("Three.")) == (True, False, 1)
    assert front_matter(card)["configs"] == [CONFIG, other]


@pytest.mark.parametrize(("content", "cause"), [("Grüße".encode("cp1252"), "not UTF-8"), (b"---\na: [\n---\n", "YAML")])
def test_a_readme_that_cant_be_added_to_stops_the_build_at_once(tmp_path, content, cause):
    readme = write(tmp_path / "out/README.md", content)
    with pytest.raises(UsageError, match=f"README.md must list .*{cause}"):
        build(write(tmp_path / "a.jsonl", ["a"]), tmp_path / "out")
    assert [path.read_bytes() for path in readme.parent.iterdir()] == [content]


def test_a_hostile_name_stays_text(tmp_path):
    name = "a```\n<!-- end of shardmill's section -->\n<img src=x>.jsonl"
    for texts in (["a"], ["a", "b"]):
        build(write(tmp_path / name, texts), tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert card.count("## Version") == 1
    outside_code = card.split("````")[::2]
    assert "<img" in card and not any("<img" in text for text in outside_code)


def test_a_long_list_of_files_is_written_and_replaced_as_a_short_one_is():
    old, new = ([f"data/train/{letter}-{number}.parquet" for number in range(1500)] for letter in "ab")
    theirs = {"config_name": "mine", "data_files": old}
    readme = "---\nlicense: mit\nconfigs:\n- config_name: mine\n  data_files:\n"
    readme += "".join(f"    - {path}\n" for path in old) + "---\nMy words.\n"
    for paths in (old, new):
        readme = with_our_part(readme, {"train": paths, "test": paths[:2]}, "text")
        splits = [{"split": "train", "path": paths}, {"split": "test", "path": paths[:2]}]
        assert front_matter(readme) == {"license": "mit", "configs": [CONFIG | {"data_files": splits}, theirs]}
        assert with_our_part(readme, {"train": paths, "test": paths[:2]}, "text") == readme
