"""Peak memory on inputs that have sunk other tools, each at a tenth of its size and in full."""

import gzip
import json
from itertools import cycle, islice

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq

from benchmarks.measure import MIB, folder_size, mib, table, verdict
from tests.support.files import save_to_disk

MB = 10**6


def _texts(bench):
    options = pyarrow.json.ReadOptions(block_size=1 << 24)
    return pa.concat_tables(pyarrow.json.read_json(file, options).select(["text"]) for file in bench.files(1))


def _repeated(path, parts, size):
    with open(path, "wb") as file:
        for part in cycle(parts):
            if file.tell() >= size:
                return path
            file.write(part)
    return path


def short_rows(bench, folder, tenths):
    lines = (line for text in _texts(bench)["text"] for line in text.as_py().split("\n") if line.strip())
    texts = [line[:80] for line in islice(cycle(lines), 2_000_000)]
    rows = pa.table({"id": np.arange(len(texts)), "text": texts})
    with pyarrow.csv.CSVWriter(folder / "rows.csv", rows.schema) as writer:
        for _ in range(tenths):
            writer.write(rows)
    return folder


def long_documents(bench, _, tenths):
    return bench.corpus(tenths)


def one_gzip(bench, folder, tenths):
    members = [gzip.compress(file.read_bytes(), 1) for file in bench.files(1)]
    return _repeated(folder / "all.jsonl.gz", members, tenths * 200 * MB)


def one_parquet(bench, folder, tenths):
    texts = _texts(bench)
    copies = max(round(tenths * 200 * MB / texts.nbytes), 1)
    pq.write_table(pa.concat_tables([texts] * copies), folder / "all.parquet", compression="none", row_group_size=10**5)
    return folder


def saved_folders(bench, _, tenths):
    texts, root = _texts(bench), bench.s3 / f"saved-{tenths}"
    share = len(texts) // 6
    for number in range(round(6.4 * tenths)):
        save_to_disk(root / f"{number:02}", {"data.arrow": texts.slice(number % 6 * share, share)}, rows=1000)
    return root


def unseen_words(_, folder, tenths):
    random = np.random.default_rng(0)
    with open(folder / "words.txt", "wb") as file:
        for _ in range(tenths * 20):
            letters = random.integers(97, 123, 10 * MB, np.uint8)
            letters[9::10], letters[4999::5000] = 32, 10
            file.write(letters)
    return folder


def _documents(bench, folder, tenths, size, convert):
    text = convert("".join(_texts(bench)["text"].to_pylist())).encode()
    parts = [text[start : start + size].decode(errors="ignore") for start in range(0, len(text) - size, size)]
    lines = [json.dumps({"text": part}, ensure_ascii=False).encode() + b"\n" for part in parts]
    return _repeated(folder / "documents.jsonl", lines, tenths * 200 * MB)


CASES = {
    "JSON Lines of long documents, 2 GB": long_documents,
    "CSV of 20 million short rows": short_rows,
    "one gzip file of 2 GB": one_gzip,
    "one Parquet file of 2 GB": one_parquet,
    "64 save_to_disk folders on S3": saved_folders,
    "2 GB of never-repeating words": unseen_words,
    "2 GB of 16 MB documents": lambda *arguments: _documents(*arguments, 16 * MB, str),
    "2 GB of 4 MB documents with no spaces": lambda *arguments: _documents(
        *arguments, 4 * MB, lambda t: "".join(t.split())
    ),
}


def run(bench):
    rows, rates = [("input", "worker at a tenth", "in full", "ratio", "flow", "TMPDIR", "workers killed")], {}
    for name, make in CASES.items():
        runs = []
        for tenths in (1, 10):
            source = make(bench, bench.empty("input"), tenths)
            runs.append(bench.build(source, "--worker-memory", "1GiB"))
        if make in (long_documents, short_rows):
            rates[make] = folder_size(source) / runs[1].result["seconds"] / MB
        small, large = (run.result["peak_worker_memory"] for run in runs)
        killed = sum(len(run.workers) - min(2, run.result["shards_built"]) for run in runs)
        scratch = f"{max(run.scratch for run in runs) / MIB:.1f} MiB"
        rows.append((name, mib(small), mib(large), verdict(large / small, most=1.2), mib(runs[1].own), scratch, killed))
        table(rows[0], rows[-1])
    table(*rows)
    short, long = rates[short_rows], rates[long_documents]
    print(f"Short rows, {short:.0f} MB/s, over long documents, {long:.0f} MB/s: {verdict(short / long, 0.33)}")
