"""The whole command beside datasets, datatrove, Ray Data and Daft, on two cores, with no server running."""

from functools import partial

import matplotlib.figure
import numpy as np
import pyarrow.parquet as pq

from benchmarks.bench import GPT2, SCRIPTS, definition, ids_hash, parquet_hash, streamed_hash
from benchmarks.measure import MIB, folder_size, in_turn, mib, table, verdict, whole

QUIET = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
TARGETS = {"datasets, 1x": 0.9, "datasets, 10x": 2.7}


def run(bench):
    corpora = {"1x": bench.corpus(1), "10x": bench.corpus(10), "2GB": bench.unrepeated}

    def build(tool, size):
        corpus, output = corpora[size], bench.empty(f"{tool}-{size}")
        if tool == "shardmill":
            done = bench.build(corpus, output=output, has_server=False)
        else:
            command = [bench.peer(tool), SCRIPTS / f"build_with_{tool}.py", definition(GPT2), corpus, output]
            done = bench.run([*command, bench.work / "scratch"], QUIET, [corpus])
        done.size = folder_size(output)
        return done

    def compare(repeat, size, *tools):
        return in_turn(repeat, **{f"{tool}, {size}": partial(build, tool, size) for tool in tools})

    build("shardmill", "1x")  # which creates Prefect's database
    runs = compare(bench.repeat, "1x", "shardmill", "datasets", "ray", "daft") | compare(1, "1x", "datatrove")
    runs |= compare(bench.repeat, "10x", "shardmill", "datasets")
    runs |= compare(bench.repeat, "2GB", "shardmill", "datasets") | compare(1, "2GB", "ray", "daft")
    for size in corpora:
        expected = streamed_hash(bench.work / f"shardmill-{size}")
        assert parquet_hash(sorted((bench.work / f"datasets-{size}").iterdir())) == expected
    print(f"2GB has {runs['shardmill, 2GB'][0].result['tokens']:,} tokens.\n")
    stored = sorted((bench.work / "datatrove-1x").glob("*.ds"))
    assert ids_hash(np.fromfile(file, "<u2") for file in stored) == streamed_hash(bench.work / "shardmill-1x")
    assert _rows(bench.work / "ray-1x") == _rows(bench.work / "daft-1x") == _rows(bench.work / "datasets-1x")

    rows = [("all give the same ids", "time", "over shardmill's", "largest process", "extra disk", "output")]
    for name, each in runs.items():
        largest, scratch = max(run.largest for run in each), max(run.scratch for run in each)
        ratio = whole(each) / whole(runs[f"shardmill, {name.partition(', ')[2]}"])
        shown = verdict(ratio, TARGETS[name]) if name in TARGETS else f"{ratio:.2f}"
        rows.append((name, f"{whole(each):.1f} s", shown, mib(largest), mib(scratch), mib(each[0].size)))
    table(*rows)
    _draw({name: each[-1] for name, each in runs.items() if name.endswith("2GB")}, bench.work / "memory.png")


def _rows(folder):
    """A hash of each, in any order, since Ray Data and Daft keep none."""
    columns = (batch["input_ids"] for file in folder.iterdir() for batch in pq.ParquetFile(file).iter_batches(1000))
    return sorted(ids_hash([row.values.to_numpy()]) for column in columns for row in column)


def _draw(runs, path):
    figure = matplotlib.figure.Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, run in runs.items():
        seconds, sizes = np.array(run.timeline).T
        axes.plot(seconds, sizes / MIB / 1024, label=name)
    axes.set(xlabel="seconds", ylabel="RSS of all processes, GiB", ylim=0, xlim=0)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
    print(f"Memory over time: {path}")
