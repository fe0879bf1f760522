"""A catalog: all that the reader knows of a dataset, with its row groups as arrays. Opening builds nothing larger."""

import hashlib
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.common.text import KIB, listed
from shardmill.common.threads import map_ahead
from shardmill.errors import DatasetError, UsageError
from shardmill.format.arrays import Array, is_list, offsets, running_total, to_numpy, to_python
from shardmill.format.columns import INPUT_IDS
from shardmill.format.index import read_index
from shardmill.format.manifest import Manifest, Tensor, list_versions, read_manifest
from shardmill.format.paths import inside
from shardmill.format.tensors import describe_tensor, stack, tensor_of_type
from shardmill.storage import Location
from shardmill.storage.patterns import expand


@dataclass(frozen=True)
class ParquetFile:
    location: Location
    size: int
    footer_size: int
    footer_sha256: str


@dataclass(frozen=True, eq=False)
class Catalog:
    root: Location
    split: str
    manifest: Manifest | None  # None for Parquet that shardmill didn't write
    digest: str
    columns: list[str]
    tensors: dict[str, Tensor]
    pad_id: int
    files: list[ParquetFile]
    first_groups: Array  # the number of each file's first row group, and then the count of all
    rows: Array
    tokens: Array
    sizes: Array

    @property
    def name(self) -> str:
        return self.root.url + ("" if self.split == "train" else f"#{self.split}")

    @property
    def version(self) -> int | None:
        return self.manifest.version if self.manifest else None

    @property
    def pack(self) -> int | None:
        return self.manifest.pack if self.manifest else None

    @property
    def other_ids(self) -> list[str]:
        """The columns of token ids other than input_ids."""
        return [column.name for column in self.manifest.schema if column.ids] if self.manifest else []

    def locate(self, group: int) -> tuple[ParquetFile, int]:
        """The file of a row group, and its number there."""
        file = bisect_right(self.first_groups.data, group) - 1  # NumPy's search gives up the GIL
        return self.files[file], group - int(self.first_groups[file])

    def of_files(self, first: int, stop: int) -> "Catalog":
        edges = self.first_groups[first : stop + 1]
        rows, tokens, sizes = (array[edges[0] : edges[-1]] for array in (self.rows, self.tokens, self.sizes))
        files = self.files[first:stop]
        return replace(self, files=files, first_groups=edges - edges[0], rows=rows, tokens=tokens, sizes=sizes)

    def stack(self, group: int, name: str, values: pa.Array) -> Array:
        """Rows of a tensor column as one array."""
        tensor = self.tensors[name]
        try:
            return stack(values, tensor)
        except ValueError as error:
            raise DatasetError(
                f'{self.locate(group)[0].location}: a row of "{name}" {error}. '
                f"Check that it is {tensor.dtype} of shape {tensor.shape}."
            ) from None

    def row(self, group: int, arrays: Mapping[str, pa.Array], row: int) -> dict[str, Any]:
        """One row of a decoded group, as Python values and NumPy tensors."""
        return {
            name: self.stack(group, name, values[row : row + 1])[0].copy()
            if name in self.tensors
            else to_python(values[row : row + 1])[0]
            for name, values in arrays.items()
        }

    def with_content(self, *digests: str) -> "Catalog | None":
        """This dataset as it was when it had one of these contents. The newest such version is the repaired one."""
        if self.digest in digests:
            return self
        for version in reversed(list_versions(self.root) if self.manifest else []):
            manifest = read_manifest(self.root, version)
            if self.split in manifest.splits and manifest.splits[self.split].digest in digests:
                return catalog_of_version(self.root, manifest, self.split)
        return None


def catalog_of_version(root: Location, manifest: Manifest, split: str) -> Catalog:
    if split not in manifest.splits:
        raise UsageError(f'{root} has no split "{split}". Its splits: {listed(manifest.splits)}.')
    files, counts = [], []
    columns: dict[str, list[Array]] = {"group_rows": [], "group_tokens": [], "group_bytes": []}
    for batch in read_index(root, manifest, ["files"]):
        entries = batch["files"].flatten()
        chosen = np.array([name == split for name in entries.field("split").to_pylist()], np.bool_)
        fields = (entries.field(name).to_pylist() for name in ("path", "size", "footer_size", "footer_sha256"))
        for wanted, path, size, footer_size, footer_sha256 in zip(chosen, *fields, strict=True):
            if wanted:
                files.append(ParquetFile(inside(root, path), size, footer_size, footer_sha256))
        groups = np.diff(offsets(entries.field("group_rows")))
        counts.append(groups[chosen])
        for name, parts in columns.items():
            parts.append(to_numpy(entries.field(name).flatten())[np.repeat(chosen, groups)])
    rows, tokens, sizes = (np.concatenate(columns.pop(name)) for name in list(columns))
    names, digest = [column.name for column in manifest.schema], manifest.splits[split].digest
    tensors = {column.name: column.tensor for column in manifest.schema if column.tensor}
    pad_id = manifest.tokenizer.pad_id if manifest.tokenizer else 0
    first_groups = running_total(np.concatenate(counts))
    return Catalog(root, split, manifest, digest, names, tensors, pad_id, files, first_groups, rows, tokens, sizes)


def catalog_of_parquet(
    patterns: Sequence[Location], shapes: Mapping[str, tuple[Any, Sequence[int]]], pad_id: int
) -> Catalog:
    found: list[tuple[Location, int]] = []
    for pattern in patterns:
        folder, entries = expand(pattern)
        names = [n for n in sorted(entries) if not any(part.startswith((".", "_")) for part in n.split("/"))]
        names = [name for name in names if not name.lower().endswith((".md", ".json", ".txt", ".crc", "_$folder$"))]
        if not names:
            raise UsageError(f"{pattern} matches no Parquet file. Check the path.")
        found += [(folder / name if name else folder, entries[name].size) for name in names]

    files: list[ParquetFile] = []
    groups, schema = [], pa.schema([])
    for file, file_schema, counts in map_ahead(lambda item: _survey(*item), found):
        if files and not file_schema.equals(schema):
            raise DatasetError(
                f"{file.location} has other columns or types than {files[0].location}. "
                "Leave it out, or bring them to one schema with shardmill build --no-tokenize."
            )
        schema = file_schema
        files.append(file)
        groups.append(counts)
    rows, tokens, sizes = np.concatenate(groups).T
    digest = hashlib.sha256("".join(f"{file.size}:{file.footer_sha256}" for file in files).encode()).hexdigest()
    first_groups = running_total(np.array([len(counts) for counts in groups]))
    root, names = patterns[0], schema.names
    tensors = {field.name: tensor for field in schema if (tensor := tensor_of_type(field.type))}
    for name, (dtype, shape) in shapes.items():
        if name not in names:
            raise UsageError(f'{root} has no column "{name}". Its columns: {listed(names)}.')
        tensors[name] = describe_tensor(name, dtype, shape)
    return Catalog(root, "train", None, digest, names, tensors, pad_id, files, first_groups, rows, tokens, sizes)


def _survey(location: Location, size: int) -> tuple[ParquetFile, pa.Schema, Array]:
    tail = location.read_range(max(size - 64 * KIB, 0), size)
    footer_size = int.from_bytes(tail[-8:-4], "little") + 8
    try:
        if not tail.endswith(b"PAR1") or footer_size > size:
            raise OSError("it has no footer")
        footer = tail[-footer_size:] if footer_size <= len(tail) else location.read_range(size - footer_size, size)
        file = pq.ParquetFile(pa.BufferReader(footer))
        schema = file.schema_arrow
    except (pa.ArrowException, OSError) as error:
        raise DatasetError(
            f"{location} is not Parquet, or is cut off: {error}. Copy it again, or leave it out."
        ) from error
    leaves = [path[0] for path in file.reader.column_paths]
    has_tokens = INPUT_IDS in leaves and is_list(schema.field(INPUT_IDS).type)
    counts = np.zeros((file.num_row_groups, 3), np.int64)
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        chunks = [group.column(leaf) for leaf in range(len(leaves))]
        tokens = 0
        if has_tokens:  # an empty list takes up a value too, which the statistics count as a null
            ids = chunks[leaves.index(INPUT_IDS)]
            tokens = ids.num_values - (ids.statistics.null_count or 0 if ids.statistics else 0)
        counts[number] = group.num_rows, tokens, sum(map(_decoded_size, chunks))
    return ParquetFile(location, size, footer_size, hashlib.sha256(footer).hexdigest()), schema, counts


def _decoded_size(chunk: pq.ColumnChunkMetaData) -> int:
    """A footer gives the size before compression but after encoding, which for numbers may be far less."""
    width = {"BOOLEAN": 1, "INT64": 8, "DOUBLE": 8, "INT96": 8}.get(chunk.physical_type, 4)
    return int(max(chunk.total_uncompressed_size, chunk.num_values * width))
