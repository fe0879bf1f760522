"""Tables whose folders hold files that are no longer part of them: Delta, Iceberg and Hudi."""

import os
import re
from contextlib import suppress
from urllib.parse import unquote

import pyarrow as pa

from shardmill.common.threads import map_ahead
from shardmill.errors import DeniedError, UsageError, import_extra
from shardmill.sources.layouts.layout import Layout
from shardmill.storage import Location

_MARKERS = {
    "Delta": ("_delta_log", r"\d{20}\.[^/]*"),
    "Hudi": (".hoodie", r"hoodie\.properties"),
    "Iceberg": ("metadata", r"[^/]*\.metadata\.json(\.gz)?"),
}
_PATTERNS = {kind: re.compile(rf"(.*)/{re.escape(folder)}/{file}") for kind, (folder, file) in _MARKERS.items()}
_BELOW_THE_ROOT = re.compile(r"(/[^/]*=[^/]*)*/[^/]*$")


def find_tables(folder: Location, names: list[str], *, whole: bool) -> dict[str, str]:
    """The kind of each table, by its root. A glob or a partition's folder shows no log, so that is looked for."""
    urls = [f"{folder.url}/{name}" for name in names if "/" in name and re.search("_delta_log|hoodie|metadata", name)]
    roots = {_BELOW_THE_ROOT.sub("", f"{folder.url}/{name}") for name in names if name.endswith(".parquet")}
    roots |= {root.removesuffix("/data") for root in roots}
    unseen = [root for root in roots if not (whole and f"{root}/".startswith(f"{folder.url}/"))]

    def markers(place: Location) -> list[str]:
        with suppress(DeniedError):  # outside the source, where there may be no permission to look
            return [f"{place.url}/{name}" for name in place.walk()]
        return []

    places = [Location(root, folder.options) / marker for root in unseen for marker, _ in _MARKERS.values()]
    urls += [url for found in map_ahead(markers, places) for url in found]
    # A Delta table may carry the others' metadata too, for their readers, so it is entered last.
    return {m[1]: kind for kind in reversed(_PATTERNS) for url in urls if (m := _PATTERNS[kind].fullmatch(url))}


def open_table(root: Location, kind: str) -> Layout:
    remedy = "Write its current rows to a new folder of Parquet files, and build from that."
    if kind != "Delta":
        raise UsageError(f"{root} is an Apache {kind} table, whose files may hold rows that were deleted. {remedy}")
    deltalake = import_extra("deltalake", "delta", f"{root} is a Delta table")
    try:
        table = deltalake.DeltaTable(root.url, storage_options=_store_options(root))
        actions, settings = pa.table(table.get_add_actions(flatten=True)), table.metadata().configuration
        features = table.protocol().reader_features or []
        has_deletions = "deletionVectors" in features and any(batch.num_rows for batch in table.deletion_vectors())
    except (deltalake.exceptions.DeltaError, OSError) as error:
        raise UsageError(f"the Delta table {root} can't be read: {error}. {remedy}") from None
    if has_deletions or settings.get("delta.columnMapping.mode", "none") != "none":
        feature = "deletion vectors" if has_deletions else "column mapping"
        raise UsageError(f"the Delta table {root} uses {feature}, which shardmill can't follow. {remedy}")
    absent = dict.fromkeys(field.name for field in table.schema().fields)  # a column added later is null in older files
    partitions = table.metadata().partition_columns
    rows = actions.select(["path", *(f"partition.{name}" for name in partitions)]).to_pylist() if len(actions) else []
    constants = {unquote(row["path"]): absent | {name: row[f"partition.{name}"] for name in partitions} for row in rows}
    return Layout(
        root, f"version {table.version()} of a Delta table", dict.fromkeys(sorted(constants), "train"), constants
    )


def _store_options(root: Location) -> dict[str, str]:
    """deltalake has its own client. For S3 it gets the endpoint and credentials that s3fs has found."""
    if not root.is_s3:
        return {name: str(value) for name, value in root.options.items()}
    from fsspec.asyn import sync

    fs = root.fs
    options = {"aws_region": fs.s3.meta.region_name or "us-east-1", "aws_allow_http": "true"}
    if "amazonaws.com" not in (endpoint := fs.s3.meta.endpoint_url) or os.environ.get("AWS_ENDPOINT_URL"):
        options["aws_endpoint_url"] = endpoint
    if fs.anon:
        return options | {"aws_skip_signature": "true"}
    found = sync(fs.loop, sync(fs.loop, fs.session.get_credentials).get_frozen_credentials)
    secrets = {
        "aws_access_key_id": found.access_key,
        "aws_secret_access_key": found.secret_key,
        "aws_token": found.token,
    }
    return options | {name: value for name, value in secrets.items() if value}
