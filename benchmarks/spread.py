"""What a build gains from a second worker, and what it loses to a distant store."""

import os
from functools import partial

from benchmarks.measure import in_turn, reported, table, verdict
from tests.support.proxy import proxy


def run(bench):
    builds = {f"ours_{n}": partial(bench.build, bench.corpus(10), workers=n) for n in (1, 2)}
    runs = in_turn(bench.repeat, **builds, **{f"bare_{n}": partial(bench.bare, 10, workers=n) for n in (1, 2)})
    ours, theirs = (reported(runs[f"{who}_1"]) / reported(runs[f"{who}_2"]) for who in ("ours", "bare"))

    through = partial(bench.build, bench.upload(bench.corpus(3)), output=bench.s3 / "out")
    with proxy(endpoint := os.environ["AWS_ENDPOINT_URL"]) as near, proxy(endpoint, delay=0.03) as far:
        paths = {name: partial(through, env={"AWS_ENDPOINT_URL": url}) for name, url in (("near", near), ("far", far))}
        runs = in_turn(bench.repeat, **paths)
    table(
        ("leaving out start-up", "measured"),
        (
            f"gain from a second worker at 10x, {ours:.2f}, over the bare script's, {theirs:.2f}",
            verdict(ours / theirs, 0.9),
        ),
        (
            "S3 to S3 at 3x: the rate with 30 ms a request, over none",
            verdict(reported(runs["near"]) / reported(runs["far"]), 0.7),
        ),
    )
