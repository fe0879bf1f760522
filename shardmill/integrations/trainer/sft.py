"""TRL's SFTTrainer. What it would do to a dataset, the build has done."""

import copy
from typing import Any

import datasets
import trl

from shardmill.errors import UsageError
from shardmill.format.columns import LOSS_MASK
from shardmill.integrations.trainer.base import Streaming
from shardmill.integrations.trainer.loaders import TrainLoader

_STAND_IN = datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})


class SFTTrainer(Streaming, trl.SFTTrainer):  # type: ignore[misc]
    """`trl.SFTTrainer`, whose datasets may also be a URL, a Dataset, a Mix or a StreamDataset.

    With `seq_len`, documents are joined and cut into sequences of that length.
    """

    def _for_base_class(self, given: dict[str, Any], sources: dict[str, Any]) -> dict[str, Any]:
        args = given.get("args")
        self._wants_mask = any(getattr(args, name, False) for name in ("assistant_only_loss", "completion_only_loss"))
        if sources and given.get("formatting_func"):
            raise UsageError("formatting_func works on text, and this dataset has tokens. Make it a --transform.")
        if "train_dataset" in sources and getattr(args, "assistant_only_loss", False):
            given = given | {"args": copy.copy(args)}
            given["args"].assistant_only_loss = False  # TRL would look for conversations
        return given | dict.fromkeys(sources, _STAND_IN)

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        return dataset if dataset is _STAND_IN else super()._prepare_dataset(dataset, *args, **kwargs)

    def _check_options(self, loader: TrainLoader) -> None:
        catalogs, seq_len = loader.inputs.catalogs, loader.seq_len
        root, length, most = catalogs[0].root, catalogs[0].pack or seq_len, self.args.max_length
        if self._wants_mask and not any(LOSS_MASK in catalog.columns for catalog in catalogs):
            raise UsageError(
                f"{root} has no loss mask, so all of it would be trained on. Build it with --messages-column, or with "
                "--prompt-column and --completion-column."
            )
        if self.args.packing and not length:
            raise UsageError(f"packing is done by the build, and {root} isn't packed. Build it with --pack {most}.")
        # A manifest knows the longest document only to a power of two.
        length = length or max(1 << len(c.manifest.lengths) >> 1 if c.manifest else 0 for c in catalogs)
        if most not in (None, trl.SFTConfig.max_length) and length > most:
            raise UsageError(
                f"max_length is {most}, and {root} has longer rows, which the trainer doesn't cut. "
                f"Build it with --max-length {most}, or set max_length=None."
            )
