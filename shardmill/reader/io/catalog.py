"""All that the reader knows of a dataset before it reads any rows.

Row groups are described by arrays, and opening a dataset builds nothing larger than those.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.common.text import listed
from shardmill.errors import DatasetError, UsageError
from shardmill.format.arrays import Array, offsets, running_total, to_numpy, to_python
from shardmill.format.index import read_index
from shardmill.format.manifest import Manifest, Tensor, TokenizerInfo, list_versions, read_manifest
from shardmill.format.paths import inside
from shardmill.format.splits import default_split
from shardmill.format.tensors import stack
from shardmill.storage import Location


@dataclass(frozen=True)
class ParquetFile:
    """One data file, with what it takes to fetch its footer in one request and to check it."""

    location: Location
    size: int
    footer_size: int
    footer_sha256: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Catalog:
    """The files, columns and row groups of one split of one version of a dataset, or of a set of Parquet files.

    Row groups are numbered from 0 over all the files. A `GroupReader` reads one by its number.
    """

    root: Location
    split: str
    manifest: Manifest | None  # It is None for Parquet that shardmill didn't write.
    digest: str  # It identifies the content, and is how a saved state names its data.
    columns: list[str]
    tensors: dict[str, Tensor]
    pad_id: int
    files: list[ParquetFile]
    first_groups: Array  # The number of each file's first row group, and then the count of all row groups.
    rows: Array  # The rows of each row group.
    tokens: Array  # The tokens of each row group.
    sizes: Array  # The decoded bytes of each row group.

    @property
    def name(self) -> str:
        """The name of the dataset in messages and statistics. It leaves out the default split."""
        return self.root.url if self.split == "train" else f"{self.root.url}#{self.split}"

    @property
    def version(self) -> int | None:
        return self.manifest.version if self.manifest else None

    @property
    def pack(self) -> int | None:
        """The tokens that each row was packed to, if the dataset is packed."""
        return self.manifest.pack if self.manifest else None

    @property
    def tokenizer(self) -> TokenizerInfo | None:
        return self.manifest.tokenizer if self.manifest else None

    @property
    def other_ids(self) -> list[str]:
        """The columns of token ids other than input_ids."""
        return [column.name for column in self.manifest.schema if column.ids] if self.manifest else []

    def locate(self, group: int) -> tuple[ParquetFile, int]:
        """Return the file that has a row group, and the group's number in that file."""
        file = bisect_right(self.first_groups.data, group) - 1  # NumPy's search would give up the GIL.
        return self.files[file], group - int(self.first_groups[file])

    def location_of(self, group: int) -> Location:
        file, _ = self.locate(group)
        return file.location

    def of_files(self, first: int, stop: int) -> "Catalog":
        """Return a catalog of only the files from number `first` up to `stop`."""
        first_groups = self.first_groups[first : stop + 1]
        groups = slice(first_groups[0], first_groups[-1])
        return replace(
            self,
            files=self.files[first:stop],
            first_groups=first_groups - first_groups[0],
            rows=self.rows[groups],
            tokens=self.tokens[groups],
            sizes=self.sizes[groups],
        )

    def stack(self, group: int, name: str, values: pa.Array) -> Array:
        """Return some rows of a tensor column as one array. An error names the file of `group`."""
        tensor = self.tensors[name]
        try:
            return stack(values, tensor)
        except ValueError as error:
            raise DatasetError(
                f'{self.location_of(group)}: a row of "{name}" {error}. '
                f"Check that it is {tensor.dtype} of shape {tensor.shape}."
            ) from None

    def row(self, group: int, arrays: Mapping[str, pa.Array], row: int) -> dict[str, Any]:
        """Return one row of a row group's `arrays`, as Python values and NumPy tensors."""
        values = {}
        for name, column in arrays.items():
            cell = column[row : row + 1]
            if name in self.tensors:
                values[name] = self.stack(group, name, cell)[0].copy()
            else:
                values[name] = to_python(cell)[0]
        return values

    def with_content(self, *digests: str) -> "Catalog | None":
        """Return this dataset as it was when it had one of these contents, or None if no version has.

        Of several such versions the newest is taken, since that is the one with any repairs.
        """
        if self.digest in digests:
            return self
        if self.manifest is None:
            return None
        for version in reversed(list_versions(self.root)):
            manifest = read_manifest(self.root, version)
            if self.split in manifest.splits and manifest.splits[self.split].digest in digests:
                return catalog_of_version(self.root, manifest, self.split)
        return None


def catalog_of_version(root: Location, manifest: Manifest, split: str) -> Catalog:
    """Read the index of a published version, and return the catalog of one split."""
    if split not in manifest.splits:
        choice = f"shardmill.Dataset({root.url!r}, split={default_split(manifest.splits)!r})"
        if "split_by" in manifest.recipe:
            choice += ", or a shardmill.Mix.from_epochs of such datasets to train on several splits"
        raise UsageError(
            f'{root} has no split "{split}". Its splits: {listed(manifest.splits)}. In place of its URL, pass {choice}.'
        )
    files: list[ParquetFile] = []
    chunks: dict[str, list[Array]] = {"groups_in_file": [], "group_rows": [], "group_tokens": [], "group_bytes": []}
    for batch in read_index(root, manifest, ["files"]):
        entries = batch["files"].flatten()
        is_in_split = np.array([name == split for name in entries.field("split").to_pylist()], np.bool_)
        files.extend(_chosen_files(root, entries, is_in_split))
        groups_in_file = np.diff(offsets(entries.field("group_rows")))
        chunks["groups_in_file"].append(groups_in_file[is_in_split])
        group_is_in_split = np.repeat(is_in_split, groups_in_file)
        for name in ("group_rows", "group_tokens", "group_bytes"):
            chunks[name].append(to_numpy(entries.field(name).flatten())[group_is_in_split])
    # Each list of chunks is freed as soon as it has been joined.
    return Catalog(
        root=root,
        split=split,
        manifest=manifest,
        digest=manifest.splits[split].digest,
        columns=[column.name for column in manifest.schema],
        tensors={column.name: column.tensor for column in manifest.schema if column.tensor},
        pad_id=manifest.tokenizer.pad_id if manifest.tokenizer else 0,
        files=files,
        first_groups=running_total(np.concatenate(chunks.pop("groups_in_file"))),
        rows=np.concatenate(chunks.pop("group_rows")),
        tokens=np.concatenate(chunks.pop("group_tokens")),
        sizes=np.concatenate(chunks.pop("group_bytes")),
    )


def _chosen_files(root: Location, entries: pa.StructArray, chosen: Array) -> Iterator[ParquetFile]:
    fields = [entries.field(name).to_pylist() for name in ("path", "size", "footer_size", "footer_sha256")]
    for is_chosen, path, size, footer_size, footer_sha256 in zip(chosen, *fields, strict=True):
        if is_chosen:
            yield ParquetFile(inside(root, path), size, footer_size, footer_sha256)
