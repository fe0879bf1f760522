"""What a stage is, and what it is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from shardmill.dedup.matchers import Matcher
from shardmill.format.manifest import StoredColumn
from shardmill.options.budget import Budget
from shardmill.pipeline.ledger import Account, Ledger
from shardmill.pipeline.recipe import Recipe
from shardmill.records.batch import Batches, Records
from shardmill.sources.columns import ColumnRequest
from shardmill.sources.read import FileRange

__all__ = ["Account", "Batches", "Context", "Stage"]


@dataclass(frozen=True, kw_only=True)
class Context:
    """One run of the stages. Only `ranges`, `token_limit` and `matcher` decide the rows."""

    ranges: Iterable[FileRange]
    source_options: dict[str, Any]
    budget: Budget
    ledger: Ledger
    read_tokenizer: Callable[[], bytes]
    read_eval_index: Callable[[], bytes] = bytes
    matcher: Matcher | None = None  # with --dedup
    write: Callable[[pa.RecordBatch, Records], None]  # takes rows, and the records that they hold
    token_limit: int | None = None
    on_progress: Callable[[], None] = lambda: None
    only_curation: bool = False  # whether to leave out the stages after that, as a scan does
    sampling: bool = False  # whether the caller takes only the first rows
    fast: bool = False  # Use a faster engine, if there is one. Loading it takes longer than it saves on a sample.


class Stage(ABC):
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def applies(self) -> bool:
        return True

    def needs(self) -> list[ColumnRequest]:
        """Source columns to find in `Records.inputs`."""
        return []

    def adds(self) -> list[StoredColumn]:
        return []

    def key(self) -> dict[str, Any]:
        """What decides its output beside the options, such as the content of a file that one names."""
        return {}

    def memory(self) -> int:
        """The bytes that it holds however small the batches are."""
        return 0

    @abstractmethod
    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        """A generator. It tells `account` of every record that it adds or doesn't pass on."""
