"""What one flow can plan and keep busy."""

import gzip
import sys
import time

from benchmarks.bench import GPT2, SHARDMILL
from benchmarks.measure import MIB, table, verdict
from shardmill.options import make_job
from shardmill.storage import Entry, Location
from shardmill.tasks.plan.planner import make_plan

FILES, FOLDER_FILES, TINY_FILES = 1_000_000, 1000, 8000
FIRST_BATCH = "import sys, shardmill; next(iter(shardmill.Stream(sys.argv[1], batch_size=8, seq_len=128)))"


def run(bench):
    line = b'{"text": "' + b"A small record. " * 5 + b'"}\n'
    _many_shards(bench, line)
    tiny = bench.empty("tiny")
    for number in range(TINY_FILES):
        (tiny / f"{number}.jsonl").write_bytes(10 * line)
    seconds = bench.build(tiny, workers=1).result["seconds"]
    table(
        ("", "measured"),
        ("ms for each tiny file, on one worker", f"{1000 * seconds / TINY_FILES:.1f}"),
        (
            f"seconds to plan a synthetic listing of {FILES:,} files",
            verdict(_plan_synthetic(bench, line), most=60, digits=0),
        ),
    )


def _many_shards(bench, line):
    """Take a dataset with a shard for each line through all that is done with one."""
    (source := bench.work / "small.jsonl").write_bytes(line * bench.shards)
    output = bench.empty("many")
    build = [*SHARDMILL, "build", source, "-o", output, "--tokenizer", GPT2, "--shard-size", len(line), "--json"]
    commands = {
        "the build, with its publishing": [*build, "--workers", 2],
        "again, with nothing to do": build,
        "verify, as a flow": [*SHARDMILL, "verify", output, "--workers", 2],
        "gc": [*SHARDMILL, "gc", output, "--keep-versions", 1, "--yes"],
        "a stream's first batch": [sys.executable, "-c", FIRST_BATCH, output],
    }
    runs = {name: bench.run(command, bench.prefect) for name, command in commands.items()}
    built, again, *_ = runs.values()
    assert built.result["shards_built"] == again.result["shards_reused"] == bench.shards
    table(
        (f"{bench.shards:,} small shards", "seconds", "peak RSS of its own process, MiB"),
        *((name, f"{run.seconds:.0f}", verdict(run.own / MIB, most=600, digits=0)) for name, run in runs.items()),
    )


def _plan_synthetic(bench, line):
    """The listing is made up. All its folders are links to one, in case the plan reads the start of a file."""
    folder, packed = bench.empty("listing"), gzip.compress(line)
    files = bench.empty("linked")
    for number in range(FOLDER_FILES):
        (files / f"{number:03}.jsonl.gz").write_bytes(packed)
    listing = {}
    for part in range(FILES // FOLDER_FILES):
        (folder / f"part-{part:04}").symlink_to(files)
        for number in range(FOLDER_FILES):
            listing[f"part-{part:04}/{number:03}.jsonl.gz"] = Entry(len(packed), f"{len(listing):032x}")
    real = Location.walk
    Location.walk = lambda self, prefix="": listing if self.url == str(folder) else real(self, prefix)
    try:
        start = time.perf_counter()
        plan = make_plan(
            make_job({"sources": [folder], "output": bench.work / "unused", "encode": {"no_tokenize": True}})
        )
        assert sum(len(shard.ranges) for shard in plan.shards) == FILES
        return time.perf_counter() - start
    finally:
        Location.walk = real
