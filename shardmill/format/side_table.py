"""A small Parquet table that a shard stores beside its rows, such as its origins."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.format.arrays import Array, from_numpy, string_array
from shardmill.format.receipt import StoredFile
from shardmill.format.writer import HashedUpload
from shardmill.storage import Location

TEXT = pa.dictionary(pa.int32(), pa.string())
ASCENDING = "DELTA_BINARY_PACKED"
HASHES = "BYTE_STREAM_SPLIT"


class SideTableWriter:
    """The file is begun with the first batch. End it with `commit` or `discard`.

    `encodings` has that of each column of numbers, ASCENDING or HASHES. All other columns are TEXT.
    """

    def __init__(self, root: Location, path: str, schema: pa.Schema, encodings: dict[str, str]) -> None:
        self._root = root
        self._path = path
        self._schema = schema
        self._encodings = encodings
        self._upload: HashedUpload | None = None
        self._writer: pq.ParquetWriter | None = None

    def write(self, columns: list[pa.Array]) -> None:
        if self._writer is None:
            self._upload = HashedUpload(self._root, self._path)
            self._writer = pq.ParquetWriter(
                self._upload,
                self._schema,
                compression="zstd",
                use_dictionary=[name for name in self._schema.names if name not in self._encodings],
                column_encoding=self._encodings,
                write_statistics=False,
                store_schema=False,
            )
        self._writer.write_batch(pa.record_batch(columns, schema=self._schema))

    def commit(self) -> StoredFile | None:
        """Finish the file and return it, or None if nothing was written."""
        if self._upload is None or self._writer is None:
            return None
        self._writer.close()
        return self._upload.commit()

    def discard(self) -> None:
        if self._upload is not None:
            self._upload.discard()
        if self._writer is not None:
            with suppress(Exception):
                self._writer.close()


def dictionary_column(texts: Sequence[str], indices: Array) -> pa.Array:
    """Return `texts[i]` for each i of `indices`, as a dictionary array that holds each distinct text once."""
    codes = {text: code for code, text in enumerate(dict.fromkeys(texts))}
    text_codes = np.array([codes[text] for text in texts], np.int32)
    return pa.DictionaryArray.from_arrays(from_numpy(text_codes[indices]), string_array(list(codes)))
