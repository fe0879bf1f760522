"""Daft's native runner, with tokenizers 1.x on its threads. Its own processes were slower."""

import os
import sys

import numpy as np
import pyarrow as pa
import tokenizers

os.environ.update(DO_NOT_TRACK="1", DAFT_PROGRESS_BAR="0")

import daft

definition, corpus, output, scratch = sys.argv[1:]
sys.tokenizer = tokenizers.Tokenizer.from_file(definition).compile()  # where the function, which is pickled, finds it


@daft.func.batch(return_dtype=daft.DataType.list(daft.DataType.int32()), batch_size=1000, use_process=False)
def tokenize(texts):
    encodings = sys.tokenizer.encode_batch(texts.to_pylist(), encode_special_tokens=True)
    rows = [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
    edges = np.cumsum([0, *map(len, rows)])
    ids = np.insert(np.concatenate(rows, dtype=np.int32, casting="unsafe"), edges[1:], 50256)
    return pa.LargeListArray.from_arrays(edges + np.arange(len(edges)), ids)


text = daft.col("text")
data = daft.read_json(f"{corpus}/*.jsonl").where(text.lstrip() != "")
data.select(tokenize(text).alias("input_ids")).write_parquet(output)
