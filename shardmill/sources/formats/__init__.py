"""The formats that a source file can have, each with a module and an entry in `FORMATS`.

A format's reader takes the file, its dialect, the request, and a start and an end. It yields the records that start in
that range of the file's bytes, and a reject for each bad one. It raises `SourceError` if it can't read on.
"""

from collections.abc import Callable
from dataclasses import dataclass

from shardmill.sources.columns import Parsed, ReadRequest
from shardmill.sources.content import Dialect, SourceBytes
from shardmill.sources.formats import (
    arrow,
    csv,
    html,
    json_array,
    json_table,
    jsonl,
    listed_row,
    parquet,
    text,
    warc,
    webdataset,
)


@dataclass(frozen=True)
class Format:
    """How a format is recognised and read."""

    title: str  # Its name for people.
    read: Callable[[SourceBytes, Dialect, ReadRequest, int, int], Parsed]
    suffixes: tuple[str, ...] = ()
    magic: bytes | None = None  # What a file of a binary format starts with.
    from_footer: bool = False  # Whether it reads what a footer points to, and so checks its own count of rows.
    in_ranges: bool = True  # Whether a large file can be cut into shards.
    skips_bytes: bool = False  # Whether it may rightly leave some of a file unread, and so checks its own end.


FORMATS = {
    "jsonl": Format("JSON Lines", jsonl.read_jsonl, suffixes=("jsonl", "ndjson", "json")),
    "json": Format("JSON", json_array.read_json, in_ranges=False),
    "json-table": Format("JSON", json_table.read_json_table, in_ranges=False),
    "csv": Format("CSV", csv.read_csv, suffixes=("csv", "tsv")),
    "text": Format("plain text", text.read_text),
    "html": Format("HTML, a record for each file", html.read_html, in_ranges=False),
    "parquet": Format("Parquet", parquet.read_parquet, suffixes=("parquet", "pq"), magic=b"PAR1\x15", from_footer=True),
    "arrow": Format("Arrow", arrow.read_arrow_file, suffixes=("feather", "ipc"), magic=b"ARROW1\0\0", from_footer=True),
    "arrow-stream": Format(
        "Arrow", arrow.read_arrow_stream, suffixes=("arrow",), magic=b"\xff\xff\xff\xff", in_ranges=False
    ),
    "warc": Format(
        "WARC, a record for each response", warc.read_crawl, suffixes=("warc", "arc"), magic=b"WARC/1.", in_ranges=False
    ),
    "wet": Format("WET, a record for each page", warc.read_crawl, suffixes=("wet",), in_ranges=False),
    "webdataset": Format(
        "WebDataset, a record for each sample", webdataset.read_webdataset, in_ranges=False, skips_bytes=True
    ),
    "listed-row": Format(
        "bytes, for a row of the folder's metadata", listed_row.read_listed_row, in_ranges=False, skips_bytes=True
    ),
}
