"""Measure shardmill on any JSON Lines corpus with a "text" field, beside bare scripts and its peers."""

import argparse
import compileall
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

from benchmarks.bench import Bench
from tests.support import environment

SUITES = ("peers", "build", "engines", "spread", "chat", "curation", "crawl", "judging", "start_up")
SUITES += ("reader", "reader_peers", "stand_ins", "export", "looking", "memory", "fan_out", "scale")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder of .jsonl files, which may be compressed")
    parser.add_argument("--pages", type=Path, help="for crawl: JSON Lines with each page's html and its main text")
    parser.add_argument("--only", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--repeat", type=int, default=3, help="runs of which each median is taken")
    parser.add_argument("--shards", type=int, default=5000, help="for scale; 100,000 take half an hour")
    parser.add_argument("--work", type=Path, default=Path("benchmark-work"), help="needs about 40 GB")
    options = parser.parse_args()
    environment.isolate()
    for package in ("shardmill", "tasks", "flows"):  # An install has done this, and so have the peers'.
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    with ExitStack() as stack:
        bench = Bench(options.corpus, options.work.absolute(), options.repeat, options.shards, stack, options.pages)
        for suite in options.only:
            print(f"\n## {suite}\n", flush=True)
            import_module(f"benchmarks.{suite}").run(bench)


main()
