"""One module for each format. A reader yields the records of a file that start in a range of its bytes."""

from collections.abc import Callable
from dataclasses import dataclass

from shardmill.sources.columns import Parsed, ReadRequest
from shardmill.sources.content import Dialect, SourceBytes
from shardmill.sources.formats import arrow, csv, json_array, json_table, jsonl, parquet, text, warc


@dataclass(frozen=True)
class Format:
    title: str
    read: Callable[[SourceBytes, Dialect, ReadRequest, int, int], Parsed]
    suffixes: tuple[str, ...] = ()
    magic: bytes | None = None  # what a file of a binary format starts with
    from_footer: bool = False  # whether it reads what a footer points to, and counts the rows itself
    in_ranges: bool = True  # whether a large file can be cut into shards


FORMATS = {
    "jsonl": Format("JSON Lines", jsonl.read_jsonl, ("jsonl", "ndjson", "json")),
    "json": Format("JSON", json_array.read_json, in_ranges=False),
    "json-table": Format("JSON", json_table.read_json_table, in_ranges=False),
    "csv": Format("CSV", csv.read_csv, ("csv", "tsv")),
    "text": Format("plain text", text.read_text),
    "parquet": Format("Parquet", parquet.read_parquet, ("parquet", "pq"), b"PAR1\x15", from_footer=True),
    "arrow": Format("Arrow", arrow.read_arrow_file, ("feather", "ipc"), b"ARROW1\0\0", from_footer=True),
    "arrow-stream": Format("Arrow", arrow.read_arrow_stream, ("arrow",), b"\xff\xff\xff\xff", in_ranges=False),
    "warc": Format("WARC, a record for each response", warc.read_crawl, ("warc",), b"WARC/1.", in_ranges=False),
    "wet": Format("WET, a record for each page", warc.read_crawl, ("wet",), in_ranges=False),
}
