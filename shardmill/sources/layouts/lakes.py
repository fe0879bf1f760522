"""Tables whose folders hold files that are no longer part of them. Delta is read, and Iceberg and Hudi are refused."""

import os
import re
from enum import StrEnum
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from shardmill.common.threads import map_ahead
from shardmill.errors import DeniedError, UsageError, import_extra
from shardmill.format.splits import TRAIN
from shardmill.sources.layouts.layout import Layout
from shardmill.storage import Location, s3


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
_REMEDY = "Write its current rows to a new folder of Parquet files, and build from that."


def find_tables(folder: Location, names: list[str], *, whole: bool) -> dict[str, TableFormat]:
    """Return the format of each table within or around the folder, by the URL of its root.

    `names` are the files that the source matches. `whole` says that the source is the folder itself, and no glob in it.
    """
    urls = [f"{folder.url}/{name}" for name in names if "/" in name and _MAY_BE_MARKER.search(name)]
    # A glob, or a source that is one partition's folder, shows no log. So that is looked for where it would be.
    unseen_folders = [
        Location(root, folder.options) / marker.folder
        for root in _unlisted_roots(folder, names, whole=whole)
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


def _unlisted_roots(folder: Location, names: list[str], *, whole: bool) -> list[str]:
    """Return the folders that would be the roots of the Parquet files' tables, and that `names` don't show in full."""
    roots = {_PARTITIONS_AND_FILE.sub("", f"{folder.url}/{name}") for name in names if name.endswith(".parquet")}
    roots |= {root.removesuffix("/data") for root in roots}  # Iceberg keeps its files there.
    if not whole:
        return list(roots)
    return [root for root in roots if not f"{root}/".startswith(f"{folder.url}/")]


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

    constants = _constants_by_file(table, data_files)
    return Layout(
        root=root,
        description=f"version {table.version()} of a Delta table",
        files=dict.fromkeys(sorted(constants), TRAIN),
        constants=constants,
    )


def _unsupported_feature(table: Any) -> str | None:
    """Return the name of a feature by which a Delta table's rows differ from those in its files, if it uses one."""
    features = table.protocol().reader_features or []
    if "deletionVectors" in features and any(batch.num_rows for batch in table.deletion_vectors()):
        return "deletion vectors"
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        return "column mapping"
    return None


def _constants_by_file(table: Any, data_files: pa.Table) -> dict[str, dict[str, Any]]:
    """Return, for each file, its partition's values and a null for every other column, which an old file may lack."""
    if len(data_files) == 0:
        return {}
    nulls = dict.fromkeys(field.name for field in table.schema().fields)
    partition_fields = {column: f"partition.{column}" for column in table.metadata().partition_columns}
    constants = {}
    for file in data_files.select(["path", *partition_fields.values()]).to_pylist():
        partition = {column: file[field] for column, field in partition_fields.items()}
        constants[unquote(file["path"])] = nulls | partition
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
