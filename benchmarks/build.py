"""Building, beside a bare script that does the same work with no orchestration, checks or receipts."""

import os
from functools import partial

from benchmarks.bench import parquet_hash, streamed_hash
from benchmarks.measure import MIB, in_turn, reported, table, verdict
from tests.support.proxy import proxy

SLOW_TOKENIZERS = {"HuggingFaceTB/SmolLM2-135M": 0, "google-bert/bert-base-uncased": "none"}


def run(bench):
    small = bench.build(bench.corpus(1), output=bench.s3 / "out").result
    print(f"1x, built to S3: {small['rows']:,} rows and {small['tokens']:,} tokens.")
    print(f"SHA-256 of the ids, streamed back: {streamed_hash(bench.s3 / 'out')}\n")

    rows = [("leaving out start-up", "shardmill", "baseline", "ratio of rates")]

    def compare(name, ours, theirs, least):
        ours, theirs = reported(ours), reported(theirs)
        rows.append((name, f"{ours:.1f} s", f"{theirs:.1f} s", verdict(theirs / ours, least)))

    def check_same_ids():
        assert streamed_hash(bench.work / "output") == parquet_hash(sorted((bench.work / "bare/out").iterdir()))

    runs = in_turn(
        bench.repeat,
        local_alone=partial(bench.build, bench.corpus(10), workers=1),
        bare_alone=partial(bench.bare, 10, workers=1),
        local=partial(bench.build, bench.corpus(10)),
        bare=partial(bench.bare, 10),
        s3=partial(bench.build, bench.upload(bench.corpus(10)), output=bench.s3 / "out"),
    )
    check_same_ids()
    compare("GPT-2, 10x, local disk, against the bare gigatoken script", runs["local"], runs["bare"], 0.9)
    compare("the same from S3 to S3, against that script on local disk", runs["s3"], runs["bare"], 0.75)
    peak = max(run.result["peak_worker_memory"] for run in runs["local"] + runs["s3"])

    for name, end in SLOW_TOKENIZERS.items():
        ours, bare = (
            partial(bench.build, bench.corpus(3), tokenizer=name),
            partial(bench.bare, 3, "tokenizers", name, end),
        )
        slow = in_turn(bench.repeat, ours=ours, bare=bare)
        check_same_ids()
        compare(f"{name}, 3x, against the bare tokenizers script", slow["ours"], slow["bare"], 0.9)

    source, endpoint = bench.upload(bench.corpus(3)), os.environ["AWS_ENDPOINT_URL"]
    with proxy(endpoint) as near, proxy(endpoint, delay=0.03) as far:
        through = partial(bench.build, source, output=bench.s3 / "out")
        paths = {
            "near": partial(through, env={"AWS_ENDPOINT_URL": near}),
            "far": partial(through, env={"AWS_ENDPOINT_URL": far}),
        }
        latency = in_turn(bench.repeat, **paths)
    compare(
        "S3 to S3, 3x, with 30 ms a request, against the same proxy with none", latency["far"], latency["near"], 0.7
    )
    table(*rows)

    ours, theirs = (reported(runs[f"{who}_alone"]) / reported(runs[who]) for who in ("local", "bare"))
    table(
        ("", "measured"),
        (
            f"gain from one worker to two at 10x, {ours:.2f}, over the bare script's, {theirs:.2f}",
            verdict(ours / theirs, 0.9),
        ),
        ("peak RSS of a worker at 1x, MiB", verdict(small["peak_worker_memory"] / MIB, most=512, digits=0)),
        ("peak RSS of a worker at 10x, MiB", verdict(peak / MIB, most=512, digits=0)),
    )
