"""The file export.json, which claims an output folder for one export so that files of other data are never mixed in."""

from collections.abc import Iterable

import msgspec

from shardmill.common.text import listed
from shardmill.common.threads import map_ahead
from shardmill.errors import MissingError, UsageError
from shardmill.export import ExportFormat
from shardmill.format.paths import inside
from shardmill.storage import Location

CLAIM_PATH = "export.json"
_FILES_SHOWN = 3


class Claim(msgspec.Struct):
    """Says which export a folder's files belong to. While it stands, a file of the right size is its own receipt."""

    format: str
    digests: dict[str, str]  # The digest of each split, by its name.
    tokenizer: str  # The tokenizer's hash.
    files: list[str]
    seed: int | None = None  # That of the training splits' order. It is None if they are in stored order.
    is_complete: bool = False
    dataset: str | None = None  # The URL of the dataset. The release of format 2 recorded none.


def files_to_remove(output: Location, ours: Claim, export_format: ExportFormat, *, replace: bool) -> list[str]:
    """Return the paths that must go before our export can start. Raise if a file is in the way and may not go."""
    stored = _read_claim(output)
    present = output.walk()
    claimed = set(ours.files)
    if stored:
        claimed.update(stored.files)
    if export_format.reads_folders:
        unclaimed = (path for path in present if path not in claimed)
        _refuse_stray_ids(output, unclaimed, splits=ours.digests.keys(), suffix=export_format.suffix)
    if stored and _is_same_export(stored, ours):
        # Its own files stay. The format may have got a further one since, and only that can be in the way.
        claimed -= set(stored.files)
        stored = None

    old_paths = sorted(claimed & present.keys())
    if (stored or old_paths) and not replace:
        what = "an export of other data, or in another format or order" if stored else listed(old_paths, _FILES_SHOWN)
        raise UsageError(f"{output} already holds {what}. Pass another --output, or --replace to remove that.")
    if stored:
        old_paths.append(CLAIM_PATH)
    return old_paths


def _is_same_export(stored: Claim, ours: Claim) -> bool:
    return (
        set(stored.files) <= set(ours.files)
        and msgspec.structs.replace(stored, files=ours.files, dataset=ours.dataset) == ours
    )


def holds_export_of(output: Location, ours: Claim) -> bool:
    """Return whether a folder has an export of any version of our dataset, in our format."""
    stored = _read_claim(output)
    return stored is not None and (stored.dataset, stored.format) == (ours.dataset, ours.format)


def _refuse_stray_ids(output: Location, unclaimed: Iterable[str], *, splits: Iterable[str], suffix: str) -> None:
    folders = tuple(f"{split}/" for split in splits)
    strays = [path for path in unclaimed if path.startswith(folders) and path.endswith(suffix)]
    if strays:
        raise UsageError(
            f"{output} has {listed(strays, _FILES_SHOWN)}, which the trainer would read too. Pass another --output."
        )


def take_claim(output: Location, ours: Claim, export_format: ExportFormat, *, replace: bool) -> None:
    """Remove the files that our export replaces, and store our claim unless it is there already."""
    old_paths = files_to_remove(output, ours, export_format, replace=replace)
    stored = _read_claim(output)
    if stored and CLAIM_PATH in old_paths:  # From here on, it isn't complete.
        (output / CLAIM_PATH).write(_encode(stored))
    old_data = [path for path in old_paths if path != CLAIM_PATH]
    list(map_ahead(lambda path: inside(output, path).delete(), old_data))
    # The old claim goes last, so that a run that is killed leaves no file that no claim lists.
    if CLAIM_PATH in old_paths:
        (output / CLAIM_PATH).delete()
    elif stored and stored != ours:
        mark_incomplete(output, ours)
    (output / CLAIM_PATH).create(_encode(ours))
    check_claim(output, ours)


def check_claim(output: Location, ours: Claim) -> None:
    if _read_claim(output) != ours:
        raise UsageError(f"another export is writing to {output}. When it has ended, run this with --replace.")


def mark_incomplete(output: Location, ours: Claim) -> None:
    (output / CLAIM_PATH).write(_encode(ours))


def mark_complete(output: Location, ours: Claim) -> None:
    (output / CLAIM_PATH).write(_encode(msgspec.structs.replace(ours, is_complete=True)))


def _read_claim(output: Location) -> Claim | None:
    """Return the stored claim, if any. It is given as incomplete, so that it equals a new claim for the same export."""
    try:
        claim = msgspec.json.decode((output / CLAIM_PATH).read(), type=Claim)
    except MissingError:
        return None
    except msgspec.DecodeError:
        raise UsageError(f"{output / CLAIM_PATH} is not shardmill's. Move it, or pass another --output.") from None
    return msgspec.structs.replace(claim, is_complete=False)


def _encode(claim: Claim) -> bytes:
    return msgspec.json.format(msgspec.json.encode(claim)) + b"\n"
