"""The whole command beside datasets, datatrove, Ray Data and Daft, on two cores, with no server running."""

from functools import partial
from itertools import product

import matplotlib.figure
import numpy as np
import pyarrow.parquet as pq

from benchmarks.bench import GPT2, SCRIPTS, definition, ids_hash, parquet_hash, streamed_hash
from benchmarks.measure import MIB, folder_size, in_turn, mib, table, verdict, whole

QUIET = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
TARGETS = {"datasets, 1x": 1, "datasets, 10x": 3}


def run(bench):
    def peer(name, times):
        output, scratch = bench.empty(f"{name}-{times}x"), bench.work / "scratch"
        script = SCRIPTS / f"build_with_{name}.py"
        corpus = bench.corpus(times)
        done = bench.run([bench.peer(name), script, definition(GPT2), corpus, output, scratch], QUIET, [corpus])
        done.size = folder_size(output)
        return done

    def ours(times):
        done = bench.build(bench.corpus(times), output=(output := bench.work / f"shardmill-{times}x"), has_server=False)
        done.size = folder_size(output)
        return done

    def contenders(*pairs):
        return {f"{n}, {times}x": partial(ours if n == "shardmill" else partial(peer, n), times) for n, times in pairs}

    ours(1)  # which creates Prefect's database
    runs = in_turn(bench.repeat, **contenders(*product(("shardmill", "datasets", "ray", "daft"), [1])))
    runs |= in_turn(bench.repeat, **contenders(("shardmill", 10), ("datasets", 10)))
    runs |= in_turn(
        max(bench.repeat // 3, 1), **contenders(("datatrove", 1), ("ray", 10), ("daft", 10))
    )  # they are slow
    for times in (1, 10):
        expected = streamed_hash(bench.work / f"shardmill-{times}x")
        assert parquet_hash(sorted((bench.work / f"datasets-{times}x").iterdir())) == expected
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
    _draw({name: each[-1] for name, each in runs.items() if name.endswith("10x")}, bench.work / "memory.png")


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
