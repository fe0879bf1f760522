"""What the readers of WebDataset archives and of media folders share: the way from a *sample* to a record.

A sample is a record that is put together from whole files. Its columns may differ from the next one's, as in JSON.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import asdict

from shardmill.errors import SourceError
from shardmill.format.receipt import Reject
from shardmill.records.batch import OriginFile, Origins, Records
from shardmill.sources.blocks import raw_reject
from shardmill.sources.columns import Parsed, ReadRequest, match_name, match_path, unexpected_columns
from shardmill.sources.content import CHUNK
from shardmill.sources.features import Feature
from shardmill.sources.rejects import MissingField

UNIT = "sample"
_LEAST_SIZE = 256  # Even an empty sample takes about this many bytes of memory.


class Sample(NamedTuple):
    number: int  # It counts from 1.
    name: str  # A reject shows this.
    size: int
    columns: dict[str, Any]
    features: Mapping[str, Feature]


def reject_sample(url: str, *, number: int, name: str, size: int, reason: str) -> Reject:
    return raw_reject(url, f"{UNIT} {number}", reason, content=name.encode(errors="backslashreplace"), size=size)


def is_wanted(column: str, request: ReadRequest) -> bool:
    """Return whether a column's file must be read."""
    if request.wanted is None or request.closed:
        return True
    return any(match_path(wanted.name, [column]) for wanted in request.wanted)


def as_records(samples: Iterable[Sample | Reject], url: str, request: ReadRequest) -> Parsed:
    """Yield the samples' wanted columns, about a chunk at a time, and each reject in its place."""
    waiting: list[Sample] = []
    waiting_bytes = 0
    for sample in samples:
        item = sample if isinstance(sample, Reject) else _with_wanted_columns(sample, url, request)
        if isinstance(item, Sample):
            waiting.append(item)
            waiting_bytes += max(item.size, _LEAST_SIZE)
        if isinstance(item, Reject) or waiting_bytes >= CHUNK:
            yield from _as_batch(waiting, url)
            waiting = []
            waiting_bytes = 0
        if isinstance(item, Reject):
            yield item
    yield from _as_batch(waiting, url)


def _with_wanted_columns(sample: Sample, url: str, request: ReadRequest) -> Sample | Reject:
    if request.wanted is None:
        return sample
    columns = {}
    for wanted in request.wanted:
        path = match_path(wanted.name, sample.columns)
        if path is None and wanted.need == "record":
            reason = f'no column "{wanted.name}"'
            reject = reject_sample(url, number=sample.number, name=sample.name, size=sample.size, reason=reason)
            return MissingField(**asdict(reject), column=wanted.name)
        columns[wanted.name] = _value_at(sample.columns, path) if path else None
    if request.closed and (extra := [name for name in sample.columns if match_name(name, columns) is None]):
        raise SourceError({url: f"{unexpected_columns(extra)}."})
    return sample._replace(columns=columns)


def _value_at(value: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _as_batch(samples: list[Sample], url: str) -> Iterator[Records]:
    if not samples:
        return
    names = dict.fromkeys(name for sample in samples for name in sample.columns)
    columns = {name: [sample.columns.get(name) for sample in samples] for name in names}
    features = {name: feature for sample in samples for name, feature in sample.features.items()}
    numbers = np.array([sample.number for sample in samples])
    sizes = np.array([sample.size for sample in samples])
    yield Records(Origins.in_file(OriginFile(url, UNIT, features=features), numbers, sizes), columns)
