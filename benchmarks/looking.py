"""What it costs to store drops, and how fast a dataset can be looked into. The corpus should be web text."""

import json
import random
import re
import subprocess
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import httpx
import pyarrow.parquet as pq

import shardmill
from benchmarks.bench import GPT2, SHARDMILL
from benchmarks.measure import MIB, folder_size, mib, table, verdict
from benchmarks.synthetic import unrepeated
from shardmill.pipeline.drop_log import DropLog
from shardmill.tasks.build import example_sample
from shardmill.tasks.build.stored_drops import StoredDrops
from tests.support.building import build

SIZE = 1024 * MIB
HOSTS = 1_000_000
FILTERS = {"language": "en", "filter": "gopher,fineweb"}
FLAGS = ["--language", "en", "--filter", "gopher,fineweb"]


def run(bench):
    texts = [json.loads(line)["text"] for path in bench.files(1) for line in path.read_bytes().splitlines()]
    source = _with_urls(unrepeated(bench.empty("web"), texts, SIZE))
    _cost_in_a_build(bench, source)
    dataset = bench.work / "looked-into"
    for flags in (["--dedup", "near"], FLAGS, [*FLAGS, "--dedup", "near"]):
        _storage(dataset, bench.build(source, *flags, output=dataset).result)
    _search(bench, dataset)
    _pages(bench, source)


def _with_urls(folder):
    """Give each page a URL and an id. As in a crawl, a few hosts are common and most are rare."""
    chance = random.Random(0)
    for path in sorted(folder.iterdir()):
        records = [json.loads(line) for line in path.read_bytes().splitlines()]
        for record in records:
            host = random.Random(int(HOSTS ** chance.random())).randbytes(5).hex()
            record |= {
                "url": f"https://www.{host}.example/{chance.randbytes(12).hex()}",
                "id": chance.randbytes(16).hex(),
            }
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


@contextmanager
def _storing_no_drops():
    methods = {name: getattr(DropLog, name) for name in ("note_dropped", "note_kept", "needs_texts")}
    no_lookups = patch("shardmill.tasks.plan.prepare.with_lookup_columns", lambda job, listing, recipe: recipe)
    with patch.multiple(StoredDrops, **methods), no_lookups:
        yield


def _cost_in_a_build(bench, source):
    """The builds run in this process, and CPU time is compared, since the difference is less than a run's noise."""

    def cpu_seconds():
        started = time.process_time()
        build(source, bench.empty("cost"), GPT2, **FILTERS)
        return time.process_time() - started

    cpu_seconds()
    settings = {
        "storing no drops": _storing_no_drops,
        "as it is": nullcontext,
        # A shard of a very large build has next to no share of the examples.
        "as a small part of a large build": partial(patch.object, example_sample, "_EXAMPLES_OF_A_DATASET", 0),
    }
    seconds = {name: [] for name in settings}
    for _ in range(bench.repeat):
        for name, setting in settings.items():
            with setting():
                seconds[name].append(cpu_seconds())
    bare = min(seconds["storing no drops"])
    rows = [(name, f"{min(each):.1f} s", verdict(bare / min(each), 0.97)) for name, each in seconds.items()]
    table(("the build", "least CPU time", "ratio of rates"), *rows)


def _storage(dataset, built):
    data = folder_size(dataset / "data")
    kinds = {"fates": "*.fates.parquet", "hosts": "*.hosts.json.gz", "examples": "*.jsonl.gz"}
    sizes = {
        kind: sum(path.stat().st_size for path in dataset.glob(f"curation/{glob}")) for kind, glob in kinds.items()
    }
    table(
        (f"{built['rows']:,} kept in {mib(data)}, {built['dropped']:,} dropped", "bytes", "share of the data"),
        *((kind, f"{size:,}", f"{size / data:.4f}") for kind, size in sizes.items()),
        ("all", f"{sum(sizes.values()):,}", verdict(sum(sizes.values()) / data, most=0.02, digits=4)),
    )


def _search(bench, url):
    dataset = shardmill.Dataset(url)
    tokenizer = dataset.tokenizer
    started = time.perf_counter()
    for file in dataset.files:
        for batch in pq.ParquetFile(file).iter_batches(256, columns=["input_ids"]):
            for ids in batch["input_ids"].to_numpy(zero_copy_only=False):
                tokenizer.decode(ids.tolist(), skip_special_tokens=False)
    decoding = time.perf_counter() - started
    started = time.perf_counter()
    subprocess.run([*SHARDMILL, "search", url, "a phrase that is nowhere"], check=True, capture_output=True)
    searching = time.perf_counter() - started
    rates = [f"{dataset.num_tokens / seconds / 1e6:.1f}M tokens/s" for seconds in (searching, decoding)]
    table(("search, the whole command", "a loop that decodes", "ratio"), (*rates, verdict(decoding / searching, 0.5)))


def _pages(bench, source):
    """The dataset has a billion tokens or more: five copies of the source. Its second version blocks one URL."""
    copies, dataset = bench.empty("copies"), bench.empty("billion")
    for number in range(5):
        for path in source.iterdir():
            (copies / f"{number}-{path.name}").write_bytes(path.read_bytes())
    command = [*SHARDMILL, "build", copies, "--output", dataset, "--tokenizer", GPT2, "--block-urls"]
    for entry in ("none.example", json.loads(next((source / "000.jsonl").open()))["url"]):
        (bench.work / "hosts.txt").write_text(entry)
        subprocess.run([*command, bench.work / "hosts.txt"], check=True, capture_output=True)
    row = len(shardmill.Dataset(dataset)) - 100
    paths = ["/", "/funnel", "/dropped?stage=block-urls&reason=blocked_url", "/sources", "/sources?by=host"]
    paths += [f"/documents?start={row}", "/random", f"/row?split=train&row={row}", "/fate?q=a.example", "/diff"]
    rows = [(path, verdict(_seconds_to_open(dataset, path), most=2)) for path in paths]
    table((f"a page of {shardmill.Dataset(dataset).num_tokens:,} tokens, from a new server", "seconds"), *rows)


def _seconds_to_open(dataset, path):
    with subprocess.Popen([*SHARDMILL, "browse", dataset, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http://\S+(?=/\.)", server.stdout.readline())[0]
            with httpx.Client(base_url=address, follow_redirects=True, trust_env=False, timeout=60) as client:
                client.get("/style.css")
                started = time.perf_counter()
                client.get(path).raise_for_status()
                return time.perf_counter() - started
        finally:
            server.terminate()
