"""The whole command beside datasets and datatrove, each with two processes."""

from functools import partial

import matplotlib.figure
import numpy as np

from benchmarks.bench import GPT2, SCRIPTS, definition, ids_hash, parquet_hash, streamed_hash
from benchmarks.measure import MIB, folder_size, in_turn, mib, table, verdict, whole

QUIET = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}


def run(bench):
    def peer(name, times):
        output, scratch = bench.empty(f"{name}-{times}x"), bench.work / "scratch"
        script = SCRIPTS / f"build_with_{name}.py"
        corpus = bench.corpus(times)
        done = bench.run([bench.peer(name), script, definition(GPT2), corpus, output, scratch], QUIET, [corpus])
        done.size = folder_size(output)
        return done

    def ours(times):
        done = bench.build(bench.corpus(times), output=(output := bench.work / f"shardmill-{times}x"))
        done.size = folder_size(output)
        return done

    contenders = {f"shardmill, {times}x": partial(ours, times) for times in (1, 10)}
    contenders |= {
        f"{n}, {times}x": partial(peer, n, times) for n, times in (("datasets", 1), ("datasets", 10), ("datatrove", 1))
    }
    runs = in_turn(bench.repeat, **contenders)
    for times in (1, 10):
        expected = streamed_hash(bench.work / f"shardmill-{times}x")
        assert parquet_hash(sorted((bench.work / f"datasets-{times}x").iterdir())) == expected
    stored = sorted((bench.work / "datatrove-1x").glob("*.ds"))
    assert ids_hash(np.fromfile(file, "<u2") for file in stored) == streamed_hash(bench.work / "shardmill-1x")

    rows = [("all give the same ids", "time", "largest process", "extra disk", "output")]
    for name, each in runs.items():
        largest, scratch = max(run.largest for run in each), max(run.scratch for run in each)
        rows.append((name, f"{whole(each):.1f} s", mib(largest), mib(scratch), mib(each[0].size)))
    table(*rows)
    time = whole(runs["shardmill, 10x"])
    table(
        ("shardmill at 10x", "times as fast"),
        ("against datasets at 10x", verdict(whole(runs["datasets, 10x"]) / time, 1.7)),
        ("against datatrove's bytes a second", verdict(10 * whole(runs["datatrove, 1x"]) / time, 15)),
    )
    _draw(
        {name: runs[name][-1] for name in ("shardmill, 10x", "datasets, 10x", "datatrove, 1x")},
        bench.work / "memory.png",
    )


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
