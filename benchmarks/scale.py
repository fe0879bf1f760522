"""What one flow can plan and keep busy."""

import time

from benchmarks.bench import GPT2, SHARDMILL
from benchmarks.measure import MIB, table, verdict
from shardmill.options import make_job
from shardmill.storage import Entry, Location
from shardmill.tasks.plan.planner import make_plan

FILES, TINY_FILES = 1_000_000, 8000


def run(bench):
    line = b'{"text": "' + b"A small record. " * 5 + b'"}\n'
    (source := bench.work / "small.jsonl").write_bytes(line * bench.shards)
    built = bench.build(source, "--shard-size", len(line), output=(output := bench.empty("many")))
    assert built.result["shards_built"] == bench.shards
    command = [*SHARDMILL, "build", source, "-o", output, "--tokenizer", GPT2, "--json"]
    again = bench.run([*command, "--shard-size", len(line)], bench.prefect)
    assert again.result["shards_reused"] == bench.shards
    table(
        (f"{bench.shards:,} small shards", "measured"),
        ("peak RSS of the flow's process, MiB", verdict(built.own / MIB, most=600, digits=0)),
        ("shards a second", f"{bench.shards / built.result['seconds']:.1f}"),
        ("again, with nothing to do: peak RSS, MiB", verdict(again.own / MIB, most=600, digits=0)),
        ("again: seconds", f"{again.seconds:.0f}"),
    )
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


def _plan_synthetic(bench, line):
    """The listing is made up, but for the first file, whose columns the plan reads."""
    folder = bench.empty("listing")
    (folder / "0.jsonl").write_bytes(line)
    real, listing = Location.walk, Location(folder).walk()
    listing |= {f"part-{n // 1000:04}/{n:07}.jsonl.gz": Entry(10**5 + n, f"{n:032x}") for n in range(1, FILES)}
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
