"""What can't be read within --worker-memory is refused before it is, and what can is read in small batches."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill.common.text import MIB
from shardmill.errors import ShardmillError
from tests.support.building import build, column, write

LONG = "mill " * 100_000


def long_table():
    return pa.table({"text": [f"{number} {LONG}" for number in range(130)]})


def compressed(opener):
    def save(path):
        table = long_table()
        with opener(path, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
            writer.write_table(table)

    return save


def late_page(path):
    table = pa.concat_tables([pa.table({"text": ["short"] * 3072}), long_table()]).combine_chunks()
    pq.write_table(table, path, use_dictionary=False, compression="zstd", data_page_size=1000)


TOO_LARGE = {
    "a.parquet": lambda path: pq.write_table(long_table(), path, compression="zstd"),
    "late.parquet": late_page,
    "a.feather": compressed(pa.ipc.new_file),
    "a.arrow": compressed(pa.ipc.new_stream),
    "a.json": lambda path: write(path, json.dumps({"data": [{"text": LONG}] * 30})),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_part_that_must_be_read_whole_is_refused_with_a_memory_that_suffices(tmp_path, name):
    TOO_LARGE[name](tmp_path / name)
    with pytest.raises(ShardmillError, match=rf"{name} has .* must be read whole") as raised:
        build(tmp_path / name, tmp_path / "out", worker_memory="360MiB")
    memory = re.search(r"--worker-memory ([\d.]+GiB)", str(raised.value))[1]
    assert build(tmp_path / name, tmp_path / "out", worker_memory=memory).counts.read_bytes > 30 * len(LONG)


@pytest.mark.parametrize("form", ["dictionary pages", "dictionary type", "prefixes", "small pages"])
def test_a_small_file_of_long_repeated_values_is_decoded_a_little_at_a_time(tmp_path, form):
    values = pa.DictionaryArray.from_arrays(pa.array([0] * 20_000 + [1] * 500, pa.int32()), ["short", LONG])
    options = {"store_schema": form == "dictionary type"}
    if form == "prefixes":
        values, options = values.dictionary_decode(), {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    if form == "small pages":
        values = pa.chunked_array([pa.array(["short"] * 1_000_000), values[20_000:].dictionary_decode()])
        options = {"use_dictionary": False, "write_batch_size": 2, "row_group_size": len(values)}
    count = len(values)
    pq.write_table(pa.table({"text": values}), tmp_path / "a.parquet", **options)
    del values
    code = write(
        tmp_path / "t.py", "import pyarrow\nf = lambda b: {'held': [pyarrow.total_allocated_bytes()] * len(b['text'])}"
    )
    before = pa.total_allocated_bytes()
    build(tmp_path / "a.parquet", tmp_path / "out", transform=f"{code}:f", keep=["held:int"], worker_memory="512MiB")
    held = column(tmp_path / "out", "held")
    assert (len(held), max(held) - before < 100 * MIB) == (count, True)
