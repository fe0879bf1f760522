"""Write a dataset's row groups again, to nowhere: python write_pages.py shardmill|pyarrow URL"""

import json
import sys
import time

import pyarrow as pa
import pyarrow.parquet as pq

import shardmill
from shardmill.format.token_parquet import TokenWriter
from shardmill.format.writer import parquet_options

files = map(pq.ParquetFile, shardmill.Dataset(sys.argv[2]).files)
groups = [file.read_row_group(n).combine_chunks().to_batches()[0] for file in files for n in range(file.num_row_groups)]
schema, sink, start = groups[0].schema, pa.MockOutputStream(), time.perf_counter()
if sys.argv[1] == "shardmill":
    writer = TokenWriter(sink.write, schema, "split")
else:
    writer = pq.ParquetWriter(sink, schema, **parquet_options(schema, "split"))
for group in groups:
    writer.write_batch(group, row_group_size=group.num_rows)
writer.close()
print(json.dumps({"rate": sum(len(group["input_ids"].values) for group in groups) / (time.perf_counter() - start)}))
