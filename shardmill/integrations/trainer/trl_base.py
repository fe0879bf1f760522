"""What `SFTTrainer` and `DPOTrainer` share. The build has already done the templating and masking that TRL would do."""

from typing import Any, ClassVar

import datasets

from shardmill.errors import UsageError
from shardmill.integrations.trainer.base import StreamingTrainer
from shardmill.integrations.trainer.inputs import Width
from shardmill.reader.io.catalog import Catalog

_TRL_MAX_LENGTH = 1024  # This default is no wish of the user's, so no row is cut to it.


class StreamingTrlTrainer(StreamingTrainer):
    """A base for TRL's trainers, which look at a dataset's first record and then tokenize all of it."""

    # They are given this in place of a stream.
    _STAND_IN: ClassVar[Any] = datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})

    def _arguments_for_base_class(self, arguments: dict[str, Any], streamed: dict[str, Any]) -> dict[str, Any]:
        return arguments | dict.fromkeys(streamed, self._STAND_IN)

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if dataset is self._STAND_IN:
            return dataset
        return super()._prepare_dataset(dataset, *args, **kwargs)

    def _width(self) -> Width:
        """Return what `max_length` and `pad_to_multiple_of` ask of a batch."""
        most = None if self.args.max_length == _TRL_MAX_LENGTH else self.args.max_length
        if most and self.args.truncation_mode != "keep_start":
            raise UsageError("a build keeps the start of a long record. Leave out truncation_mode.")
        return Width(most=most, multiple=self.args.pad_to_multiple_of)

    def _check_max_length(self, catalogs: list[Catalog], longest_row: int) -> None:
        """Raise if `max_length` is known to be less than what the datasets were built for."""
        most = self._width().most
        if most and longest_row > most:
            raise UsageError(
                f"max_length is {most}, and {catalogs[0].root} has longer rows, which the trainer doesn't cut. "
                f"Build it with --max-length {most}, or set max_length=None."
            )


def longest_record_at_least(catalogs: list[Catalog]) -> int:
    """Return a lower bound on the longest record's tokens. A manifest counts lengths only by powers of two."""
    buckets = max(len(catalog.manifest.lengths) if catalog.manifest else 0 for catalog in catalogs)
    return 1 << (buckets - 1) if buckets else 0
