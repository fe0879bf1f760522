"""How long the commands take when there is next to nothing to do, and no Prefect server is running."""

from functools import partial

from benchmarks.bench import GPT2, SHARDMILL
from benchmarks.measure import in_turn, table, verdict, whole


def run(bench):
    (one := bench.work / "one.jsonl").write_text('{"text": "One record."}\n')
    bench.build(one, has_server=False)  # which creates Prefect's database
    source = [bench.corpus(1), "--tokenizer", GPT2]
    runs = in_turn(
        bench.repeat,
        one_record=partial(bench.build, one, has_server=False),
        nothing_to_do=partial(bench.run, [*SHARDMILL, "build", *source, "--output", bench.dataset(1)]),
        preview=partial(bench.run, [*SHARDMILL, "preview", *source]),
        inspect=partial(bench.run, [*SHARDMILL, "inspect", bench.dataset(1), "--rows", 3]),
        help=partial(bench.run, [*SHARDMILL, "--help"]),
    )
    table(
        ("", "seconds"),
        *((name, f"{whole(each):.2f}") for name, each in runs.items()),
        ("nothing to do, over preview", verdict(whole(runs["nothing_to_do"]) / whole(runs["preview"]), most=2.5)),
    )
