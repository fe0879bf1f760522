"""What the suites share: corpora, servers, peers' environments, and ways to run a build."""

import hashlib
import os
import shutil
import subprocess
import sys
from collections import deque
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from huggingface_hub import hf_hub_download

import shardmill
from benchmarks import synthetic
from benchmarks.measure import measure
from shardmill.storage import Location, open_upload
from tests.support import servers

SCRIPTS = Path(__file__).parent / "scripts"
SHARDMILL = [sys.executable, "-P", "-m", "shardmill"]
GPT2, GPT2_END = "openai-community/gpt2", 50256
PEERS = {
    "datasets": ["datasets==5.2.*", "s3fs", "tokenizers==1.0.0"],
    "transformers": ["datasets==5.2.*", "transformers==5.27.1", "jinja2"],
    "datatrove": ["datatrove==0.10.1", "tokenizers==0.23.3", "orjson", "regex"],
    "curation": ["datatrove==0.10.1", "spacy==3.8.21", "nltk", "orjson", "regex", "tokenizers", "xxhash<4"],
    "decon": ["decontaminate==0.3.0.post4"],
    "ray": ["ray[data]==2.61.0", "tokenizers==1.0.0"],
    "daft": ["daft==0.7.26", "numpy", "tokenizers==1.0.0"],
    "litdata": ["litdata==0.2.76", "torch==2.13.0", "pyarrow"],
    "mosaic": ["mosaicml-streaming==0.13.0", "torch==2.13.0", "pyarrow"],
    "zephon": ["zephon[cloud,parquet]==0.2.0", "torch==2.13.0"],
}
PEERS["fineweb"] = [*PEERS["curation"], "trafilatura==2.4.0", "warcio", "faust-cchardet", "python-magic"]


class Bench:
    def __init__(self, corpus, work, repeat, shards, stack, pages=None):
        self.pages = pages
        self._corpus, self.work, self.repeat, self.shards, self._stack = corpus, work, repeat, shards, stack
        work.mkdir(parents=True, exist_ok=True)

    def corpus(self, times):
        """A folder of the unpacked files, each repeated so many times."""
        folder = self.work / f"corpus-{times}x"
        if not folder.exists():
            staging = self.empty("staging")
            for source in sorted(self._corpus.glob("*.jsonl*")):
                data = pa.input_stream(str(source)).read().rstrip(b"\n") + b"\n"
                with open(staging / f"{source.name.partition('.jsonl')[0]}.jsonl", "wb") as file:
                    file.writelines([data] * times)
            staging.rename(folder)
        return folder

    @cached_property
    def unrepeated(self):
        """A folder of 2 GB in which no document repeats, and new words keep coming."""
        folder = self.work / "corpus-2GB"
        if not folder.exists():
            synthetic.growing(self.empty("staging"), self.files(1), 2 * 10**9).rename(folder)
        return folder

    def files(self, times):
        return sorted(self.corpus(times).iterdir())

    def empty(self, name):
        shutil.rmtree(self.work / name, ignore_errors=True)
        (self.work / name).mkdir()
        return self.work / name

    @cached_property
    def prefect(self):
        return {"PREFECT_API_URL": self._stack.enter_context(servers.prefect_server())}

    @cached_property
    def s3(self):
        """A bucket on MinIO if SHARDMILL_MINIO is set. Otherwise on moto, which is too slow to measure."""
        os.environ["AWS_ENDPOINT_URL"] = self._stack.enter_context(servers.s3_server(self.work))
        Location("s3://bench").fs.call_s3("create_bucket", Bucket="bench")
        return Location("s3://bench")

    def upload(self, folder):
        target = self.s3 / folder.name
        for path in [] if target.walk() else [path for path in folder.rglob("*") if path.is_file()]:
            upload = open_upload(target / str(path.relative_to(folder)))
            for block in Location(path).blocks(path.stat().st_size):
                upload.write(block)
            upload.commit()
        return target

    def peer(self, name, python=sys.executable):
        """The Python of a peer's own environment."""
        folder = self.work / "environments" / name
        if not (ready := folder / f"has {' '.join(PEERS[name])}").exists():
            subprocess.run([python, "-m", "venv", folder], check=True)
            subprocess.run([folder / "bin/pip", "install", "-q", *PEERS[name]], check=True, capture_output=True)
            ready.touch()
        return folder / "bin/python"

    @cached_property
    def old_tokenizers(self):
        """Variables that put the version that transformers requires in front of the installed one."""
        install = ["-m", "pip", "install", "-q", "--no-deps", "--target", folder := self.empty("old-tokenizers")]
        subprocess.run([sys.executable, *install, "tokenizers==0.23.3"], check=True, capture_output=True)
        return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}

    def run(self, command, env=None, inputs=()):
        os.sync()  # so that no run pays for the writes of the one before
        for source in inputs:  # nor warms the page cache for the one after
            _warm(Location(str(source)))
        return measure(command, self.empty("scratch"), env)

    def build(self, source, *flags, output=None, tokenizer=GPT2, workers=2, env=None, has_server=True):
        output = Location(output.url if isinstance(output, Location) else output or self.empty("output"))
        for name in output.walk():
            (output / name).delete()
        encoding = ["--tokenizer", tokenizer] if tokenizer else ["--no-tokenize"]
        options = ["--output", output, *encoding, "--workers", workers, "--json", *flags]
        return self.run(
            [*SHARDMILL, "build", source, *options], (self.prefect if has_server else {}) | (env or {}), [source]
        )

    def bare(self, times, engine="gigatoken", tokenizer=GPT2, end=GPT2_END, workers=2, *, only_tokenizer=False):
        output = "none" if only_tokenizer else self.empty("bare") / "out"
        arguments = [engine, definition(tokenizer), end, workers, output, *self.files(times)]
        return self.run([sys.executable, SCRIPTS / "bare.py", *arguments], inputs=[self.corpus(times)])

    def dataset(self, times):
        folder = self.work / f"dataset-{times}x"
        if not (folder / "manifests").exists():
            self.build(self.corpus(times), output=folder)
        return folder


def _warm(folder):
    for name, entry in folder.walk().items():
        deque((folder / name).blocks(entry.size), 0)


def definition(tokenizer):
    return hf_hub_download(tokenizer, "tokenizer.json")


def ids_hash(arrays):
    """SHA-256 of all ids in order, as little-endian int32."""
    digest = hashlib.sha256()
    for ids in arrays:
        digest.update(np.ascontiguousarray(ids, "<i4"))
    return digest.hexdigest()


def parquet_hash(files):
    batches = (batch for file in files for batch in pq.ParquetFile(file).iter_batches(1000, columns=["input_ids"]))
    return ids_hash(batch["input_ids"].flatten().to_numpy() for batch in batches)


def streamed_hash(url):
    stream = shardmill.Stream(str(url), batch_size=64, seq_len=4096, shuffle=False, drop_last=False)
    return ids_hash(batch["input_ids"][batch["attention_mask"] == 1] for batch in stream)
