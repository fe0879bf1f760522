"""Building, beside a bare script that does the same work with no orchestration, checks or receipts."""

import gzip
from functools import partial

from benchmarks.bench import parquet_hash, streamed_hash
from benchmarks.measure import MIB, in_turn, reported, table, verdict


def run(bench):
    small = bench.build(bench.corpus(1), output=bench.s3 / "out").result
    print(f"1x, built to S3: {small['rows']:,} rows and {small['tokens']:,} tokens.")
    print(f"SHA-256 of the ids, streamed back: {streamed_hash(bench.s3 / 'out')}\n")
    packed = bench.empty("gzip-10x")
    for path in bench.files(1):  # gzip's window is far smaller than the corpus, so members may be repeated
        (packed / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), 6) * 10)
    runs = in_turn(
        bench.repeat,
        bare=partial(bench.bare, 10),
        alone=partial(bench.bare, 10, only_tokenizer=True),
        local=partial(bench.build, bench.corpus(10)),
        gzip=partial(bench.build, packed, output=bench.work / "unpacked"),
        s3=partial(bench.build, bench.upload(bench.corpus(10)), output=bench.s3 / "out"),
    )
    expected = parquet_hash(sorted((bench.work / "bare/out").iterdir()))
    assert streamed_hash(bench.work / "output") == streamed_hash(bench.work / "unpacked") == expected
    bare, alone, local, gzipped, s3 = map(reported, runs.values())
    table(
        ("GPT-2, 10x, leaving out start-up", "shardmill", "baseline", "ratio of rates"),
        ("local disk, against the bare script", f"{local:.1f} s", f"{bare:.1f} s", verdict(bare / local, 1.1)),
        ("local disk, against the tokenizer alone", f"{local:.1f} s", f"{alone:.1f} s", f"{alone / local:.2f}"),
        ("S3 to S3, against that script on a local disk", f"{s3:.1f} s", f"{bare:.1f} s", verdict(bare / s3, 0.85)),
        ("gzip, against plain files", f"{gzipped:.1f} s", f"{local:.1f} s", verdict(local / gzipped, 0.7)),
    )
    peaks = {name: max(run.result["peak_worker_memory"] for run in runs[name]) for name in ("local", "s3")}
    table(("a worker's peak RSS, MiB", *peaks), ("", *(verdict(p / MIB, most=512, digits=0) for p in peaks.values())))
