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
    writer = TokenWriter(sink.write, pa.schema({"a": KIND, "b": KIND}), "split" if split else "plain")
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


@pytest.mark.parametrize("encoding", ["split", "plain"])
def test_masks_that_span_pages_are_read_by_others_and_never_as_ids(tmp_path, encoding):
    random = np.random.default_rng(0)
    masks = [(random.random(length) < 0.5).tolist() for length in (1, 7, 8, 9, 50, 3)]
    rows = [{"ids": list(range(len(mask))), "mask": mask} for mask in masks]
    schema = pa.schema({"ids": KIND, "mask": pa.list_(pa.bool_())})
    with open(tmp_path / "file", "wb") as file, patch.object(token_parquet, "_PAGE_VALUES", 13):
        writer = TokenWriter(file.write, schema, encoding)
        writer.write_batch(pa.RecordBatch.from_pylist(rows, schema)[1:], len(rows) - 1)
        writer.add_key_value_metadata({b"key": b"value"})
        writer.close()
    stored = pq.ParquetFile(tmp_path / "file", page_checksum_verification=True)
    assert (stored.schema_arrow, stored.read().to_pylist()) == (schema, rows[1:])
    assert stored.metadata.metadata == {b"key": b"value"}
    assert polars.read_parquet(tmp_path / "file").to_dicts() == rows[1:]
    assert duckdb.read_parquet(str(tmp_path / "file")).fetchall() == [tuple(row.values()) for row in rows[1:]]
