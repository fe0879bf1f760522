"""`SFTTrainer`, for TRL. The build has already done the templating, masking and packing that TRL would do."""

import copy
from typing import Any

import datasets
import trl

from shardmill.errors import UsageError
from shardmill.format.columns import LOSS_MASK
from shardmill.integrations.trainer.base import StreamingTrainer
from shardmill.integrations.trainer.train_loader import TrainLoader
from shardmill.reader.io.catalog import Catalog

# TRL looks at the first record of a dataset, and is given this one in place of a stream.
_STAND_IN = datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})
_LOSS_MASK_OPTIONS = ("assistant_only_loss", "completion_only_loss")


class SFTTrainer(StreamingTrainer, trl.SFTTrainer):  # type: ignore[misc]
    """`trl.SFTTrainer`, whose datasets may also be a URL, a Dataset, a Mix or a StreamDataset.

    With `seq_len`, documents are joined and cut into sequences of that length.
    """

    def _arguments_for_base_class(self, arguments: dict[str, Any], streamed: dict[str, Any]) -> dict[str, Any]:
        config: Any = arguments.get("args")
        self._needs_loss_mask = any(getattr(config, name, False) for name in _LOSS_MASK_OPTIONS)
        if streamed and arguments.get("formatting_func"):
            raise UsageError("formatting_func works on text, and this dataset has tokens. Make it a --transform.")
        arguments = arguments | dict.fromkeys(streamed, _STAND_IN)
        if "train_dataset" in streamed and getattr(config, "assistant_only_loss", False):
            config = copy.copy(config)
            config.assistant_only_loss = False  # TRL would look for conversations in the stand-in.
            arguments["args"] = config
        return arguments

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if dataset is _STAND_IN:
            return dataset
        return super()._prepare_dataset(dataset, *args, **kwargs)

    def _check_options(self, loader: TrainLoader) -> None:
        catalogs = loader.inputs.catalogs
        root = catalogs[0].root
        max_length = self.args.max_length
        if self._needs_loss_mask and not any(LOSS_MASK in catalog.columns for catalog in catalogs):
            raise UsageError(
                f"{root} has no loss mask, so all of it would be trained on. Build it with --messages-column, or with "
                "--prompt-column and --completion-column."
            )
        fixed_length = catalogs[0].pack or loader.seq_len
        if self.args.packing and not fixed_length:
            raise UsageError(
                f"packing is done by the build, and {root} isn't packed. Build it with --pack {max_length}."
            )
        if max_length in (None, trl.SFTConfig.max_length):  # The user has asked for no limit.
            return
        longest_row = fixed_length or max(_longest_document_at_least(catalog) for catalog in catalogs)
        if longest_row > max_length:
            raise UsageError(
                f"max_length is {max_length}, and {root} has longer rows, which the trainer doesn't cut. "
                f"Build it with --max-length {max_length}, or set max_length=None."
            )


def _longest_document_at_least(catalog: Catalog) -> int:
    """Return a lower bound on the longest document's tokens. A manifest counts lengths only by powers of two."""
    if not catalog.manifest or not catalog.manifest.lengths:
        return 0
    return 1 << (len(catalog.manifest.lengths) - 1)
