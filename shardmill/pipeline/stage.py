"""What a stage is, and what it is given. docs/architecture.md shows how to add one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa

from shardmill.common.cache import Slot, worker_cache
from shardmill.dedup.matchers import Matcher
from shardmill.format.manifest import StoredColumn
from shardmill.format.receipt import StoredFile
from shardmill.options.budget import Budget
from shardmill.pipeline.assets import Asset, CallUserCode, NewAsset, Planning
from shardmill.pipeline.drop_log import DropLog
from shardmill.pipeline.ledger import Account, Ledger
from shardmill.pipeline.recipe import Recipe
from shardmill.records.batch import Batches, Records
from shardmill.sources.columns import ColumnRequest
from shardmill.sources.read import FileRange

__all__ = ["Account", "Batches", "Context", "Stage", "StreamingStage"]

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Context:
    """What the stages are given for one run. Only `ranges`, `matcher` and `token_limit` decide the rows."""

    ranges: Iterable[FileRange]
    source_options: dict[str, Any]
    budget: Budget
    ledger: Ledger
    read_asset: Callable[[StoredFile], bytes]
    """This returns the content of an asset, or of one of the tokenizer's files."""
    fetch_asset: Callable[[StoredFile], Path]
    """This returns a local file with the content of an asset."""
    write: Callable[[pa.RecordBatch, Records], None]
    """This takes the rows to store, and the records that they hold."""
    drop_log: DropLog = field(default_factory=DropLog)
    """This is told what becomes of each document in curation."""
    matcher: Matcher | None = None
    """With --dedup, this knows which documents are duplicates."""
    token_limit: int | None = None
    """The shard's share of --max-tokens."""
    may_have_held_out: bool = False
    """Whether held-out records may follow training ones, as in an archive. If so, reading goes on past the limit."""
    on_progress: Callable[[], None] = lambda: None
    call_user_code: CallUserCode = lambda work, title: work()
    """This runs a user's function on a batch. A worker, which can itself be stopped, does so in its own process."""
    sampling: bool = False
    """Whether the caller takes only the first rows."""
    fast: bool = False
    """Whether to use a faster engine to tokenize. Loading it takes longer than it saves on a sample."""


class Stage:
    """One step on a record's way. A subclass overrides the methods that concern it.

    These methods tell planning about the stage. The work itself is in `StreamingStage.run` or `CurationStage.judge`.
    A stage's rows must not depend on where batches end.
    """

    uses_compiler = False
    """Whether it loads numba, which is in an extra and takes memory."""
    packages: tuple[str, ...] = ()
    """The packages whose version can change its output. Every worker must have the versions that the flow has."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    @classmethod
    def for_recipe(cls, recipe: Recipe) -> Sequence["Stage"]:
        """Return the stages of this class that a recipe calls for. Most classes give one or none."""
        stage = cls(recipe)
        return [stage] if stage.applies() else []

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def applies(self) -> bool:
        """Return whether the recipe calls for this stage."""
        return True

    def check_options(self) -> None:
        """Raise a UsageError for a wrong option. This is called before any source is listed."""

    def check_columns(self) -> None:
        """Raise a UsageError if the stage can't work with the kept columns, which are known by now."""

    def needs(self) -> list[ColumnRequest]:
        """Return the sources' columns that the stage will look for in `Records.inputs`."""
        return []

    def adds(self) -> list[StoredColumn]:
        """Return the columns that the stage adds to the dataset."""
        return []

    def make_assets(self, planning: Planning) -> dict[str, NewAsset]:
        """Return the files that the stage needs on the workers, under names of its choice."""
        return {}

    def key(self) -> dict[str, Any]:
        """Return whatever decides the stage's output beside its options and assets. It goes into the shards' keys."""
        return {}

    def memory(self) -> int:
        """Return the bytes that the stage holds beside its assets, however small the batches are."""
        return 0

    def redact(self, text: str) -> str:
        """Return what may be stored of a record that is dropped or rejected, by this stage or any other."""
        return text

    def asset(self, name: str) -> Asset:
        """Return one of the stage's *assets*: the file that `make_assets` gave under this name."""
        return self.recipe.assets[Slot(self.name, name)]

    def load_asset(self, name: str, parse: Callable[[bytes], T], context: Context) -> T:
        """Return what `parse` makes of an asset's content. A worker does that once, and its threads share the value."""
        file = self.asset(name).file
        return worker_cache.shared(Slot(self.name, name), file.sha256, lambda: parse(context.read_asset(file)))


class StreamingStage(Stage, ABC):
    """A stage that takes batches of records and gives batches of records."""

    @abstractmethod
    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        """Yield the stage's output, and tell `account` of every record that is added or not passed on."""
