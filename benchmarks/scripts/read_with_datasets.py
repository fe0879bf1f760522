"""datasets' streaming over the same Parquet files, on its Arrow fast path.

It shuffles the files and a buffer of sequences. It is spared the step to PyTorch.
"""

import json
import sys
import time

import datasets
import pyarrow as pa


def cut(table):
    ids = table["input_ids"].combine_chunks().flatten()
    return pa.table({"input_ids": pa.FixedSizeListArray.from_arrays(ids[: len(ids) // 2048 * 2048], 2048)})


if __name__ == "__main__":
    data = datasets.load_dataset("parquet", data_files=sys.argv[1:], split="train", streaming=True)
    data = data.with_format("arrow").map(cut, batched=True).shuffle(seed=0, buffer_size=1000)
    start = time.perf_counter()
    tokens = sum(len(batch["input_ids"].combine_chunks().flatten().to_numpy()) for batch in data.iter(8))
    print(json.dumps({"rate": tokens / (time.perf_counter() - start)}))
