"""A folder that `shardmill export --to parquet` has written. Its export.json lists its files, and is no data itself."""

import re
from collections.abc import Iterator

import msgspec

from shardmill.errors import UsageError
from shardmill.sources.layouts.layout import Layout
from shardmill.storage import Location

_NAME = "export.json"
# Other tools give that name to their data, which may be large. So its start decides whether it is ours.
_OUR_START = re.compile(rb'\{\s*"format":\s*"parquet",\s*"digests":')
_START_BYTES = 64


class _Export(msgspec.Struct):
    files: list[str]  # Each lies in a folder that is named after its split.
    is_complete: bool


def find_exports(folder: Location, wanted: list[str]) -> Iterator[Layout]:
    for name in wanted:
        above, _, file_name = name.rpartition("/")
        if file_name == _NAME and _is_ours(folder / name):
            yield _read_export(folder / above if above else folder)


def _is_ours(file: Location) -> bool:
    entry = file.stat()
    return bool(entry and entry.size >= _START_BYTES and _OUR_START.match(file.read_range(0, _START_BYTES)))


def _read_export(root: Location) -> Layout:
    try:
        export = msgspec.json.decode((root / _NAME).read(), type=_Export)
    except msgspec.DecodeError as error:
        raise UsageError(f"{root / _NAME} is damaged: {error}. Export the dataset again, elsewhere.") from None
    if not export.is_complete:
        raise UsageError(f"the export in {root} isn't complete. Run it again to finish it.")
    return Layout(root=root, description="an export", files={path: path.partition("/")[0] for path in export.files})
