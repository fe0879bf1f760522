"""A WebDataset archive gives the samples that the webdataset package reads."""

import json
import random
import tracemalloc

import pytest
from webdataset.autodecode import Decoder
from webdataset.tariterators import group_by_keys, tar_file_expander

from shardmill.errors import ShardmillError, UsageError
from tests.support.building import build, column, jsonl, rows, write
from tests.support.media import png, random_samples, tar, write_folder, zipped

PAIRS = {"0.png": png(0), "0.txt": "1 2", "1.png": png(1), "1.txt": "3"}


def samples_by_webdataset(path):
    with path.open("rb") as stream:
        for sample in map(Decoder([]), group_by_keys(tar_file_expander([{"url": str(path), "stream": stream}]))):
            yield {name: value for name, value in sample.items() if name == "__key__" or name[:2] != "__"}


def as_webdataset_has_it(name, value):
    if name.startswith("json"):
        return json.loads(value)
    return value["bytes"] if isinstance(value, dict) else value


@pytest.mark.parametrize("seed", range(8))
def test_an_archive_gives_the_samples_that_webdataset_reads(tmp_path, seed):
    generator = random.Random(seed)
    files = [("__meta__/about.txt", "x"), *random_samples(generator, generator.choice([3, 60]))]
    del files[-1]  # A sample may lack a file.
    source = write(tmp_path / "a.tar", tar(files, generator.choice(["w", "w:gz"])))
    build(source, tmp_path / "out")
    expected = list(samples_by_webdataset(source))
    for sample in expected:
        if "npy" in sample:
            sample["npy"] = sample["npy"].tolist()
    stored = [
        {name: as_webdataset_has_it(name, value) for name, value in row.items() if value is not None}
        for row in rows(tmp_path / "out")
    ]
    assert stored == expected


def test_a_column_or_a_field_can_be_tokenized_and_a_bad_sample_is_rejected_alone(read, numbers):
    files = PAIRS | {"2.png": png(2), "3.png": png(3), "3.txt": b"\xff", "4.png": bytes(999), "4.txt": "4"}
    found = read("a.tar", tar(files), tokenizer=numbers, text_column="txt", keep=["png,path"], max_record_size=500)
    assert found.rows == [
        {"input_ids": [1, 2, 0], "png": {"bytes": png(0), "path": "0.png"}, "path": "a.tar"},
        {"input_ids": [3, 0], "png": {"bytes": png(1), "path": "1.png"}, "path": "a.tar"},
    ]
    assert [reject.position for reject in found.rejects] == ["sample 3", "sample 4", "sample 5"]
    found = read("a.tar", tar({"0.JPG": "x", "0.json": '{"caption": "5"}'}), keep=["json.caption,jpg.path"])
    assert found.rows == [{"json.caption": "5", "jpg.path": "0.JPG"}]


def test_the_error_for_a_missing_text_column_lists_the_suffixes(read, numbers):
    with pytest.raises(UsageError, match=r"__key__, png, .*txt"):
        read("a.tar", tar(PAIRS), tokenizer=numbers, keep=[])


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": "one", "b.txt": "two"},
        {"news.de": "one", "news.en": "two"},
        {"a.jsonl": jsonl(["one", "two"]), "a.png": png(0)},
        {"0.json": jsonl(["one"]), "1.json": jsonl(["two"])},
        {"cover.png": png(0), "a.txt": "one", "a.md5": "0", "b.txt": "two"},
    ],
)
def test_an_ordinary_archive_is_read_as_a_folder(read, files):
    assert read("a.tar", tar(files)).texts == ["one", "two"]


def test_images_alone_are_samples_and_the_format_can_be_named(read):
    assert read("a.tar", tar({"a.png": png(0), "README": "x"}), keep=["__key__"]).rows == [{"__key__": "a"}]
    found = read("a.tar", tar({"a.de": "ja", "a.en": "yes"}), format="webdataset", keep=[])
    assert found.rows == [{"__key__": "a", "de": b"ja", "en": b"yes"}]


def test_archives_have_the_splits_of_their_names_also_within_another(tmp_path):
    archives = {"train-0.tar": tar(PAIRS), "test-0.tar.gz": tar({"9.png": png(9), "9.txt": "9"}, "w:gz")}
    for source in (write_folder(tmp_path / "in", archives), write(tmp_path / "all.zip", zipped(archives))):
        build(source, tmp_path / "out", replace=True)
        assert [column(tmp_path / "out", "txt", split=split) for split in ("train", "test")] == [["1 2", "3"], ["9"]]


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (tar([*PAIRS.items(), ("1.txt", "again")]), "more than one member named 1.txt"),
        (tar(random_samples(random.Random(0), 50))[:-20_000], "Copy it again"),
        (zipped({"0.png": png(0), "metadata.csv": "file_name,text\n0.png,a\n"}), "Unpack it"),
    ],
    ids=["repeated name", "cut off", "media folder"],
)
def test_an_archive_that_would_lose_data_is_refused(read, data, problem):
    with pytest.raises(ShardmillError, match=problem):
        read("a.tar", data, keep=[])


def test_memory_does_not_grow_with_the_archive(tmp_path):
    files = ((f"{number}.{suffix}", b"1" * 50_000) for number in range(600) for suffix in ("jpg", "txt"))
    source = write(tmp_path / "a.tar", tar(files))
    tracemalloc.start()
    try:
        built = build(source, tmp_path / "out")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert built.manifest.splits["train"].rows == 600
    assert peak < source.stat().st_size / 2


def test_held_out_samples_are_never_trained_on_in_silence(tmp_path):
    names = [f"{split}/0.{suffix}" for split in ("train", "test") for suffix in ("jpg", "txt")]
    source = write(tmp_path / "in.tar", tar({name: name.encode() for name in names}))
    with pytest.raises(ShardmillError, match="has samples in both train/ and test/"):
        build(source, tmp_path / "out")
    assert build(source, tmp_path / "some", exclude=["test/*"]).counts.rows == 1
    assert build([], tmp_path / "all", splits={"train": [str(source)]}).counts.rows == 2
