"""shardmill's own Parquet pages, against three other readers."""

import io
import json
import tempfile
from pathlib import Path
from unittest.mock import ANY, patch

import duckdb
import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.format import token_parquet
from shardmill.format.token_parquet import CHUNKS_KEY, TokenColumn, TokenWriter

KIND = pa.list_(pa.int32())
ids = st.sampled_from([8, 16, 24, 31]).flatmap(
    lambda bits: st.lists(st.integers(0, 2**bits - 1), min_size=1, max_size=20)
)


def written(groups, split=True):
    sink = io.BytesIO()
    writer = TokenWriter(sink.write, ["a", "b"], "split" if split else "plain")
    for rows in groups:
        batch = pa.record_batch({"a": pa.array([[0], *rows], KIND), "b": pa.array([[0], *rows[::-1]], KIND)})[1:]
        writer.write_batch(batch, len(batch))
    writer.add_key_value_metadata({b"key": b"value"})
    writer.close()
    return sink.getvalue()


def check_all_readers(groups, data):
    expected = [{"a": a, "b": b} for rows in groups for a, b in zip(rows, rows[::-1], strict=True)]
    file = pq.ParquetFile(io.BytesIO(data), page_checksum_verification=True)
    assert file.read().to_pylist() == expected
    assert file.schema_arrow == pa.schema({"a": KIND, "b": KIND})
    assert file.metadata.metadata == {b"key": b"value", CHUNKS_KEY: ANY}
    assert polars.read_parquet(data).to_dicts() == expected
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "file").write_bytes(data)
        assert duckdb.read_parquet(f"{folder}/file").fetchall() == [(row["a"], row["b"]) for row in expected]
    for number, rows in enumerate(groups):
        chunk = file.metadata.row_group(number).column(0)
        stored = memoryview(data)[chunk.data_page_offset :][: chunk.total_compressed_size]
        column = TokenColumn(stored, json.loads(file.metadata.metadata[CHUNKS_KEY])[number][0])
        assert column.edges()[[0, -1]].tolist() == [0, len(column.values)]
        assert [row.tolist() for row in np.split(column.values, column.edges()[1:-1])] == rows


@settings(max_examples=60)
@given(st.lists(st.lists(ids, min_size=1, max_size=6), min_size=1, max_size=20), st.booleans())
def test_any_rows_and_groups(groups, split):
    check_all_readers(groups, written(groups, split))


@settings(max_examples=60)
@given(st.lists(ids, min_size=1, max_size=10), st.integers(1, 20))
def test_a_row_may_cross_pages(rows, page):
    with patch.object(token_parquet, "_PAGE_VALUES", page):
        data = written([rows])
    check_all_readers([rows], data)


def test_a_document_of_several_whole_pages():
    groups = [[[7], list(range(1_200_000)), [8, 9]]]
    check_all_readers(groups, written(groups))


def test_other_readers_see_damage_by_the_page_checksum():
    data = bytearray(written([[list(range(1000))]]))
    data[100] ^= 1
    with pytest.raises(OSError, match="CRC"):
        pq.ParquetFile(io.BytesIO(data), page_checksum_verification=True).read()
