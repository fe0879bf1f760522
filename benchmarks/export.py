"""Export beside decoding the Parquet alone, and what origins add to a dataset."""

import sys
from functools import partial

from benchmarks.bench import SCRIPTS, SHARDMILL
from benchmarks.measure import folder_size, in_turn, reported, table, verdict

FORMATS = ("megatron", "nanotron", "bin")


def run(bench):
    dataset = bench.dataset(10)

    def in_one_process(what):
        return bench.run(
            [sys.executable, SCRIPTS / "export_or_decode.py", what, dataset, bench.empty("export")], None, [dataset]
        )

    runs = in_turn(bench.repeat, **{what: partial(in_one_process, what) for what in ("decode", *FORMATS)})
    decode = reported(runs["decode"], "rate")
    rows = [
        ("10x", "M tokens/s", f"over pyarrow's {decode / 1e6:.0f}M", "the whole command, s", "largest process, MiB")
    ]
    for to in FORMATS:
        whole = bench.run(
            [*SHARDMILL, "export", dataset, "--to", to, "-o", bench.empty("export"), "--json"], bench.prefect
        )
        rate = reported(runs[to], "rate")
        rows.append((to, f"{rate / 1e6:.0f}", verdict(rate / decode, 0.5), f"{whole.seconds:.1f}", whole.largest >> 20))
    table(*rows)
    bench.build(bench.corpus(1), "--pack", 2048, output=(packed := bench.empty("packed")))
    shares = (100 * folder_size(one / "origins") / folder_size(one / "data") for one in (dataset, packed))
    table(
        ("origins, % of the data", "documents", "packed"), ("", *(verdict(share, most=1, digits=3) for share in shares))
    )
