"""Ray Data's read, map and write, fused into tasks on two cores, with tokenizers 1.x and Arrow batches."""

import os
import sys

import numpy as np
import pyarrow as pa
import tokenizers

os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_TMPDIR="/tmp")  # on loopback
# Even so, Ray asks the clouds' metadata addresses where it is. This sends those requests to a closed port here.
os.environ.update(http_proxy="http://127.0.0.1:1", no_proxy="127.0.0.1,localhost")


def tokenize(batch, definition):
    if not hasattr(sys, "tokenizer"):  # the function is sent with each task, and only modules outlast that
        tokenizers.set_max_threads(1)
        sys.tokenizer = tokenizers.Tokenizer.from_file(definition).compile()
    texts = [text for text in batch["text"].to_pylist() if text.strip()]
    rows = [np.from_dlpack(e.ids_dlpack) for e in sys.tokenizer.encode_batch(texts, encode_special_tokens=True)]
    edges = np.cumsum([0, *map(len, rows)])
    ids = np.insert(np.concatenate(rows, dtype=np.int32, casting="unsafe"), edges[1:], 50256)
    return pa.table({"input_ids": pa.ListArray.from_arrays((edges + np.arange(len(edges))).astype(np.int32), ids)})


if __name__ == "__main__":
    import ray

    definition, corpus, output, scratch = sys.argv[1:]
    ray.init(num_cpus=2, include_dashboard=False, object_spilling_directory=scratch, log_to_driver=False)
    ray.data.DataContext.get_current().enable_progress_bars = False
    data = ray.data.read_json(corpus, override_num_blocks=len(os.listdir(corpus)))
    data = data.map_batches(tokenize, batch_size=1000, batch_format="pyarrow", fn_args=[definition])
    data.write_parquet(output)
