"""Shuffled 8 x 2048 batches into a PyTorch loop, beside four other readers. None has loader workers."""

from functools import partial

import shardmill
from benchmarks.bench import SCRIPTS
from benchmarks.measure import in_turn, mib, reported, table, verdict
from benchmarks.peers import QUIET
from benchmarks.reader import read

_SETTINGS = QUIET | {"LITDATA_DISABLE_VERSION_CHECK": "1", "AWS_ALLOW_HTTP": "true"}


def run(bench):
    dataset = bench.dataset(10)
    files = shardmill.Dataset(dataset).files

    def peer(name, folder, *arguments):
        return bench.run([bench.peer(name), SCRIPTS / f"read_with_{name}.py", *arguments], _SETTINGS, [folder])

    def converted(name):
        folder = bench.work / f"{name}-10x"
        if not (folder / "index.json").exists():
            peer(name, dataset, "write", folder, *files)
        return folder

    folders = [dataset, converted("litdata"), converted("mosaic")]
    for store, (ours, chunks, shards) in (("local", folders), ("S3", map(bench.upload, folders))):
        runs = in_turn(
            bench.repeat,
            shardmill=partial(read, bench, "torch", ours),
            litdata=partial(peer, "litdata", chunks, "read", chunks),
            datasets=partial(peer, "datasets", ours, *shardmill.Dataset(str(ours)).files),
        )
        runs |= in_turn(
            1,  # These are slow.
            mosaic=partial(peer, "mosaic", shards, "read", shards),
            zephon=partial(peer, "zephon", ours, ours / "data/train"),
        )
        rows = [("10x", "M tokens/s", "peak RSS", "extra disk", "shardmill's rate over it")]
        targets = {"litdata": 2.5, "datasets": 2}
        for name, each in runs.items():
            rate = reported(each, "rate")
            lead = reported(runs["shardmill"], "rate") / rate
            ratio = verdict(lead, targets[name]) if name in targets else f"{lead:.2f}"
            memory, disk = max(run.largest for run in each), max(run.scratch for run in each)
            rows.append((f"{name}, {store}", f"{rate / 1e6:.1f}", mib(memory), mib(disk), ratio))
        table(*rows)
