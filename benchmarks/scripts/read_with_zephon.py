"""zephon over the same Parquet files, whose documents it shuffles, joins and cuts: python read_with_zephon.py FOLDER

An epoch would take minutes, so the rate is that of its first seconds.
"""

import json
import os
import sys
import tempfile
import time

from zephon import Pipeline
from zephon.io import Dataset
from zephon.work import StaticMixtureWorkSource

SECONDS = 15

if __name__ == "__main__":
    os.environ["S3_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL"]
    source = StaticMixtureWorkSource([Dataset.from_path("train", sys.argv[1])], {"train": 1}, shuffle_within_shard=True)
    pipeline = Pipeline(source).pack_flat(2048, algorithm="wrap", tokens_field="input_ids", emit_positions=False)
    pipeline = pipeline.options(io_options={"cache": {"enabled": True, "root": tempfile.mkdtemp()}})
    tokens, start = 0, time.perf_counter()
    for batch in pipeline.batch(8):
        tokens += batch.to_training()["input_ids"].numel()
        if time.perf_counter() - start > SECONDS:
            break
    print(json.dumps({"rate": tokens / (time.perf_counter() - start)}))
