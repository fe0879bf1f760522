"""How a corpus is stored: each file in its format, and all of them in a folder, an archive or a shardmill dataset."""

import csv
import gzip
import io
import json
import tarfile
import zipfile
from dataclasses import replace

import pyarrow as pa

from tests.support.building import build, write
from tests.support.files import parquet
from tests.together.cases import BROKEN


def store(case, container, folder):
    """Write the case's files, or bring those in the folder up to date. Return a build's arguments that name them."""
    files = _in_stored_order(case, container)
    if not case.has_split_flags:
        return {"sources": [_WRITERS[container](files, folder / "all")]}
    splits = {}
    for number, split in enumerate(case.splits):
        own_files = [file for file in files if file.split == split]
        splits[split] = [str(_WRITERS[container](own_files, folder / f"source{number}"))]
    return {"sources": [], "splits": splits}


def files_as_read(case, container):
    """Return the files that a build finds in the container, in the order in which the manual has them read."""
    files = _in_stored_order(case, container)
    if case.has_split_flags:
        files = sorted(files, key=lambda file: case.splits.index(file.split))
    if container == "dataset":
        # The build that made the dataset rejected the broken lines.
        return [replace(file, records=[record for record in file.records if record != BROKEN]) for file in files]
    return files


def _in_stored_order(case, container):
    files = sorted(case.files, key=lambda file: file.name)
    if container == "shuffled tar":
        case.generator("order of members").shuffle(files)
    return files


# Containers


def _write_folder(files, folder):
    contents = {folder / file.name: _encode(file) for file in files}
    for path in set(folder.glob("*")) - contents.keys():
        path.unlink()
    for path, content in contents.items():
        if not path.exists() or path.read_bytes() != content:
            write(path, content)
    return folder


def _write_zip(files, stem):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for file in reversed(files):  # Members are read in the order of their names, wherever they lie.
            archive.writestr(zipfile.ZipInfo(file.name), _encode(file))
    return write(stem.with_suffix(".zip"), content.getvalue())


def _write_tar(files, stem):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for file in files:
            data = _encode(file)
            member = tarfile.TarInfo(file.name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return write(stem.with_suffix(".tar"), content.getvalue())


def _write_dataset(files, output):
    """Build it with no other option. Applied a second time, --sample and --validation-fraction take all or nothing."""
    raw = _write_folder(files, output.with_suffix(".raw"))
    build(raw, output, no_tokenize=True, max_rejected=1, replace=True)
    return output


_WRITERS = {
    "folder": _write_folder,
    "zip": _write_zip,
    "tar": _write_tar,
    "shuffled tar": _write_tar,
    "dataset": _write_dataset,
}


# Formats


def _encode(file):
    return _ENCODERS[file.format](file.records)


def _as_json_lines(records):
    lines = ['{"id": "cut off' if record == BROKEN else json.dumps(record) for record in records]
    return "".join(f"{line}\n" for line in lines).encode()


def _as_csv(records):
    """A conversation becomes JSON text in a cell, and a broken line has too many cells."""
    content = io.StringIO()
    writer = csv.writer(content)
    header = list(records[0])
    writer.writerow(header)
    for record in records:
        if record == BROKEN:
            writer.writerow(["cell"] * (len(header) + 1))
        else:
            writer.writerow(json.dumps(value) if isinstance(value, list) else value for value in record.values())
    return content.getvalue().encode()


def _as_parquet(records):
    message = pa.struct({"role": pa.string(), "content": pa.string(), "weight": pa.int64(), "masked": pa.bool_()})
    schema = pa.schema({column: pa.list_(message) if column == "messages" else pa.string() for column in records[0]})
    return parquet(pa.Table.from_pylist(records, schema), rows=4)


_ENCODERS = {
    "jsonl": _as_json_lines,
    "jsonl.gz": lambda records: gzip.compress(_as_json_lines(records), mtime=0),
    "csv": _as_csv,
    "parquet": _as_parquet,
}
