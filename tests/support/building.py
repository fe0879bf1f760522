"""Build in this process, with the real protocol but no Prefect or Dask, and read back with plain pyarrow."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq

import shardmill
from shardmill.format.index import read_receipts
from shardmill.format.manifest import read_manifest
from shardmill.format.rejects import read_rejects
from shardmill.options import GROUPS, make_job
from shardmill.storage import Location
from shardmill.tasks.build import protocol
from shardmill.tasks.plan.csv_cuts import with_csv_cuts
from shardmill.tasks.run.executor import Executor, Requirements
from shardmill.tasks.run.reporter import Reporter

ROOT = Path(__file__).parents[2]


def job(sources, output, tokenizer=None, **options):
    """Options are given flat, and sorted into their groups here."""
    options.setdefault("no_tokenize", tokenizer is None)
    groups = {g: {k: options.pop(k) for k in list(options) if k in m.model_fields} for g, m in GROUPS.items()}
    sources = [str(source) for source in (sources if isinstance(sources, list) else [sources])]
    return make_job({"sources": sources, "output": str(output), "tokenizer": tokenizer, **groups, **options})


class Recorder(Reporter):
    def __init__(self):
        self.notes, self.warnings, self.progresses = [], [], []
        self.note, self.warn, self.progress = self.notes.append, self.warnings.append, self.progresses.append


def build(*arguments, plan=None, reporter=None, **options):
    """Runs a `plan` that was made earlier, or else the job that the other arguments describe."""
    described, reporter = plan.job if plan else job(*arguments, **options), reporter or Recorder()
    summary = protocol.build(described, Executor(described.run), reporter, plan)
    result = summary.result
    manifest = read_manifest(Location(described.output, described.output_options), result.version)
    found = {"manifest": manifest, "counts": manifest.counts, "is_new": result.published, "built": result.shards_built}
    return SimpleNamespace(
        **found, summary=summary.text, report=summary.markdown, notes=reporter.notes, warnings=reporter.warnings
    )


def ready_shards(plan):
    """The plan's shards, with the cuts of any CSV files."""
    return with_csv_cuts(plan, plan.shards, Requirements(reads=[]), Executor(plan.job.run), Reporter())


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
