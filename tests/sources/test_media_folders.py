"""A folder whose metadata names files gives their bytes. tests/trainers/test_media.py compares with `datasets`."""

import pytest

import shardmill
from shardmill.errors import UsageError
from shardmill.storage import Location
from tests.support.building import build, column, rejects, rows, write
from tests.support.media import png, wav, write_folder

FILES = {"a.wav": wav(0), "sub/b.wav": wav(1), "metadata.csv": "file_name,text\nsub/b.wav,1 2\n./a.wav,3\n"}


def sound(name):
    return {"bytes": FILES[name], "path": name}


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "in", FILES)


def test_each_row_has_its_file_and_other_files_are_passed_over(tmp_path, folder):
    write_folder(folder, {"unlisted.wav": wav(2), "notes.txt": "x"})
    built = build(folder, tmp_path / "out")
    assert rows(tmp_path / "out") == [
        {"audio": sound("sub/b.wav"), "text": "1 2"},
        {"audio": sound("a.wav"), "text": "3"},
    ]
    assert [url.rpartition("/")[2] for url in built.manifest.passed_over] == ["notes.txt", "unlisted.wav"]
    [batch] = shardmill.Stream(str(tmp_path / "out"), batch_size=2, shuffle=False)
    assert list(batch["audio"]) == [sound("sub/b.wav"), sound("a.wav")]


def test_the_text_can_be_tokenized_beside_the_file_and_its_path(tmp_path, folder, numbers):
    build(folder, tmp_path / "out", numbers, keep=["audio,path"], exclude=["a.wav"])
    assert rows(tmp_path / "out") == [{"input_ids": [1, 2, 0], "audio": sound("sub/b.wav"), "path": "sub/b.wav"}]


@pytest.mark.s3
def test_a_folder_may_be_in_a_bucket(tmp_path, s3):
    for name, data in FILES.items():
        write(Location(f"{s3}/{name}"), data)
    build(s3, tmp_path / "out")
    assert column(tmp_path / "out", "audio") == [sound("sub/b.wav"), sound("a.wav")]


def test_a_row_may_name_several_files_or_none_and_a_file_may_have_several_rows(tmp_path, folder):
    (folder / "metadata.csv").unlink()
    metadata = [{"file_name": "a.wav", "noise_file_names": ["sub/b.wav", "a.wav"], "score": 1}]
    metadata += (
        [{"file_name": "a.wav"}] * 20 + [{"file_name": None, "score": 0.5, "late": "x"}] + [{"file_name": "a.wav"}] * 30
    )
    write(folder / "metadata.jsonl", metadata)
    build(folder, tmp_path / "out")
    stored = rows(tmp_path / "out")
    assert stored[0] == {
        "audio": sound("a.wav"),
        "noise": [sound("sub/b.wav"), sound("a.wav")],
        "score": 1,
        "late": None,
    }
    assert (len(stored), stored[21]) == (52, {"audio": None, "noise": None, "score": 0.5, "late": "x"})
    assert build(folder, tmp_path / "out").built == 0
    write(folder / "sub/b.wav", wav(7))
    build(folder, tmp_path / "out")
    assert column(tmp_path / "out", "noise")[0][0]["bytes"] == wav(7)


def test_rows_spread_over_shards_and_a_change_rebuilds_only_its_own(tmp_path):
    metadata = [{"file_name": f"{number}.png", "label": number} for number in range(60)]
    files = {f"{number}.png": png(number).ljust(200) for number in range(60)}
    folder = write_folder(tmp_path / "in", files | {"metadata.jsonl": metadata})

    def shards_built(source=folder):
        return build(source, tmp_path / "out", shard_size=4000).built

    assert shards_built() >= 3
    write(folder / "7.png", png(99).ljust(200))
    assert shards_built() == 1
    metadata[50]["label"] = -1
    write(folder / "metadata.jsonl", metadata)
    assert shards_built() == 1
    assert shards_built(folder.rename(tmp_path / "moved")) == 0
    stored = rows(tmp_path / "out")
    assert (len(stored), stored[7]["image"]["bytes"], stored[50]["label"]) == (60, png(99).ljust(200), -1)


def test_a_hub_datasets_card_chooses_the_metadata(tmp_path):
    card = "---\nconfigs:\n- config_name: default\n  data_files:\n  - split: holdout\n    path: clips/**\n"
    card += "dataset_info:\n  features:\n  - {name: audio, dtype: audio}\n  - {name: text, dtype: string}\n---\n"
    write_folder(tmp_path / "in/clips", FILES)
    build(write(tmp_path / "in/README.md", card).parent, tmp_path / "out")
    assert column(tmp_path / "out", "audio", split="holdout") == [sound("sub/b.wav"), sound("a.wav")]


def test_rows_are_deduplicated_and_limited_as_any_records_are(tmp_path, folder, numbers):
    write(folder / "metadata.csv", "file_name,text\na.wav,1 2\nsub/b.wav,1 2\nsub/b.wav,3\na.wav,4 5\n")
    build(folder, tmp_path / "out", numbers, keep=["audio"], dedup="exact", max_tokens=6)
    expected = [{"input_ids": [1, 2, 0], "audio": sound("a.wav")}, {"input_ids": [3, 0], "audio": sound("sub/b.wav")}]
    assert rows(tmp_path / "out") == expected


def test_one_metadata_file_may_list_the_folders_of_several_splits(tmp_path):
    files = {"train/a.png": png(0), "test/b.png": png(1), "metadata.csv": "file_name,n\ntrain/a.png,1\ntest/b.png,2\n"}
    build(write_folder(tmp_path / "in", files), tmp_path / "out")
    assert [column(tmp_path / "out", "n", split=split) for split in ("train", "test")] == [["1"], ["2"]]


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("gone.wav", "isn't there"),
        ("../private.wav", "outside its folder"),
        ("sub/../../private.wav", "outside its folder"),
        ("..\\private.wav", "outside its folder"),
        ("{tmp}/private.wav", "outside its folder"),
        ("file://{tmp}/private.wav", "outside its folder"),
        ("link.wav", "link to a file outside"),
    ],
)
def test_a_name_must_be_that_of_a_file_within_the_folder(tmp_path, folder, name, problem):
    (folder / "link.wav").symlink_to(write(tmp_path / "private.wav", wav(3)))
    write(folder / "metadata.csv", f"file_name,text\na.wav,1\n{name.format(tmp=tmp_path)},2\n")
    with pytest.raises(UsageError, match=f"metadata.csv, line 3, names .*{problem}"):
        build(folder, tmp_path / "out")


def test_a_file_over_the_limit_is_rejected_alone(tmp_path, folder):
    write(folder / "a.wav", wav(0, seconds=1))
    build(folder, tmp_path / "out", max_record_size=1000, max_rejected=1)
    assert column(tmp_path / "out", "text") == ["1 2"]
    assert [reject.file for reject in rejects(tmp_path / "out")] == [f"{folder}/a.wav"]


def test_metadata_that_is_named_or_has_no_files_beside_it_is_a_table(tmp_path, folder):
    alone = write_folder(tmp_path / "alone", {"metadata.csv": FILES["metadata.csv"]})
    for source in (folder / "metadata.csv", alone):
        build(source, tmp_path / "out", replace=True)
        assert column(tmp_path / "out", "file_name") == ["sub/b.wav", "./a.wav"]


def test_another_table_in_the_folder_gets_a_question(tmp_path, folder):
    write(folder / "more.csv", "text\n4\n")
    with pytest.raises(UsageError, match=r"more\.csv .* --exclude"):
        build(folder, tmp_path / "out")
