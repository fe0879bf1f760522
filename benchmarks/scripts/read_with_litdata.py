"""litdata's TokensLoader: `write FOLDER PARQUET...` converts, and `read URL` times an epoch with a cold cache."""

import json
import os
import sys
import tempfile
import time

import litdata
import pyarrow.parquet as pq
import torch
from litdata.streaming import downloader


def documents(file):
    for batch in pq.ParquetFile(file).iter_batches(1000):
        yield torch.tensor(batch["input_ids"].flatten().to_numpy())


if __name__ == "__main__":
    action, url, *files = sys.argv[1:]
    if action == "write":
        litdata.optimize(
            documents, files, url, chunk_size=2048 * 8192, item_loader=litdata.TokensLoader(), num_workers=1
        )
    else:
        downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # its fastest downloader has no setting for this
        remote = {"storage_options": {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}, "cache_dir": tempfile.mkdtemp()}
        loader = litdata.TokensLoader(block_size=2048)
        dataset = litdata.StreamingDataset(url, item_loader=loader, shuffle=True, **(remote if "://" in url else {}))
        start = time.perf_counter()
        tokens = sum(batch.numel() for batch in litdata.StreamingDataLoader(dataset, batch_size=8))
        print(json.dumps({"rate": tokens / (time.perf_counter() - start)}))
