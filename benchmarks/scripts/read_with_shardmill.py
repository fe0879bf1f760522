"""One measurement of the reader, in a process of its own: python read_with_shardmill.py WHAT URL"""

import json
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import psutil
import pyarrow.parquet as pq

import shardmill
from shardmill.common.memory import peak_memory

SHAPE = {"batch_size": 8, "seq_len": 2048}


def rate(batches):
    start = time.perf_counter()
    return {"rate": sum(len(batch["input_ids"]) for batch in batches) * 2048 / (time.perf_counter() - start)}


def bare(url):
    files, tokens, start = shardmill.Dataset(url).files, 0, time.perf_counter()
    for file in map(pq.ParquetFile, files):
        for group in range(file.num_row_groups):
            tokens += len(file.read_row_group(group, use_threads=False)["input_ids"].chunk(0).values)
    return {"rate": tokens / (time.perf_counter() - start)}


def numpy(url):
    return rate(shardmill.Stream(url, **SHAPE))


def labels(url):
    return rate(shardmill.Stream(url, **SHAPE, columns=["input_ids", "labels", "position_ids"]))


def _copies(url, count):
    """A Mix of so many links to the dataset, with unequal weights. Each part gets its own order."""
    links = [Path(tempfile.mkdtemp(), "link") for _ in range(count)]
    for link in links:
        link.symlink_to(url)
    return shardmill.Mix({str(link): 1 + number % 4 for number, link in enumerate(links)})


def mix(url):
    stream = shardmill.Stream(_copies(url, 10), **SHAPE)
    return rate(islice(stream, len(stream) // 10))


def mix_ranks(url):
    """Eight of 256 ranks, for 1,000 steps. What they fetch ahead of the last counts too."""
    parts, dataset, fetched = _copies(url, 50), shardmill.Dataset(url), 0
    for rank in range(3, 256, 32):
        stream = shardmill.Stream(parts, **SHAPE, rank=rank, world_size=256)
        rate(islice(stream, 1000))
        fetched += stream.stats()["bytes_read"]
    size = sum(Path(file).stat().st_size for file in dataset.files)
    return {"ratio": fetched / (8 * 1000 * 8 * 2048 * size / dataset.num_tokens)}


def torch(url):
    from torch.utils.data import DataLoader

    return rate(DataLoader(shardmill.torch.StreamDataset(url, **SHAPE), batch_size=None))


def epochs(url):
    stream = shardmill.Stream(url, **SHAPE, epochs=4)  # so that the third ends like the first, reading ahead
    sizes = []
    for number, _ in enumerate(stream, 1):
        if number % (len(stream) // 4) == 0:
            sizes.append(psutil.Process().memory_info().rss)
        if len(sizes) == 3:
            return {"first": sizes[0], "third": sizes[2]}
    raise AssertionError


def resume(url):
    stream_type, start = shardmill.Stream, time.perf_counter()
    stream = stream_type(url, **SHAPE)
    stream.load_state_dict(stream.state_dict() | {"step": len(stream) * 4 // 5})
    for _ in stream:
        return {"seconds": time.perf_counter() - start, "peak": peak_memory()}
    raise AssertionError


def ranks(url):
    from torch.utils.data import DataLoader, get_worker_info

    def bytes_read(_):
        return get_worker_info().dataset.stats()["bytes_read"]

    sources = [shardmill.torch.StreamDataset(url, **SHAPE, rank=rank, world_size=4) for rank in range(4)]
    return {"bytes": sum(max(DataLoader(s, batch_size=None, num_workers=2, collate_fn=bytes_read)) for s in sources)}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
