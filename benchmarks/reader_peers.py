"""Shuffled 8 x 2048 batches into a PyTorch loop, beside litdata and datasets. None has loader workers."""

from functools import partial

import shardmill
from benchmarks.bench import SCRIPTS
from benchmarks.measure import in_turn, mib, reported, table, verdict
from benchmarks.peers import QUIET
from benchmarks.reader import read

_SETTINGS = QUIET | {"LITDATA_DISABLE_VERSION_CHECK": "1"}


def run(bench):
    dataset, chunks = bench.dataset(10), bench.work / "litdata-10x"
    files = shardmill.Dataset(dataset).files

    def peer(name, folder, *arguments):
        return bench.run([bench.peer(name), SCRIPTS / f"read_with_{name}.py", *arguments], _SETTINGS, [folder])

    if not (chunks / "index.json").exists():
        peer("litdata", dataset, "write", chunks, *files)
    rows = [("10x", "M tokens/s", "peak RSS", "extra disk", "shardmill's rate over it")]
    for store, ours, theirs in (("local", dataset, chunks), ("S3", bench.upload(dataset), bench.upload(chunks))):
        runs = in_turn(
            bench.repeat,
            shardmill=partial(read, bench, "torch", ours),
            litdata=partial(peer, "litdata", theirs, "read", theirs),
            datasets=partial(peer, "datasets", ours, *shardmill.Dataset(str(ours)).files),
        )
        targets = {"litdata": 2, "datasets": 2}
        for name, each in runs.items():
            rate = reported(each, "rate")
            ratio = verdict(reported(runs["shardmill"], "rate") / rate, targets[name]) if name in targets else ""
            memory, disk = max(run.largest for run in each), max(run.scratch for run in each)
            rows.append((f"{name}, {store}", f"{rate / 1e6:.0f}", mib(memory), mib(disk), ratio))
    table(*rows)
