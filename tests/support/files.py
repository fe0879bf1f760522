"""Tables as the bytes of Parquet and Arrow files."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq


def parquet(table, rows=50):
    sink = io.BytesIO()
    pq.write_table(table, sink, row_group_size=rows)
    return sink.getvalue()


def arrow(table, opener=pa.ipc.new_stream, rows=50):
    sink = io.BytesIO()
    with opener(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=rows)
    return sink.getvalue()


def save_to_disk(folder, tables, rows=50):
    """The layout of `datasets.Dataset.save_to_disk`, from tables by file name. `folder` is a Location."""
    for name, table in tables.items():
        (folder / name).write(arrow(table, rows=rows))
    (folder / "dataset_info.json").write(b"{}")
    (folder / "state.json").write(json.dumps({"_data_files": [{"filename": name} for name in tables]}).encode())
