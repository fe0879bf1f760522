import datetime
import decimal
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill.errors import ShardmillError
from tests.support.building import build, write
from tests.support.chats import chat_tokenizer
from tests.support.files import arrow, parquet

TEXTS = [f"text {number}" for number in range(500)]
TABLE = pa.table({"Text": pa.array(TEXTS, pa.large_string()), "meta": [{"n": n, "s": "x"} for n in range(500)]})
WRITERS = {"parquet": parquet, "stream": arrow, "file": lambda table: arrow(table, pa.ipc.new_file)}


@pytest.mark.parametrize("kind", WRITERS)
def test_content_decides_and_large_files_are_spread(read, kind):
    found = read("data.bin", WRITERS[kind](TABLE), keep=["text,meta.n"], shard_size=3000)
    assert found.rows == [{"text": text, "meta.n": number} for number, text in enumerate(TEXTS)]
    assert (found.built > 2) == (kind != "stream")


@pytest.mark.parametrize("kind", WRITERS)
def test_a_cut_off_file_fails_the_build(read, kind):
    with pytest.raises(ShardmillError, match=r"data\.bin is not valid"):
        read("data.bin", WRITERS[kind](TABLE)[:-100])


def test_every_kind_of_column_passes_through_and_reads_back(read):
    moment = datetime.datetime(2020, 1, 2, 3, 4, 5)
    table = pa.table(
        {
            "when": pa.array([moment, None], pa.timestamp("s")),
            "day": pa.array([moment.date(), None], pa.date64()),
            "price": [decimal.Decimal("1.50"), None],
            "kind": pa.array(["a", None]).dictionary_encode(),
            "flag": [True, None],
            "blob": [b"\xff", None],
            "nested": [[{"a": [1, None]}, None], None],
            "nothing": [None, None],
        }
    )
    found = read("a.arrow", arrow(table), keep=[])
    assert found.rows == table.to_pylist()
    assert list(shardmill.Dataset(found.output)) == table.to_pylist()


def test_invalid_utf8_in_parquet_is_rejected_alone(read):
    texts = pa.array([b"good", b"\xff", b"also"]).view(pa.string())
    sink = io.BytesIO()
    pq.write_table(pa.table({"text": texts}), sink, write_statistics=False)
    found = read("a.parquet", sink.getvalue())
    assert (found.texts, found.rejects[0].position) == (["good", "also"], "row 2")


VALUES = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
FORMS = {
    "bytes": pa.array([row.tobytes() for row in VALUES]),
    "flat": pa.array(VALUES.reshape(4, 6).tolist()),
    "nested": pa.array(VALUES.tolist()),
    "arrow": pa.FixedShapeTensorArray.from_numpy_ndarray(VALUES),
}


@pytest.mark.parametrize("form", FORMS)
def test_tensors_in_any_form(read, tmp_path, form):
    data = parquet(pa.table({"x": FORMS[form]}))
    built = shardmill.Dataset(read("a.parquet", data, keep=[], tensor=["x:float32:2,3"]).output)
    foreign = shardmill.Dataset.from_parquet(tmp_path / "0/a.parquet", tensors={"x": ("float32", (2, 3))})
    for dataset in (built, foreign):
        (batch,) = shardmill.Stream(dataset, batch_size=4, shuffle=False)
        assert batch["x"].dtype == np.float32
        assert batch["x"].tolist() == VALUES.tolist()


def test_a_row_of_the_wrong_shape_is_rejected(read):
    found = read("a.jsonl", [{"x": [1, 2]}, {"x": [1]}, {"x": None}, {"x": [300, 1]}], keep=[], tensor=["x:uint8:2"])
    assert found.rows == [{"x": [1, 2]}]
    assert [reject.position for reject in found.rejects] == ["line 2", "line 3", "line 4"]


def test_arrow_streams_that_were_joined_are_all_read(read):
    assert read("a.arrow", b"".join(arrow(pa.table({"text": [text]})) for text in "ab")).texts == ["a", "b"]


@pytest.mark.parametrize(
    "kind",
    [
        "parquet",
        "stream",
        "file",
    ],
)
def test_a_tool_call_gets_no_arguments_of_other_rows(tmp_path, small_gpt2, kind):
    tokenizer, _ = chat_tokenizer("llama", small_gpt2, tmp_path)
    calls = [{"function": {"name": "f", "arguments": arguments}} for arguments in ({"a": 3}, {"b": 1})]
    messages = [[{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call]}] for call in calls]
    source = write(tmp_path / "in", WRITERS[kind](pa.table({"messages": messages})))
    build(source, tmp_path / "out", tokenizer, messages_column="messages")
    assert '"arguments": {"a": 3}' in shardmill.Dataset(tmp_path / "out").decode(0)
