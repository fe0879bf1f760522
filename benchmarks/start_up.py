"""How long the commands take when there is next to nothing to do."""

import sys
from functools import partial

from benchmarks.bench import GPT2, SCRIPTS, SHARDMILL
from benchmarks.measure import in_turn, table, verdict, whole


def run(bench):
    (one := bench.work / "one.jsonl").write_text('{"text": "One record."}\n')
    runs = in_turn(
        bench.repeat,
        build=partial(bench.build, one),
        empty=partial(bench.run, [sys.executable, SCRIPTS / "empty_flow.py"], bench.prefect),
        help=partial(bench.run, [*SHARDMILL, "--help"]),
        preview=partial(bench.run, [*SHARDMILL, "preview", bench.corpus(1), "--tokenizer", GPT2]),
        inspect=partial(bench.run, [*SHARDMILL, "inspect", bench.dataset(1), "--rows", 3]),
    )
    build, empty = whole(runs["build"]), whole(runs["empty"])
    table(
        ("", "measured"),
        (
            f"a one-record build, {build:.1f} s, over an empty flow with two workers, {empty:.1f} s",
            verdict(build / empty, most=1.3),
        ),
        *(
            (f"`{name}`, seconds", verdict(whole(runs[name]), most=most))
            for name, most in (("help", 0.4), ("preview", 1.5), ("inspect", 1.5))
        ),
    )
