"""Mosaic's streaming: `write FOLDER PARQUET...` converts, and `read URL` times it with a cold cache.

Its samples are sequences of uint16 that were cut beforehand, as llm-foundry stores them. An epoch would take
minutes, so the rate is that of its first seconds.
"""

import json
import os
import sys
import tempfile
import time
from types import ModuleType

import numpy as np
import pyarrow.parquet as pq
import torch

sys.modules["streaming.vision"] = ModuleType("unused")  # It needs a torchvision that matches PyTorch's build.
import streaming  # noqa: E402

SECONDS = 15


def write(folder, files):
    with streaming.MDSWriter(out=folder, columns={"tokens": "bytes"}) as writer:
        for file in files:
            ids = pq.read_table(file)["input_ids"].combine_chunks().flatten().to_numpy().astype(np.uint16)
            for start in range(0, len(ids) - 2047, 2048):
                writer.write({"tokens": ids[start : start + 2048].tobytes()})


def collate(samples):
    joined = b"".join(sample["tokens"] for sample in samples)
    return torch.from_numpy(np.frombuffer(joined, np.uint16).astype(np.int64).reshape(-1, 2048))


def read(url):
    os.environ["S3_ENDPOINT_URL"] = os.environ.get("AWS_ENDPOINT_URL", "")
    place = {"remote": url, "local": tempfile.mkdtemp()} if "://" in url else {"local": url}
    dataset = streaming.StreamingDataset(**place, batch_size=8, shuffle=True)
    tokens, start = 0, time.perf_counter()
    for batch in torch.utils.data.DataLoader(dataset, batch_size=8, collate_fn=collate):
        tokens += batch.numel()
        if time.perf_counter() - start > SECONDS:
            break
    print(json.dumps({"rate": tokens / (time.perf_counter() - start)}), flush=True)
    os._exit(0)  # Its threads would wait for the rest of the epoch.


if __name__ == "__main__":
    action, url, *files = sys.argv[1:]
    if action == "write":
        write(url, files)
    else:
        read(url)
