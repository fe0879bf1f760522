"""Tokenizers that models use, beside a bare script on tokenizers 1.x, with either version installed for shardmill."""

from functools import partial

from benchmarks.bench import parquet_hash, streamed_hash
from benchmarks.measure import in_turn, reported, table, verdict

ENDS = {"HuggingFaceTB/SmolLM2-135M": 0, "google-bert/bert-base-uncased": "none", "FacebookAI/xlm-roberta-base": "none"}


def run(bench):
    rows = [("3x, leaving out start-up", "bare script", "shardmill", "ratio", "with tokenizers 0.23", "ratio")]
    for name, end in ENDS.items():
        ours = partial(bench.build, bench.corpus(3), "--worker-memory", "2GiB", tokenizer=name)
        runs = in_turn(
            bench.repeat,
            bare=partial(bench.bare, 3, "tokenizers", name, end),
            new=ours,
            old=partial(ours, output=bench.work / "old", env=bench.old_tokenizers),
        )
        expected = parquet_hash(sorted((bench.work / "bare/out").iterdir()))
        assert streamed_hash(bench.work / "output") == streamed_hash(bench.work / "old") == expected
        bare, new, old = map(reported, runs.values())
        rows.append(
            (name, f"{bare:.1f} s", f"{new:.1f} s", verdict(bare / new, 1.5), f"{old:.1f} s", verdict(bare / old, 1.5))
        )
    table(*rows)
