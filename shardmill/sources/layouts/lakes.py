"""Tables whose folders hold files that are no longer part of them. Delta is read, and Iceberg and Hudi are refused."""

import os
import posixpath
import re
from enum import StrEnum
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from shardmill.common.text import inert, listed
from shardmill.common.threads import map_ahead
from shardmill.errors import DeniedError, UsageError, import_extra
from shardmill.format.splits import TRAIN
from shardmill.sources.layouts.layout import Layout
from shardmill.storage import Entry, Location, s3
from shardmill.storage.patterns import Unmatched


class TableFormat(StrEnum):
    """The kinds of table that we recognize. Each value is the name that messages use."""

    DELTA = "Delta"
    HUDI = "Hudi"
    ICEBERG = "Iceberg"


class _Marker(NamedTuple):
    """The files by which a table is known. They lie in a folder just below its root."""

    folder: str
    file_pattern: str

    def compile(self) -> re.Pattern[str]:
        return re.compile(rf"(?P<root>.*)/{re.escape(self.folder)}/{self.file_pattern}")


# A Delta table may carry the others' metadata too, for their readers. A later marker wins, so Delta's is the last.
_MARKERS = {
    TableFormat.ICEBERG: _Marker("metadata", r"[^/]*\.metadata\.json(\.gz)?"),
    TableFormat.HUDI: _Marker(".hoodie", r"hoodie\.properties"),
    TableFormat.DELTA: _Marker("_delta_log", r"\d{20}\.[^/]*"),
}
_MAY_BE_MARKER = re.compile("_delta_log|hoodie|metadata")
_PARTITIONS_AND_FILE = re.compile(r"(/[^/]*=[^/]*)*/[^/]*$")
_URI = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]*):(?P<rest>/.*)", re.DOTALL)
_SAME_STORE = {"s3a": "s3", "s3n": "s3", "gcs": "gs", "abfss": "abfs", "az": "abfs"}
# With these a file's rows are still the table's, or else `_unsupported_feature` finds out that they aren't.
_KNOWN_FEATURES = {
    *("timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "typeWidening", "typeWidening-preview"),
    *("deletionVectors", "columnMapping", "variantType", "variantType-preview"),
}
_REMEDY = "Write its current rows to a new folder of Parquet files, and build from that."


def find_tables(folder: Location, names: list[str], *, whole: bool, unmatched: Unmatched) -> dict[str, TableFormat]:
    """Return the format of each table within or around the folder, by the URL of its root.

    `names` are the files that the source matches. `whole` says that the source is the folder itself, and no glob in it.
    """
    seen = [*names, *(unmatched or [])]
    urls = [f"{folder.url}/{name}" for name in seen if "/" in name and _MAY_BE_MARKER.search(name)]
    # A source that is one partition's folder shows no log, and a glob may not. So that is looked for where it would be.
    unseen_folders = [
        Location(root, folder.options) / marker.folder
        for root in _unlisted_roots(folder, names, whole=whole, unmatched=unmatched)
        for marker in _MARKERS.values()
    ]
    for found_urls in map_ahead(_list_if_allowed, unseen_folders):
        urls += found_urls

    tables = {}
    for table_format, marker in _MARKERS.items():
        pattern = marker.compile()
        for url in urls:
            found = pattern.fullmatch(url)
            if found:
                tables[found["root"]] = table_format
    return tables


def _unlisted_roots(folder: Location, names: list[str], *, whole: bool, unmatched: Unmatched) -> list[str]:
    """Return the folders that would be the roots of the Parquet files' tables, and that weren't listed in full."""
    roots = {_PARTITIONS_AND_FILE.sub("", f"{folder.url}/{name}") for name in names if name.endswith(".parquet")}
    roots |= {root.removesuffix("/data") for root in roots}  # Iceberg keeps its files there.
    if whole:
        roots.discard(folder.url)
    if whole or unmatched is not None:  # A glob's listing may leave out a part of its own folder, but of none below.
        return [root for root in roots if not root.startswith(f"{folder.url}/")]
    return list(roots)


def _list_if_allowed(folder: Location) -> list[str]:
    try:
        return [f"{folder.url}/{name}" for name in folder.walk()]
    except DeniedError:  # It lies outside the source, where there may be no permission to look.
        return []


def open_table(root: Location, table_format: TableFormat) -> Layout:
    """Return the files of a table's latest version. Raise `UsageError` if they wouldn't give exactly its rows."""
    if table_format is not TableFormat.DELTA:
        raise UsageError(
            f"{root} is an Apache {table_format} table, whose files may hold rows that were deleted. {_REMEDY}"
        )
    deltalake = import_extra("deltalake", "delta", f"{root} is a Delta table")
    try:
        table = deltalake.DeltaTable(root.url, storage_options=_deltalake_options(root))
        data_files = pa.table(table.get_add_actions(flatten=True))
        feature = _unsupported_feature(table)
    except (deltalake.exceptions.DeltaError, OSError) as error:
        raise UsageError(f"the Delta table {root} can't be read: {error}. {_REMEDY}") from None
    if feature:
        raise UsageError(f"the Delta table {root} uses {feature}, which shardmill can't follow. {_REMEDY}")

    constants = {_resolve(path, root): values for path, values in _constants_by_file(table, data_files).items()}
    urls = [path for path in constants if _URI.match(path) or path.startswith("/")]
    return Layout(
        root=root,
        description=f"version {table.version()} of a Delta table",
        files=dict.fromkeys(sorted(constants), TRAIN),
        constants=constants,
        column_types={column.name: column.type for column in pa.schema(table.schema().to_arrow())},
        elsewhere=_find_elsewhere(urls, root),
    )


def _resolve(written: str, root: Location) -> str:
    """Return a file's path from the root, or its URL if it lies elsewhere, as those of a shallow clone do.

    The log has it as a URI, which may be relative to the root.
    """
    own_scheme, separator, own_path = root.url.rpartition("://")
    uri = _URI.fullmatch(written)
    if uri:
        scheme = "" if uri["scheme"] == "file" else uri["scheme"]
        # A log must not make us read the local disk, or send the source's credentials to another kind of store.
        if _SAME_STORE.get(scheme, scheme) != _SAME_STORE.get(own_scheme, own_scheme):
            raise UsageError(f"the Delta table {root} has a file in another store, {inert(written)}. {_REMEDY}")
        path = unquote(uri["rest"]).removeprefix("//" if scheme or uri["rest"].startswith("///") else "//localhost")
    elif written.startswith("/"):
        bucket = own_path.partition("/")[0]
        path = bucket + unquote(written)
    else:
        path = f"{own_path}/{unquote(written)}"
    url = own_scheme + separator + posixpath.normpath(path)
    return url.removeprefix(f"{root.url}/")


def _find_elsewhere(urls: list[str], root: Location) -> dict[str, Entry]:
    entries = map_ahead(Location.stat, [Location(url, root.options) for url in urls])
    found = {url: entry for url, entry in zip(urls, entries, strict=True) if entry}
    missing = [url for url in urls if url not in found]
    if missing:
        raise UsageError(
            f"the Delta table {root} needs {listed(missing, 3)}, which isn't there. If it is a shallow clone, the "
            "table that it was made from has been moved or vacuumed. Restore that, or clone it again."
        )
    return found


def _unsupported_feature(table: Any) -> str | None:
    """Return the name of a feature by which a Delta table's rows differ from those in its files, if it uses one."""
    features = table.protocol().reader_features or []
    if "deletionVectors" in features and any(batch.num_rows for batch in table.deletion_vectors()):
        return "deletion vectors"
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        return "column mapping"
    return next((f"the feature {feature}" for feature in features if feature not in _KNOWN_FEATURES), None)


def _constants_by_file(table: Any, data_files: pa.Table) -> dict[str, dict[str, Any]]:
    """Return, for each file, its partition's values and a null for every other column, which an old file may lack."""
    if len(data_files) == 0:
        return {}
    nulls = dict.fromkeys(field.name for field in table.schema().fields)
    partition_fields = {column: f"partition.{column}" for column in table.metadata().partition_columns}
    constants = {}
    for file in data_files.select(["path", *partition_fields.values()]).to_pylist():
        partition = {column: file[field] for column, field in partition_fields.items()}
        constants[file["path"]] = nulls | partition
    return constants


def _deltalake_options(root: Location) -> dict[str, str]:
    """Return the settings of deltalake's own client. For S3 they are the endpoint and credentials that s3fs found."""
    if not root.is_s3:
        return {name: str(value) for name, value in root.options.items()}
    client = root.fs.s3.meta
    options = {"aws_region": client.region_name or "us-east-1", "aws_allow_http": "true"}
    if "amazonaws.com" not in client.endpoint_url or os.environ.get("AWS_ENDPOINT_URL"):
        options["aws_endpoint_url"] = client.endpoint_url

    credentials = s3.session_credentials(root.fs)
    if credentials is None:
        return options | {"aws_skip_signature": "true"}
    options["aws_access_key_id"] = credentials.access_key_id
    options["aws_secret_access_key"] = credentials.secret_access_key
    if credentials.token:
        options["aws_token"] = credentials.token
    return options
