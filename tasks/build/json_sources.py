"""Find out whether a shard's files have columns of the JSON type, which were read as text before revision 4."""

import re
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.common.text import GIB
from shardmill.errors import SourceError
from shardmill.options.budget import Budget
from shardmill.pipeline.recipe import Recipe
from shardmill.sources.content import ChunkFile, SourceBytes
from shardmill.sources.detect import detect
from shardmill.sources.files import SourceFile, stem_and_suffix
from shardmill.sources.formats import FORMATS
from shardmill.sources.formats.columnar import damage_reported
from shardmill.sources.formats.json_columns import has_json
from shardmill.storage.location import RandomAccessFile
from shardmill.tasks.plan.shards import Shard

_TYPED_SUFFIXES = {suffix for name in ("parquet", "arrow", "arrow-stream") for suffix in FORMATS[name].suffixes}
_NUMBERING = re.compile(r"[0-9a-f]*[0-9][0-9a-f]*(?=[^/]*$)")


class JsonSources:
    """Looks at the schemas of a job's Parquet and Arrow files.

    It takes the remote files of one folder to be alike if their names differ only in numbers. A job that has nothing to
    do would otherwise make requests for every file.
    """

    def __init__(self, recipe: Recipe, source_options: dict[str, Any]) -> None:
        self._recipe = recipe
        self._source_options = source_options
        self._answers: dict[str, bool] = {}

    def are_in(self, shard: Shard) -> bool:
        return any(self._has_json(span.file) for span in shard.ranges)

    def _has_json(self, file: SourceFile) -> bool:
        is_said_to_be_typed = self._recipe.read.format in ("parquet", "arrow")
        if not is_said_to_be_typed and stem_and_suffix(file.name)[1] not in _TYPED_SUFFIXES:
            return False
        series = _NUMBERING.sub("", file.url) if "://" in file.url else file.url
        if series not in self._answers:
            try:
                self._answers[series] = any(map(has_json, self._types_of(file)))
            except SourceError:  # It is for the build to say what is wrong with it.
                return True
        return self._answers[series]

    def _types_of(self, file: SourceFile) -> list[pa.DataType]:
        content = SourceBytes(file, self._source_options, Budget(GIB))
        dialect = detect(content, self._recipe.request)
        with damage_reported(file.url, "Parquet or Arrow"):
            if dialect.format == "arrow-stream":
                stream = ChunkFile(content.decompressed(content.chunks(), dialect.compression))
                return list(pa.ipc.open_stream(stream).schema.types)
            if dialect.format not in ("parquet", "arrow"):
                return []
            source = RandomAccessFile(*content.random_access(dialect.compression))
            schema = pq.read_schema(source) if dialect.format == "parquet" else pa.ipc.open_file(source).schema
            return list(schema.types)
