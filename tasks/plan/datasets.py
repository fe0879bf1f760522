"""What a job takes over from the shardmill datasets among its sources: their tokenizer, columns and packing."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.common.text import listed
from shardmill.errors import UsageError
from shardmill.format.chat_templates import check_same_templates, templates_behind
from shardmill.format.columns import DOC_LENGTHS, INPUT_IDS, LOSS_MASK, LOSS_MASKS
from shardmill.format.index import read_receipts
from shardmill.format.manifest import Manifest, TokenizerInfo, id_columns
from shardmill.format.paths import inside
from shardmill.format.tokenizer_files import as_used_by, read_files
from shardmill.options import EITHER_TOKENIZER_OR_NONE, Job
from shardmill.options.curate import is_curated
from shardmill.options.encode import counts_tokens
from shardmill.options.shape import shape_of
from shardmill.sources.listing import Listing
from shardmill.sources.types import TypedColumn, plain_type
from shardmill.storage import Location
from shardmill.tasks.plan.job_tokenizer import JobTokenizer
from shardmill.tokenizer.resolve import TokenizerSpec

_TOKEN_COLUMNS = (INPUT_IDS, LOSS_MASK, DOC_LENGTHS)


@dataclass(frozen=True, kw_only=True)
class Inherited:
    """What the source datasets settle. If no source is a dataset, that is nothing."""

    job: Job  # with the options that they settle
    columns: dict[str, TypedColumn]  # those whose Parquet type doesn't say it all: tensors and JSON
    # These three are set if the job takes the datasets' ids.
    tokenizer: JobTokenizer | None = None
    token_columns: dict[str, bool] = field(default_factory=dict)  # whether every dataset has each
    chat_templates: tuple[str, ...] = ()  # the hashes of those that rendered their rows


class _Dataset(NamedTuple):
    root: Location
    manifest: Manifest

    @property
    def column_names(self) -> list[str]:
        return [column.name for column in self.manifest.schema]

    @property
    def tokenizer(self) -> TokenizerInfo:
        assert self.manifest.tokenizer
        return self.manifest.tokenizer


def inherit(job: Job, listing: Listing, own_tokenizer: TokenizerSpec | None) -> Inherited:
    datasets = [_Dataset(layout.root, layout.manifest) for layout in listing.datasets if layout.manifest]
    roots = tuple(f"{dataset.root.url}/" for dataset in datasets)
    plain_files = [file.url for file in listing.files if not file.url.startswith(roots)]
    columns = {} if plain_files else _tensor_and_json_columns(datasets)

    tokenized = [dataset for dataset in datasets if dataset.manifest.tokenizer]
    if tokenized and not (own_tokenizer and _asks_for_text(job, own_tokenizer, tokenized)):
        untokenized = plain_files + [dataset.root.url for dataset in datasets if not dataset.manifest.tokenizer]
        _check_ids_can_be_taken(job, tokenized, untokenized)
        tokenizer = _common_tokenizer(tokenized, own_tokenizer)
        if not job.write.allow_mixed_templates:
            manifests = {f"version {manifest.version} of {root}": manifest for root, manifest in tokenized}
            check_same_templates(manifests, remedy="To merge them as they are, pass --allow-mixed-templates.")
        return Inherited(
            job=_with_packing_and_columns(job, listing, tokenized),
            columns=columns,
            tokenizer=tokenizer,
            token_columns=_token_columns(job, tokenized),
            chat_templates=tuple(templates_behind(dataset.manifest for dataset in tokenized)),
        )

    if not own_tokenizer and not job.encode.no_tokenize:
        # Datasets with no tokens stay so. With any other source, the user must say whether it is to be tokenized.
        if plain_files or _seems_meant_to_tokenize(job):
            raise UsageError(EITHER_TOKENIZER_OR_NONE)
        job = _with_options(job, encode={"no_tokenize": True})
    return Inherited(job=job, columns=columns)


def stored_columns(root: Location, manifest: Manifest) -> dict[str, TypedColumn]:
    """Return the columns of a version by name, with the Arrow types that its first file has."""
    file = next(file for receipt in read_receipts(root, manifest) for file in receipt.files)
    footer = inside(root, file.path).read_range(file.size - file.footer_size, file.size)
    arrow_types = pq.read_schema(pa.BufferReader(footer)).types
    return {
        column.name: TypedColumn(
            name=column.name,
            type=arrow_type if column.tensor else plain_type(arrow_type),
            tensor=column.tensor,
            json=column.type == "json",
            source=f"version {manifest.version} of {root}",
        )
        for column, arrow_type in zip(manifest.schema, arrow_types, strict=True)
    }


def _tensor_and_json_columns(datasets: list[_Dataset]) -> dict[str, TypedColumn]:
    found: dict[str, TypedColumn] = {}
    for root, manifest in datasets:
        if any(column.tensor or column.type == "json" for column in manifest.schema):
            columns = stored_columns(root, manifest)
            found |= {name: column for name, column in columns.items() if column.tensor or column.json}
    return found


def _seems_meant_to_tokenize(job: Job) -> bool:
    names_a_shape = not shape_of(job.encode).is_single_text
    return counts_tokens(job.encode) or (names_a_shape and not is_curated(job.curate))


def _asks_for_text(job: Job, own_tokenizer: TokenizerSpec, datasets: list[_Dataset]) -> bool:
    """Return whether to tokenize these datasets anew. That needs them to have kept their text."""
    vocabulary = own_tokenizer.info.vocabulary_hash
    has_other_tokenizer = any(dataset.tokenizer.vocabulary_hash != vocabulary for dataset in datasets)
    names_columns = shape_of(job.encode).has_loss_mask or "text_column" in job.read.model_dump(exclude_defaults=True)
    text_column = job.encode.messages_column or job.encode.prompt_column or job.read.text_column
    have_text = all(text_column in dataset.column_names for dataset in datasets)
    return (has_other_tokenizer or names_columns) and have_text


def _check_ids_can_be_taken(job: Job, datasets: list[_Dataset], untokenized: list[str]) -> None:
    if untokenized:
        raise UsageError(
            f"{datasets[0].root} is tokenized, and {listed(untokenized, 3)} is not. Build a dataset of that first, and "
            "then name both datasets as sources."
        )
    for root, manifest in datasets:
        if id_columns(manifest.schema) != [INPUT_IDS] or "pair_column" in manifest.recipe:
            raise UsageError(
                f"{root} has two texts in a row, so it can't be a source. Name the files that it came from."
            )
    options = job.encode
    says_how_to_tokenize = (
        not shape_of(options).is_single_text
        or options.stride is not None
        or options.eos != "auto"
        or options.parse_special_tokens
    )
    if says_how_to_tokenize:
        raise UsageError(f"{datasets[0].root} is tokenized already. Leave out the options that say how to tokenize.")


def _common_tokenizer(datasets: list[_Dataset], own_tokenizer: TokenizerSpec | None) -> JobTokenizer:
    # The files of a dataset with conversations have their chat template.
    first = max(datasets, key=lambda dataset: bool(templates_behind([dataset.manifest])))
    tokenizers = {dataset.root.url: dataset.tokenizer for dataset in datasets}
    if own_tokenizer:
        tokenizers["--tokenizer"] = own_tokenizer.info
    for owner, tokenizer in tokenizers.items():
        if tokenizer.vocabulary_hash != first.tokenizer.vocabulary_hash:
            raise UsageError(
                f"{first.root.url} has the tokenizer {first.tokenizer.name}, and {owner} has another, "
                f"{tokenizer.name}. Ids can't be converted: build from the original text, with one tokenizer."
            )
    # Truncation keeps a document's closing tokens, which it can only if all documents have the same.
    wrappings = {_wrapping_of(dataset.manifest) for dataset in datasets}
    prefix, suffix = wrappings.pop() if len(wrappings) == 1 else ((), ())
    spec = TokenizerSpec(
        info=first.tokenizer, parse_special=False, prefix=prefix, suffix=suffix, chat=None, why_slow=None
    )
    files = read_files(first.root, first.tokenizer)
    used = as_used_by(first.manifest, files)
    # The new manifest won't have the template, so the files must, even if an earlier version's didn't.
    return JobTokenizer(spec, given=used if templates_behind([first.manifest]) else files, used=used)


def _wrapping_of(manifest: Manifest) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the ids that stand before and after each of a dataset's documents."""
    if "chat_template" in manifest.recipe:
        return (), ()
    return tuple(manifest.recipe["prefix"]), tuple(manifest.recipe["suffix"])


def _count_columns(datasets: list[_Dataset]) -> Counter[str]:
    """Return how many of the datasets have each column, in the order of the columns."""
    return Counter(name for dataset in datasets for name in dataset.column_names)


def _token_columns(job: Job, datasets: list[_Dataset]) -> dict[str, bool]:
    counts = _count_columns(datasets)
    if job.read.transform:  # It is given single documents.
        counts.pop(DOC_LENGTHS, None)
    return {name: counts[name] == len(datasets) for name in _TOKEN_COLUMNS if name in counts}


def _with_packing_and_columns(job: Job, listing: Listing, datasets: list[_Dataset]) -> Job:
    """Return the job with the datasets' --pack, or else their kept columns, unless it has its own."""
    pack = job.encode.pack
    their_packs = {dataset.manifest.pack for dataset in datasets}
    if not pack and len(their_packs) == 1 and not job.read.keep and not job.read.tensor:
        pack = their_packs.pop()

    counts = _count_columns(datasets)
    their_columns = [name for name in counts if name not in _TOKEN_COLUMNS]
    keep = job.read.keep
    if pack and (masks := [name for name in their_columns if name in LOSS_MASKS]):
        raise UsageError(
            f"packed rows have no place for {listed(masks)}, so all of their tokens would be trained on. Leave out "
            "--pack, or build from the original records, with the flags of their shape."
        )
    if pack and their_columns:
        listing.notes.append(f"Packed rows have no place for the columns {listed(their_columns)}.")
    if not pack and not keep:
        keep = [name for name in their_columns if counts[name] == len(datasets)]
        if unshared := [name for name in their_columns if name not in keep]:
            remedy = f"--keep {','.join(keep) or ','} to keep only what all have"
            raise UsageError(f"only some of these datasets have {listed(unshared)}. Pass {remedy}, or --pack N.")
    return _with_options(job, encode={"no_tokenize": False, "pack": pack}, read={"keep": keep})


def _with_options(job: Job, **changes_by_group: dict[str, Any]) -> Job:
    """Return the job with some options changed. Each group is checked again."""
    groups = {}
    for name, changes in changes_by_group.items():
        group = getattr(job, name)
        groups[name] = group.model_validate(dict(group) | changes)
    return job.model_copy(update=groups)
