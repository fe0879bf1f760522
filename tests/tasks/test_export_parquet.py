import io

import duckdb
import pyarrow.parquet as pq
import pytest

from shardmill.errors import UsageError
from tests.support.building import build, counting, rows, write
from tests.support.exporting import export

RECORDS = [{"text": text, "id": n, "tags": ["a"] * (n % 3)} for n, text in enumerate(counting([3, 1, 9] * 20))]


def exported(output, split):
    names = sorted(name for name in output.walk() if name.startswith(f"{split}/"))
    return [row for name in names for row in pq.read_table(io.BytesIO((output / name).read())).to_pylist()]


@pytest.mark.parametrize("options", [None, {"keep": "id,tags"}, {"pack": 16}], ids=str)
def test_it_has_the_rows_of_one_version(tmp_path, place, numbers, options):
    for records in (RECORDS, RECORDS[5:]):
        source = write(tmp_path / "a.jsonl", records)
        build(source, tmp_path / "set", options and numbers, shard_size=1000, validation_fraction=0.3, **options or {})
    result = export(tmp_path / "set", place, "parquet", version=1)
    for split in ("train", "validation"):
        assert exported(place, split) == rows(tmp_path / "set", split, version=1)
        assert f"{split}: {place}/{split}/*.parquet" in result.settings


def test_a_glob_never_takes_in_another_version(tmp_path, numbers):
    dataset, output = tmp_path / "set", tmp_path / "plain"
    for records, shard_size in ((RECORDS, 500), (RECORDS[5:], 5000)):
        build(write(tmp_path / "a.jsonl", records), dataset, numbers, keep="id", shard_size=shard_size)
    assert export(f"{dataset}@1", output, "parquet").parts_written > 2
    with pytest.raises(UsageError, match="already holds an export of other data"):
        export(dataset, output, "parquet")
    export(dataset, output, "parquet", replace=True)
    assert duckdb.sql(f"select id from '{output}/train/*.parquet'").fetchall() == [(n,) for n in range(5, 60)]
    (path,) = output.glob("train/*")
    assert "BYTE_STREAM_SPLIT" not in pq.read_metadata(path).row_group(0).column(0).encodings

    assert export(dataset, output, "parquet").parts_written == 0
    path.write_bytes(path.read_bytes()[:-9])
    assert export(dataset, output, "parquet").parts_written == 1
    export(dataset, output, "parquet", tokens_only=True)
    assert pq.read_schema(path).names == ["input_ids"]

    write(output / "train/mine.parquet", b"")
    with pytest.raises(UsageError, match=r"has train/mine\.parquet, which"):
        export(dataset, output, "parquet")
    with pytest.raises(UsageError, match="keeps the rows in their order"):
        export(dataset, tmp_path / "other", "parquet", seed=1)
