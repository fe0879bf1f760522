"""Build in this process, with the flow's own steps but no Prefect or Dask, and read back with plain pyarrow."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq

import shardmill
from shardmill.config import GROUPS, make_job
from shardmill.format.index import read_receipts
from shardmill.format.lease import Lease
from shardmill.format.manifest import read_manifest
from shardmill.format.rejects import read_rejects
from shardmill.storage import Location
from shardmill.tasks.build_shard import Assignment, build_shard
from shardmill.tasks.plan import cut_csv_shards, make_plan
from shardmill.tasks.publish import publish, store_tokenizer
from shardmill.tasks.receipts import find_receipts

ROOT = Path(__file__).parents[2]


def job(sources, output, tokenizer=None, **options):
    """Options are given flat, and sorted into their groups here."""
    options["no_tokenize"] = tokenizer is None
    groups = {g: {k: options.pop(k) for k in list(options) if k in m.model_fields} for g, m in GROUPS.items()}
    sources = [str(source) for source in (sources if isinstance(sources, list) else [sources])]
    return make_job({"sources": sources, "output": str(output), "tokenizer": tokenizer, **groups, **options})


def assignments(plan, shards=None):
    ready = cut_csv_shards(plan, plan.shards if shards is None else shards)
    store_tokenizer(plan)
    return [
        Assignment(s, plan.recipe, plan.output, plan.job.source_options, plan.memory, plan.job.write.repair)
        for s in ready
    ]


def build(*arguments, **options):
    plan = make_plan(job(*arguments, **options))
    with Lease(plan.output, "build"):
        receipts = {} if plan.job.write.repair else find_receipts(plan.output, [shard.key for shard in plan.shards])
        outcomes = [build_shard(a) for a in assignments(plan, [s for s in plan.shards if s.key not in receipts])]
        receipts |= {outcome.receipt.key: outcome.receipt for outcome in outcomes}
        published = publish(plan, [receipts[shard.key] for shard in plan.shards])
    manifest, built = published.manifest, sum(not outcome.reused for outcome in outcomes)
    return SimpleNamespace(
        plan=plan, manifest=manifest, counts=manifest.counts, is_new=published.is_new, built=built, outcomes=outcomes
    )


def parquet_files(output, split="train", version=None):
    urls = shardmill.Dataset(str(output), split, version).files
    return [pq.ParquetFile(io.BytesIO(Location(url).read())) for url in urls]


def rows(output, split="train", version=None):
    return [row for file in parquet_files(output, split, version) for row in file.read().to_pylist()]


def column(output, name="input_ids", **which):
    return [row[name] for row in rows(output, **which)]


def rejects(output):
    root = Location(str(output))
    return list(read_rejects(root, read_receipts(root, read_manifest(root))))


def jsonl(records):
    return "".join(json.dumps(r if isinstance(r, dict) else {"text": r}) + "\n" for r in records).encode()


def write(path, data):
    """`data` is bytes, text, or records for JSON Lines."""
    data = data if isinstance(data, bytes) else data.encode() if isinstance(data, str) else jsonl(data)
    if isinstance(path, Location):
        path.write(data)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return path


def counting(lengths, start=1):
    """Texts for the `numbers` tokenizer that count upwards, so that every token is unique."""
    texts = []
    for length in lengths:
        texts.append(" ".join(map(str, range(start, start + length))))
        start += length
    return texts


def number_ids(texts):
    return [[*map(int, text.split()), 0] for text in texts]


def cli(*arguments, env=None, status=0, **options):
    command = [sys.executable, "-P", "-m", "shardmill", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=300, **options)
    assert done.returncode == status, done.stderr
    return done
