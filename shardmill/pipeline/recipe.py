"""A recipe: everything but the sources that decides what a shard holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pyarrow as pa

from shardmill.common.cache import Slot
from shardmill.format.columns import LOSS_MASK
from shardmill.format.manifest import StoredColumn, id_columns
from shardmill.options import CurateOptions, EncodeOptions, Job, ReadOptions, comma_separated
from shardmill.options.shape import ColumnRole, RecordShape, shape_of
from shardmill.pipeline.assets import Asset
from shardmill.pipeline.user_function import UserFunction
from shardmill.sources.columns import ColumnRequest, Pages, ReadRequest
from shardmill.sources.types import TypedColumn
from shardmill.tokenizer.resolve import TokenizerSpec


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A job's options, with all that planning has settled. It is sent to the workers with each shard.

    It starts with the options alone. `tasks/plan/prepare.py` fills in the other fields, in the order below.
    """

    read: ReadOptions
    encode: EncodeOptions
    curate: CurateOptions = field(default_factory=CurateOptions)
    parquet_encoding: str
    transform: UserFunction | None = None
    pages: Pages = Pages.UNFORESEEN
    tokenizer: TokenizerSpec | None = None
    tokenized: Mapping[str, bool] = field(default_factory=dict)
    """The token columns of sources that are tokenized already, and whether every source has each."""
    source_templates: tuple[str, ...] = ()
    """The hashes of the chat templates that lie behind those sources."""
    earlier_draws: Mapping[str, int] = field(default_factory=dict)
    """How often source datasets have been through --sample and --validation-fraction. See `draws.py`."""
    kept: tuple[TypedColumn, ...] = ()
    """The sources' columns that are stored."""
    assets: Mapping[Slot, Asset] = field(default_factory=dict)
    inputs: tuple[ColumnRequest, ...] = ()
    """The sources' columns that the stages need."""
    schema: tuple[StoredColumn, ...] = ()
    """The columns that the stages add, and then the kept ones."""
    lookup_columns: tuple[ColumnRequest, ...] = ()
    """The columns of URLs and of ids, which the sources may lack. Only a curated build reads them."""

    @classmethod
    def of(cls, job: Job) -> "Recipe":
        """Return the recipe that has a job's options, and nothing else yet."""
        by_option = {"auto": Pages.UNFORESEEN, "none": Pages.RAW}
        return cls(
            read=job.read,
            encode=job.encode,
            curate=job.curate,
            parquet_encoding=job.write.parquet_encoding,
            pages=by_option.get(job.curate.extract, Pages.AS_TEXT),
        )

    @property
    def shape(self) -> RecordShape:
        return shape_of(self.encode, self.read.text_column)

    @property
    def text_columns(self) -> dict[ColumnRole, ColumnRequest]:
        """The columns that hold a record's texts. Every record must have them."""
        shape = self.shape
        text_type = None if shape.is_chat else pa.string()
        return {role: ColumnRequest(name, role.flag, text_type, need="record") for role, name in shape.texts.items()}

    @property
    def shape_columns(self) -> dict[ColumnRole, ColumnRequest]:
        """The texts' columns, and all others that a conversation is made of."""
        extras = {
            role: ColumnRequest(name, role.flag, need="none" if role.is_optional else "file")
            for role, name in self.shape.extras.items()
        }
        return self.text_columns | extras

    @property
    def encodes_text(self) -> bool:
        """Whether the texts are tokenized. They aren't with --no-tokenize, or if the sources hold ids."""
        return not self.encode.no_tokenize and not self.tokenized

    @property
    def id_columns(self) -> list[str]:
        return id_columns(self.schema) if self.tokenizer else []

    @property
    def has_mask(self) -> bool:
        return self.shape.has_loss_mask or LOSS_MASK in self.tokenized

    @property
    def kept_names(self) -> list[str]:
        return [column.name for column in self.kept]

    @property
    def named_by_keep(self) -> list[str]:
        """The columns that --keep names. Unlike `kept`, these are known before any record is read."""
        return [item.partition(":")[0] for item in comma_separated(self.read.keep)]

    @property
    def keeps_all(self) -> bool:
        """Whether every column of the sources is stored."""
        return self.encode.no_tokenize and not self.read.keep

    @property
    def wanted(self) -> tuple[ColumnRequest, ...]:
        """Every column to read, once. Where one is both kept and an input, the input's request counts."""
        requests = {}
        for column in self.kept:
            read_as = None if column.json or column.tensor else column.type
            requests[column.name] = ColumnRequest(column.name, "--keep", read_as)
        requests.update((request.name, request) for request in self.inputs)
        if not self.keeps_all:
            for request in self.lookup_columns:
                requests.setdefault(request.name, request)
        return tuple(requests.values())

    @property
    def request(self) -> ReadRequest:
        """What the sources' readers are asked for."""
        first_text = next(iter(self.shape.texts.values()), self.read.text_column)
        hints = (first_text, *self.named_by_keep)
        if self.transform:  # It may use any column.
            return ReadRequest(self.read, wanted=None, header_hints=hints, pages=self.pages)
        return ReadRequest(self.read, wanted=self.wanted, closed=self.keeps_all, header_hints=hints, pages=self.pages)
