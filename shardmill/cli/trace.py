"""shardmill trace."""

import json
from pathlib import Path

import click

from shardmill.cli.options import storage_option, store_options
from shardmill.cli.rows import print_json, print_under
from shardmill.common.text import inert, listed
from shardmill.errors import UsageError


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
    from shardmill.format.manifest import read_manifest
    from shardmill.reader.dataset import dataset_of
    from shardmill.reader.io.catalog import catalog_of_version
    from shardmill.reader.state import STATE_FILE, find_state, parse_state
    from shardmill.reader.trace import trace as samples_of
    from shardmill.storage import Location

    state = parse_state(find_state(_read_json(state_file / STATE_FILE if state_file.is_dir() else state_file)))
    roots = [Location(url, store_options(storage)) for url in urls]
    manifests = zip(roots, map(read_manifest, roots), strict=True)
    splits = [catalog_of_version(root, manifest, split) for root, manifest in manifests for split in manifest.splits]
    step = state.step if step is None else step
    samples = samples_of(splits, state, step)
    datasets = {piece.catalog: dataset_of(piece.catalog) for sample in samples for piece in sample}
    for number, sample in enumerate(samples):
        described = []
        for piece in sample:
            decode = datasets[piece.catalog].decode if datasets[piece.catalog].vocab_size else None
            if as_json:
                origin = {"dataset": piece.catalog.root.url, "files": piece.files, "place": piece.place}
                described.append(origin | {"decoded": decode and decode(piece.values), "values": piece.values})
            else:
                origin_text = f"{inert(listed(piece.files, 5))}, {piece.place}"
                print_under(
                    f"step {step}, sample {number}, from {origin_text}",
                    piece.values,
                    decode,
                    has_target=bool(piece.catalog.other_ids),
                    whole=True,
                )
        if as_json and sample:
            print_json({"step": step, "sample": number, "documents": described})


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
