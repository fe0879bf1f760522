"""What both trainers add to their base class. Any other kind of dataset goes to that class untouched."""

import inspect
import json
from pathlib import Path
from typing import Any

import transformers
from accelerate.utils import gather_object
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from shardmill.errors import UsageError
from shardmill.format.columns import ATTENTION_MASK, INPUT_IDS, POSITION_IDS
from shardmill.integrations.torch import StreamDataset
from shardmill.integrations.trainer.boundaries import Layout, choose_layout
from shardmill.integrations.trainer.inputs import Inputs, check_tokenizer
from shardmill.integrations.trainer.loaders import SOURCES, EvalLoader, TrainLoader
from shardmill.reader.io.catalog import Catalog
from shardmill.reader.state import STATE_FILE
from shardmill.reader.stream import Stream


def is_ours(source: Any) -> bool:
    sources = source.values() if isinstance(source, dict) else [source]
    if any(isinstance(one, Stream) for one in sources):
        raise UsageError("a trainer takes no Stream. Pass the URL, or a shardmill.torch.StreamDataset in its place.")
    return any(isinstance(one, SOURCES) for one in sources)


class Streaming(transformers.Trainer):  # type: ignore[misc]
    train_dataset: Any
    eval_dataset: Any

    def __init__(self, *args: Any, seq_len: int | None = None, **kwargs: Any) -> None:
        given = dict(inspect.signature(super().__init__).bind(*args, **kwargs).arguments)
        sources = {name: given[name] for name in ("train_dataset", "eval_dataset") if is_ours(given.get(name))}
        self._seq_len, self._own_collator = seq_len, given.get("data_collator")
        self._train_source: Any = None
        self._train_loader: TrainLoader | None = None
        self._eval_loaders: dict[Any, EvalLoader] = {}  # kept, so that a run evaluates on one version throughout
        self._evaluating: EvalLoader | None = None
        self._checkpoint: Path | None = None
        self._layout: Layout | None = None
        super().__init__(**self._for_base_class(given, sources))
        for name, source in sources.items():
            setattr(self, name, source)
        if "train_dataset" in sources:  # so that a mistake shows now
            self.get_train_dataloader()
        evaluated = sources.get("eval_dataset", {})
        for source in filter(is_ours, evaluated.values() if isinstance(evaluated, dict) else [evaluated]):
            self._eval_loader(source)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        self._checkpoint = Path(folder) if folder and not self.args.ignore_data_skip else None
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._checkpoint = None
            if self._train_loader:
                self._train_loader.close()

    def get_train_dataloader(self) -> Any:
        if not (self._train_loader and self.train_dataset is self._train_loader.stream):
            self._train_source, self._train_loader = self.train_dataset, None
        if not is_ours(self._train_source):
            return super().get_train_dataloader()
        loader = TrainLoader(self._train_source, self.args, self._train_batch_size, self._seq_len, self._inputs)
        self._check_options(loader)
        earlier = self._train_loader
        placed = earlier.stream if earlier and not earlier.was_read else self._train_source
        loader.start_at(placed.state_dict() if isinstance(placed, StreamDataset) else None, self._saved_state())
        self._train_loader, self.train_dataset = loader, loader.stream
        return loader

    def get_resumed_dataloader(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataloader, TrainLoader):
            return dataloader
        return super().get_resumed_dataloader(dataloader, *args, **kwargs)

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not is_ours(eval_dataset) or self._is_name(eval_dataset):
            return super().evaluate(eval_dataset, *args, **kwargs)
        usual, self.eval_dataset = self.eval_dataset, eval_dataset  # as an argument, TRL would try to tokenize it
        try:
            return super().evaluate(None, *args, **kwargs)
        finally:
            self.eval_dataset = usual

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        source = self.eval_dataset[eval_dataset] if self._is_name(eval_dataset) else eval_dataset
        source = self.eval_dataset if source is None else source
        return self._eval_loader(source) if is_ours(source) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._eval_loader(test_dataset) if is_ours(test_dataset) else super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """The loss is the mean over all trained tokens, so that it depends on neither batch size nor world size."""
        if not isinstance(dataloader, EvalLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        averages, self.args.average_tokens_across_devices = self.args.average_tokens_across_devices, False
        self._evaluating, self.gather_function, self._loss_sum, self._weight = dataloader, dataloader.gather, 0.0, 0
        try:
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.args.average_tokens_across_devices, self._evaluating = averages, None
        loss_sum, weight = map(sum, zip(*gather_object([(self._loss_sum, self._weight)]), strict=True))
        if weight:
            output.metrics[f"{kwargs.get('metric_key_prefix', 'eval')}_loss"] = loss_sum / weight
        return output

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        result = super().prediction_step(*args, **kwargs)
        if self._evaluating and self._evaluating.weight and result[0] is not None:
            self._loss_sum += float(result[0]) * self._evaluating.weight
            self._weight += self._evaluating.weight
        return result

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any) -> Any:
        is_streamed = self._evaluating or (self._train_loader and model.training)
        if not (
            is_streamed and POSITION_IDS in inputs and ATTENTION_MASK not in inputs and hasattr(self.model, "config")
        ):
            return super().compute_loss(model, inputs, return_outputs, *args, **kwargs)
        self._layout = self._layout or choose_layout(model, inputs[INPUT_IDS].device)
        result = super().compute_loss(model, self._layout(inputs), return_outputs, *args, **kwargs)
        if return_outputs and (logits := result[1].get("logits")) is not None:
            result[1]["logits"] = logits.reshape(*inputs[INPUT_IDS].shape, -1)
        return result

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._train_loader and self.args.should_save:  # first, so that no checkpoint looks whole without it
            folder = Path(self._get_output_dir(trial=trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / STATE_FILE).write_text(json.dumps(self._train_loader.stream.state_dict()))
        super()._save_checkpoint(model, trial)

    def _saved_state(self) -> Any:
        if self._checkpoint is None:
            return None
        if not (path := self._checkpoint / STATE_FILE).exists():
            raise UsageError(
                f"{path} is missing, so it is unknown which samples were trained on. Restore it, or set "
                "ignore_data_skip=True and choose where to go on with trainer.train_dataset.seek(step)."
            )
        return json.loads(path.read_text())

    def _for_base_class(self, given: dict[str, Any], sources: dict[str, Any]) -> dict[str, Any]:
        """Its arguments, with stand-ins that pass its checks of the datasets."""
        return given | {name: [None] for name in sources}

    def _check_options(self, loader: TrainLoader) -> None:
        """Raise if the arguments ask for something that these batches don't have."""

    def _inputs(self, catalogs: list[Catalog]) -> Inputs:
        if self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise UsageError(
                "this trainer shares samples out among all processes, which is wrong with tensor, context or sequence "
                "parallelism. Use a StreamDataset with its data-parallel rank and world_size in a loop of your own."
            )
        for catalog in catalogs:
            check_tokenizer(getattr(self.processing_class, "tokenizer", self.processing_class), catalog)
        return Inputs(self.model, catalogs, self._own_collator)

    def _eval_loader(self, source: Any) -> EvalLoader:
        if (key := (source, self.args.eval_batch_size)) not in self._eval_loaders:
            seq_len = self._train_loader.seq_len if self._train_loader else self._seq_len
            self._eval_loaders[key] = EvalLoader(source, self.args, seq_len, self._inputs)
        return self._eval_loaders[key]

    def _is_name(self, value: Any) -> bool:
        return isinstance(value, str) and isinstance(self.eval_dataset, dict) and value in self.eval_dataset


class Trainer(Streaming):
    """`transformers.Trainer`, whose datasets may also be a URL, a Dataset, a Mix or a StreamDataset.

    With `seq_len`, documents are joined and cut into sequences of that length.
    """
