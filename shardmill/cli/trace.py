"""The command `shardmill trace`, which follows a row, or the samples of a training step, back to the raw files.

Its imports wait until they are needed, so that --help is quick.
"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from shardmill.cli.looking import open_dataset
from shardmill.cli.options import storage_option
from shardmill.cli.rows import print_json, print_under
from shardmill.common.text import inert
from shardmill.errors import UsageError

if TYPE_CHECKING:
    from shardmill.explore.version import Address, Version
    from shardmill.reader.state import State


@click.command()
@click.argument("urls", nargs=-1, required=True, metavar="URL...")
@click.option("--row", type=click.IntRange(0), metavar="N", help="The row to follow, from 0.")
@click.option("--split", metavar="NAME", help="The split of --row. Default: the training split.")
@click.option(
    "--state",
    "state_file",
    type=click.Path(exists=True, path_type=Path),
    metavar="FILE",
    help="A stream's state as JSON, or a checkpoint folder of shardmill's Trainer.",
)
@click.option(
    "--step", type=click.IntRange(0), metavar="N", help="The global batch, from 0. Default: the state's next."
)
@click.option("--json", "as_json", is_flag=True, help="Print the row or each sample as one line of JSON.")
@storage_option
def trace(
    urls: tuple[str, ...],
    row: int | None,
    split: str | None,
    state_file: Path | None,
    step: int | None,
    as_json: bool,
    storage: tuple[str, ...],
) -> None:
    """Print one row, or the samples of one training step, with the way of each from its raw file.

    For a step of a mix, name each dataset, in any order.
    """
    if row is not None and len(urls) == 1 and state_file is None and step is None:
        _trace_row(open_dataset(urls[0], storage), split, row, as_json)
    elif state_file and row is None and split is None:
        state = _read_state(state_file)
        _trace_step([open_dataset(url, storage) for url in urls], state, state.step if step is None else step, as_json)
    else:
        raise UsageError("give either one dataset with --row and any --split, or --state with any --step.")


def _trace_row(version: "Version", split: str | None, row: int, as_json: bool) -> None:
    from shardmill.explore.texts import documents_in_row
    from shardmill.explore.version import Address

    split = version.choose_split(split)
    values = documents_in_row(version.row(split, row), is_packed=bool(version.manifest.pack))
    documents = [(version, Address(split, row, number), one) for number, one in enumerate(values)]
    _Printer(as_json).print({"split": split, "row": row}, f"row {row} of {split}", documents)


def _trace_step(versions: list["Version"], state: "State", step: int, as_json: bool) -> None:
    from shardmill.explore.version import Address, Version
    from shardmill.reader.trace import trace as samples_of_step

    # A state knows its data only by content, so any split of any version may be the one.
    catalogs = [version.catalog(split) for version in versions for split in version.manifest.splits]
    samples = samples_of_step(catalogs, state, step)
    used = {piece.catalog for pieces in samples for piece in pieces}
    version_of = {catalog: Version(catalog.root, catalog.manifest) for catalog in used if catalog.manifest}
    printer = _Printer(as_json)
    for number, pieces in enumerate(samples):
        documents = [
            (version_of[piece.catalog], Address(piece.catalog.split, piece.row_in_split, piece.document), piece.values)
            for piece in pieces
        ]
        if documents:  # Otherwise this sample only fills up an epoch's last batch.
            printer.print({"step": step, "sample": number}, f"step {step}, sample {number}", documents)


class _Printer:
    """Prints rows or samples. It opens each dataset and tokenizer once."""

    def __init__(self, as_json: bool) -> None:
        from shardmill.explore.upstream import Upstreams

        self._as_json = as_json
        self._upstreams = Upstreams()

    def print(
        self, fields: dict[str, Any], name: str, documents: list[tuple["Version", "Address", dict[str, Any]]]
    ) -> None:
        described = []
        for version, address, values in documents:
            trail = self._upstreams.trail(version, address)
            decode = version.dataset(address.split).decode if version.manifest.tokenizer else None
            if self._as_json:
                decoded = decode(values) if decode else None
                described.append({"dataset": version.root.url, **trail.as_json(), "decoded": decoded, "values": values})
                continue
            heading = inert(f"{name}, from {trail.origin.file}, {trail.origin.position}")
            print_under(heading, values, decode, has_target="target_column" in version.manifest.recipe, whole=True)
            for step in trail.steps[1:]:
                click.echo(inert(f"  through row {step.address.row} of {step.address.split} in {step.version}"))
            if trail.problem:
                click.echo(inert(f"  It can't be followed further: {trail.problem}."))
        if self._as_json:
            print_json(fields | {"documents": described})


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
