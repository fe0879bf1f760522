"""One module for each format. A reader yields the records of a file that start in a range of its bytes."""

from collections.abc import Callable
from dataclasses import dataclass

from shardmill.sources.columns import Parsed, ReadRequest
from shardmill.sources.content import Dialect, SourceBytes
from shardmill.sources.formats import arrow, csv, json_array, jsonl, parquet, text


@dataclass(frozen=True)
class Format:
    read: Callable[[SourceBytes, Dialect, ReadRequest, int, int], Parsed]
    suffixes: tuple[str, ...] = ()
    magic: bytes | None = None  # what a file of a binary format starts with
    in_ranges: bool = True  # whether a large file can be cut into shards


FORMATS = {
    "jsonl": Format(jsonl.read_jsonl, ("jsonl", "ndjson", "json")),
    "json": Format(json_array.read_json, in_ranges=False),
    "csv": Format(csv.read_csv, ("csv", "tsv")),
    "text": Format(text.read_text),
    "parquet": Format(parquet.read_parquet, ("parquet",), b"PAR1\x15"),
    "arrow": Format(arrow.read_arrow_file, magic=b"ARROW1\0\0"),
    "arrow-stream": Format(arrow.read_arrow_stream, ("arrow",), b"\xff\xff\xff\xff", in_ranges=False),
}
