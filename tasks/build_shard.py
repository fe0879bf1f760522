"""Build one shard: stream its rows to the output under a fresh attempt id, then commit its receipt."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from shardmill.encode.encoder import EnginesDiffer
from shardmill.errors import PassingError, ShardmillError, SourceError, StorageError
from shardmill.format import layout
from shardmill.format.index import read_checked
from shardmill.format.receipt import DataFile, Receipt, Reject, StoredFile
from shardmill.format.writer import Sink, SplitWriter
from shardmill.sources.listing import SourceFile
from shardmill.storage import Location
from shardmill.tasks.pipeline import Pipeline, open_encoder
from shardmill.tasks.receipts import commit_receipt, whole_receipt
from shardmill.tasks.recipe import Recipe
from shardmill.tasks.shards import Shard
from shardmill.tasks.verify import check_file
from shardmill.threads import map_ahead

Progress = Callable[[int, int], None]
"""Takes the source bytes and the tokens done so far. It may raise, to stop the shard."""


@dataclass(frozen=True)
class Assignment:
    """What a worker is sent."""

    shard: Shard
    recipe: Recipe
    output: Location
    source_options: dict[str, Any]
    memory: int
    repair: bool = False
    shrink: int = 1


@dataclass
class Outcome:
    receipt: Receipt
    reused: bool = False
    engine: str | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    peak_memory: int = 0


def build_shard(assignment: Assignment, progress: Progress = lambda *_: None) -> Outcome:
    root, shard = assignment.output, assignment.shard
    is_sound = (lambda file: check_file(root, file) is None) if assignment.repair else None
    if existing := whole_receipt(root, shard.key, is_sound):
        return Outcome(existing, reused=True)
    if assignment.repair:
        (root / layout.receipt_path(shard.key)).delete()
    try:
        outcome = _attempt(assignment, progress, fast=True)
    except EnginesDiffer as difference:
        outcome = _attempt(assignment, progress, fast=False)
        outcome.warnings.append(f"Slow path: {shard.label} was redone with tokenizers, since {difference}.")
    # From here on a failure leaves the files alone: the receipt may have got through, and be in use.
    ours, outcome.receipt = outcome.receipt, commit_receipt(root, outcome.receipt)
    if outcome.receipt.attempt != ours.attempt:
        _remove(root, ours.stored)
    return outcome


def _attempt(assignment: Assignment, progress: Progress, *, fast: bool) -> Outcome:
    recipe, root, shard, memory = assignment.recipe, assignment.output, assignment.shard, assignment.memory

    def read_definition() -> bytes:
        assert recipe.encoding is not None
        return read_checked(root, recipe.encoding.tokenizer.definition)

    files = _AttemptFiles(root, shard.key, recipe)
    with open_encoder(recipe, read_definition, memory, fast=fast, shrink=assignment.shrink) as encoder:
        pipeline = Pipeline(recipe, encoder, shard.split, assignment.source_options, memory, bulk=True)
        pipeline.on_batch = lambda: progress(pipeline.bytes_done, pipeline.counts.tokens)
        try:
            for item in pipeline.run(shard.pieces):
                with pipeline.timing("write"):
                    if isinstance(item, Reject):
                        files.reject(item)
                    else:
                        files.writer(item.split).write(item.batch)
            with pipeline.timing("write"):
                data, rejects = files.commit()
            _check_unchanged(assignment)
        except BaseException as error:
            files.discard()
            if isinstance(error, ShardmillError):  # a file that changed under us looks corrupt or cut off
                with suppress(PassingError):
                    _check_unchanged(assignment)
            raise
    receipt = Receipt(shard.key, files.attempt, shard.sources, data, rejects, pipeline.counts, pipeline.lengths)
    return Outcome(receipt, engine=encoder.engine_name if encoder else None, seconds=dict(pipeline.seconds))


def _check_unchanged(assignment: Assignment) -> None:
    def changed(file: SourceFile) -> bool:
        entry = Location(file.url, assignment.source_options).stat()
        return entry is None or (entry.size, entry.identity) != (file.size, file.identity)

    files = [piece.file for piece in assignment.shard.pieces]
    cause = "changed, or went missing, after it was listed. Run the build again once it is at rest."
    if causes := {file.url: cause for file, bad in zip(files, map_ahead(changed, files), strict=True) if bad}:
        raise SourceError(causes)


def _remove(root: Location, files: list[StoredFile]) -> None:
    with suppress(StorageError):  # gc takes whatever is left
        for file in files:
            (root / file.path).delete()


class _AttemptFiles:
    def __init__(self, root: Location, key: str, recipe: Recipe) -> None:
        self.attempt = secrets.token_hex(6)
        self._root, self._key, self._recipe = root, key, recipe
        self._writers: dict[str, SplitWriter] = {}
        self._rejects: Sink | None = None
        self._stored_rejects: StoredFile | None = None

    def writer(self, split: str) -> SplitWriter:
        if split not in self._writers:
            name = partial(layout.data_path, split, self._key, self.attempt)
            tokenized, encoding = self._recipe.encoding is not None, self._recipe.parquet_encoding
            self._writers[split] = SplitWriter(self._root, split, name, tokenized=tokenized, encoding=encoding)
        return self._writers[split]

    def reject(self, reject: Reject) -> None:
        self._rejects = self._rejects or Sink(self._root, layout.rejects_path(self._key, self.attempt))
        self._rejects.write(msgspec.json.encode(reject) + b"\n")

    def commit(self) -> tuple[list[DataFile], StoredFile | None]:
        for writer in self._writers.values():
            writer.commit()
        self._stored_rejects = self._rejects.commit() if self._rejects else None
        return self._data(), self._stored_rejects

    def discard(self) -> None:
        for writer in self._writers.values():
            writer.discard()
        if self._rejects:
            self._rejects.discard()
        _remove(self._root, [*self._data(), *([self._stored_rejects] if self._stored_rejects else [])])

    def _data(self) -> list[DataFile]:
        return [file for split in sorted(self._writers) for file in self._writers[split].files]
