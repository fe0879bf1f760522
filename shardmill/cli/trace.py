"""The command `shardmill trace`, which prints the samples of a training step and where they came from."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from shardmill.cli.options import storage_option, store_options
from shardmill.cli.rows import print_json, print_under
from shardmill.common.text import inert, listed
from shardmill.errors import UsageError

if TYPE_CHECKING:
    from shardmill.reader.io.catalog import Catalog
    from shardmill.reader.state import State
    from shardmill.reader.trace import Piece

Decode = Callable[[Any], str]  # It takes a row or a list of ids.
_FILES_SHOWN = 5


@click.command()
@click.argument("urls", nargs=-1, required=True, metavar="URL...")
@click.option(
    "--state",
    "state_file",
    required=True,
    type=click.Path(exists=True, path_type=Path),
    metavar="FILE",
    help="A stream's state as JSON, or a checkpoint folder of shardmill's Trainer.",
)
@click.option(
    "--step", type=click.IntRange(0), metavar="N", help="The global batch, from 0. Default: the state's next."
)
@click.option("--json", "as_json", is_flag=True, help="Print each sample as one line of JSON.")
@storage_option
def trace(urls: tuple[str, ...], state_file: Path, step: int | None, as_json: bool, storage: tuple[str, ...]) -> None:
    """Print the samples of one training step, each with its source file and line or row.

    For a mix, name each dataset, in any order.
    """
    # These are imported here so that `shardmill --help` doesn't wait for NumPy and pyarrow.
    from shardmill.reader.dataset import dataset_of
    from shardmill.reader.trace import trace as trace_step

    state = _read_state(state_file)
    if step is None:
        step = state.step
    samples = trace_step(_open_all_splits(urls, storage), state, step)

    decoders: dict[Catalog, Decode | None] = {}
    for catalog in {piece.catalog for pieces in samples for piece in pieces}:
        dataset = dataset_of(catalog)
        decoders[catalog] = dataset.decode if dataset.vocab_size else None

    for number, pieces in enumerate(samples):
        if not pieces:  # This sample only fills up an epoch's last batch.
            continue
        if as_json:
            documents = [_describe(piece, decoders[piece.catalog]) for piece in pieces]
            print_json({"step": step, "sample": number, "documents": documents})
        else:
            for piece in pieces:
                _print_piece(f"step {step}, sample {number}", piece, decoders[piece.catalog])


def _open_all_splits(urls: tuple[str, ...], storage: tuple[str, ...]) -> "list[Catalog]":
    """Return every split of the datasets. A state knows its data only by content, so any of them may be the one."""
    from shardmill.format.manifest import read_manifest
    from shardmill.reader.io.catalog import catalog_of_version
    from shardmill.storage import Location

    catalogs = []
    for url in urls:
        root = Location(url, store_options(storage))
        manifest = read_manifest(root)
        catalogs += [catalog_of_version(root, manifest, split) for split in manifest.splits]
    return catalogs


def _describe(piece: "Piece", decode: Decode | None) -> dict[str, Any]:
    """Return one document of a sample as --json prints it."""
    return {
        "dataset": piece.catalog.root.url,
        "files": piece.files,
        "place": piece.place,
        "decoded": decode(piece.values) if decode else None,
        "values": piece.values,
    }


def _print_piece(sample_name: str, piece: "Piece", decode: Decode | None) -> None:
    files = inert(listed(piece.files, _FILES_SHOWN))
    print_under(
        f"{sample_name}, from {files}, {piece.place}",
        piece.values,
        decode,
        has_target=bool(piece.catalog.other_ids),
        whole=True,
    )


def _read_state(path: Path) -> "State":
    """Return the stream's state in a JSON file or in a trainer's checkpoint folder."""
    from shardmill.reader.state import STATE_FILE, find_state, parse_state

    if path.is_dir():
        path = path / STATE_FILE
    return parse_state(find_state(_read_json(path)))


def _read_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(
            f"can't read {path}: {error.strerror}. Give --state a state's file, or one of a run's checkpoint-N folders."
        ) from None
    except ValueError:
        raise UsageError(
            f"{path} is not JSON, and shardmill unpickles nothing. Write the state with "
            "json.dump(stream.state_dict(), file)."
        ) from None
