"""The reader's rate, memory, resuming and mixing."""

import os
import sys
from functools import partial

import msgspec
import numpy as np

from benchmarks.bench import SCRIPTS
from benchmarks.measure import MIB, folder_size, in_turn, mib, reported, table, verdict
from shardmill.format.index import read_receipts, store_index
from shardmill.format.manifest import encode_manifest, read_manifest, summarize_splits
from shardmill.reader.order.epoch import EpochOrder, OrderSettings
from shardmill.storage import Location
from tests.support.proxy import proxy


def read(bench, what, url, env=None):
    return bench.run([sys.executable, SCRIPTS / "read_with_shardmill.py", what, url], env, [url])


def run(bench):
    dataset = bench.dataset(10)
    runs = in_turn(
        bench.repeat,
        **{what: partial(read, bench, what, dataset) for what in ("numpy", "bare", "resume", "mix", "labels")},
    )
    remote, endpoint = bench.upload(dataset), os.environ["AWS_ENDPOINT_URL"]
    with proxy(endpoint) as near, proxy(endpoint, delay=0.03) as far:
        paths = {
            name: partial(read, bench, "numpy", remote, {"AWS_ENDPOINT_URL": url})
            for name, url in (("near", near), ("far", far))
        }
        runs |= in_turn(bench.repeat, **paths)
    ours, bare, near, far = (reported(runs[name], "rate") / 1e6 for name in ("numpy", "bare", "near", "far"))
    epochs, huge = read(bench, "epochs", dataset), read(bench, "resume", _trillion(bench, dataset))
    first, third = epochs.result["first"], epochs.result["third"]
    spread = read(bench, "mix_ranks", dataset).result["ratio"]
    fetched = read(bench, "ranks", dataset).result["bytes"] / folder_size(dataset / "data")
    table(
        ("shuffled 8 x 2048 batches, 10x", "measured"),
        (f"{ours:.0f}M tokens/s, over a bare read_row_group loop's {bare:.0f}M", verdict(ours / bare, 0.6)),
        (
            f"S3 with 30 ms a request, {far:.0f}M tokens/s, over the same proxy with none, {near:.0f}M",
            verdict(far / near, 0.7),
        ),
        ("a Mix of ten parts, over one dataset", verdict(reported(runs["mix"], "rate") / 1e6 / ours, 0.8)),
        ("with labels and position_ids, over ids alone", verdict(reported(runs["labels"], "rate") / 1e6 / ours, 0.6)),
        ("bytes fetched by 256 ranks from a Mix of 50, over those used", verdict(spread, most=3)),
        (f"RSS after the third epoch, {mib(third)}, over that after the first", verdict(third / first, most=1.1)),
        ("peak RSS, MiB", verdict(epochs.largest / MIB, most=1024, digits=0)),
        ("seconds from opening to the first batch at 80%", verdict(reported(runs["resume"]), most=1)),
        ("bytes fetched by 4 ranks with 2 loader workers each, over the dataset's", verdict(fetched, most=1.1)),
        ("a trillion tokens: seconds from opening to the first batch at 80%", verdict(huge.result["seconds"], most=5)),
        ("a trillion tokens: peak RSS by then, MiB", verdict(huge.result["peak"] / MIB, most=500, digits=0)),
    )

    few, many = (_fit_keras(bench, files) for files in (30, 300))
    table(("Keras on (128, 128, 2) tensors", "30 files", "300 files"), ("peak RSS", mib(few), mib(many)))
    _mixing()


def _fit_keras(bench, files):
    folder = bench.empty("tensors")
    return bench.run([sys.executable, SCRIPTS.parents[1] / "examples/fit_keras.py", folder, "--files", files]).largest


def _trillion(bench, dataset):
    """A dataset whose index lists one real file again and again."""
    root, source = Location(bench.empty("trillion")), Location(dataset)
    (bench.work / "trillion/data").symlink_to(dataset / "data")
    manifest = read_manifest(source)
    receipt = next(read_receipts(source, manifest))
    receipts = [receipt] * -(-(10**12) // receipt.counts.tokens)
    splits = summarize_splits(file for receipt in receipts for file in receipt.files)
    manifest = msgspec.structs.replace(manifest, version=1, index=store_index(root, receipts), splits=splits)
    (root / "manifests/00000001.json").write(encode_manifest(manifest))
    return root


def _mixing(sources=20, groups=40_000):
    """On the order alone: 10 billion tokens, sorted into equal sources."""
    tokens, rows = np.full(groups, 1 << 18), [("global batch", "order", "sources in a batch", "skew in 100 steps")]
    for batch in (8, 256):
        order = EpochOrder(tokens, tokens * 4, OrderSettings(0, True, 256 * MIB, batch, 2048, True), 0)
        places = np.concatenate([order.window_samples(window, range(batch)) for window in range(len(order.edges) - 1)])
        ours = order.groups[places * 2048 >> 18] * sources // groups
        full = np.random.default_rng(0).permutation(ours.ravel()).reshape(ours.shape)
        for name, drawn in (("shardmill", ours), ("full shuffle", full)):
            distinct = 1 + (np.diff(np.sort(drawn), axis=1) != 0).sum(axis=1).mean()
            spans = drawn[: len(drawn) // 100 * 100].reshape(-1, 100 * batch)
            shares = np.array([np.bincount(span, minlength=sources) for span in spans]) / (100 * batch)
            rows.append((batch, name, f"{distinct:.1f}", f"{np.abs(shares - 1 / sources).sum(axis=1).mean() / 2:.1%}"))
    table(*rows)
