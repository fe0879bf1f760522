"""`Trainer`, and what it and TRL's trainers add to their base classes in order to train from streams."""

import inspect
import json
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from shardmill.errors import UsageError
from shardmill.format.columns import ATTENTION_MASK, INPUT_IDS, POSITION_IDS
from shardmill.integrations.torch import StreamDataset
from shardmill.integrations.trainer.arguments import check_arguments
from shardmill.integrations.trainer.boundaries import BatchFormat, choose_batch_format
from shardmill.integrations.trainer.eval_loader import EvalLoader
from shardmill.integrations.trainer.eval_losses import EvalLosses
from shardmill.integrations.trainer.inputs import Inputs, ModelInputs
from shardmill.integrations.trainer.sources import each_source, is_streamed
from shardmill.integrations.trainer.tokenizer import DataTokenizer, check_tokenizer
from shardmill.integrations.trainer.train_loader import SavedState, TrainLoader
from shardmill.reader.io.catalog import Catalog
from shardmill.reader.state import STATE_FILE

_DATASET_ARGUMENTS = ("train_dataset", "eval_dataset")


class StreamingTrainer(transformers.Trainer):  # type: ignore[misc]
    """A trainer that reads shardmill's datasets with loaders of its own, and keeps the stream's state in checkpoints.

    Any other kind of dataset goes to the base class untouched. Once the training loader is made, `train_dataset` is
    the StreamDataset that it reads, so that the user can call `seek` on that.
    """

    train_dataset: Any
    eval_dataset: Any

    def __init__(self, *args: Any, seq_len: int | None = None, **kwargs: Any) -> None:
        arguments = dict(inspect.signature(super().__init__).bind(*args, **kwargs).arguments)
        streamed = {name: arguments[name] for name in _DATASET_ARGUMENTS if is_streamed(arguments.get(name))}
        self._seq_len = seq_len
        self._given_collator = arguments.get("data_collator")
        self._train_source: Any = None  # This is `train_dataset` as the user gave it.
        self._train_loader: TrainLoader | None = None
        self._checkpoint: Path | None = None  # While a resumed `train` runs, this holds the stream's state.
        self._placed: SavedState | None = None  # Where the user has put the stream, if anywhere.
        self._state_before_step: dict[int, SavedState] = {}  # It has one item, for the step under way.
        self._data_tokenizer: DataTokenizer | None = None
        self._batch_format: BatchFormat | None = None
        # These are kept, by source and batch size, so that a run evaluates on one version throughout.
        self._eval_loaders: dict[tuple[Any, int], EvalLoader] = {}
        self._eval_losses: EvalLosses | None = None  # It is set while a stream is being evaluated.

        super().__init__(**self._arguments_for_base_class(arguments, streamed))
        for name, source in streamed.items():
            setattr(self, name, source)

        # The loaders are made now, so that a mistake shows before any training.
        if "train_dataset" in streamed:
            self.get_train_dataloader()
        for source in each_source(streamed.get("eval_dataset")):
            if is_streamed(source):
                self._eval_loader(source)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = resume_from_checkpoint
        if resume_from_checkpoint is True:
            folder = get_last_checkpoint(self.args.output_dir)
        if folder and not self.args.ignore_data_skip:
            self._checkpoint = Path(folder)
        self._placed = None
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._checkpoint = None
            self._placed = None
            if self._train_loader is not None:
                self._train_loader.close()

    def get_train_dataloader(self) -> Any:
        earlier = self._train_loader
        if earlier is None or self.train_dataset is not earlier.stream:  # The user has set a new dataset.
            self._train_source = self.train_dataset
            self._train_loader = None
            self._data_tokenizer = None
        if not is_streamed(self._train_source):
            return super().get_train_dataloader()
        loader = TrainLoader(
            self._train_source,
            self.args,
            batch_size=self._train_batch_size,
            seq_len=self._seq_len,
            make_inputs=self._make_inputs,
        )
        self._data_tokenizer = self._data_tokenizer or DataTokenizer.find(loader.inputs.catalogs)
        self._check_options(loader)
        if self._data_tokenizer:
            self._data_tokenizer.apply(self.model, self.processing_class)
        # After running out of memory, `auto_find_batch_size` asks for another loader, which must start where this did.
        if self._placed is None or not self.is_in_train:
            self._placed = self._placed_state()
        loader.start_at(placed=self._placed, checkpoint=self._checkpoint_state())
        self._state_before_step = {}
        self._train_loader = loader
        self.train_dataset = loader.stream
        return loader

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        if self._train_loader is not None:
            self._state_before_step = {self.state.global_step: self._train_loader.stream.state_dict()}
        return super().get_batch_samples(*args, **kwargs)

    def get_resumed_dataloader(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataloader, TrainLoader):  # It has loaded the checkpoint's state, and has nothing to skip.
            return dataloader
        return super().get_resumed_dataloader(dataloader, *args, **kwargs)

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not is_streamed(eval_dataset) or self._names_eval_dataset(eval_dataset):
            return super().evaluate(eval_dataset, *args, **kwargs)
        # TRL would try to tokenize a dataset that came as an argument, so it is passed as the trainer's own.
        own_dataset = self.eval_dataset
        self.eval_dataset = eval_dataset
        try:
            return super().evaluate(None, *args, **kwargs)
        finally:
            self.eval_dataset = own_dataset

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        source = eval_dataset
        if eval_dataset is None:
            source = self.eval_dataset
        elif self._names_eval_dataset(eval_dataset):
            source = self.eval_dataset[eval_dataset]
        if is_streamed(source):
            return self._eval_loader(source)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if is_streamed(test_dataset):
            return self._eval_loader(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Evaluate, with a loss that is the mean over all trained tokens, whatever the batch size and world size."""
        if not isinstance(dataloader, EvalLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        self._eval_losses = losses = EvalLosses(dataloader)
        self.gather_function = dataloader.gather
        # Each process's loss must be the mean of its own batch, since `prediction_step` weighs it as that.
        averages_across_devices = self.args.average_tokens_across_devices
        self.args.average_tokens_across_devices = False
        try:
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.args.average_tokens_across_devices = averages_across_devices
            self._eval_losses = None
        output.metrics.update(losses.metrics(prefix=kwargs.get("metric_key_prefix", "eval")))
        return output

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        result = super().prediction_step(*args, **kwargs)
        loss = result[0]
        if self._eval_losses is not None and loss is not None:
            self._eval_losses.add(float(loss))
        return result

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any) -> Any:
        """Compute the loss, with the documents of each packed or joined row kept apart."""
        if not self._has_joined_documents(model, inputs):
            return super().compute_loss(model, inputs, return_outputs, *args, **kwargs)
        if self._batch_format is None:
            self._batch_format = choose_batch_format(model, inputs[INPUT_IDS].device)
        result = super().compute_loss(model, self._batch_format(inputs), return_outputs, *args, **kwargs)
        if return_outputs:
            _, outputs = result
            if outputs.get("logits") is not None:  # The model may have been given the batch as one row.
                outputs["logits"] = outputs["logits"].reshape(*inputs[INPUT_IDS].shape, -1)
        return result

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # The state is written first, so that no checkpoint looks whole without it.
        if self._train_loader is not None and self.args.should_save:
            folder = Path(self._get_output_dir(trial=trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            # At a preemption, a checkpoint may be saved within a step. That step's batches must then come again.
            state = self._state_before_step.get(self.state.global_step) or self._train_loader.stream.state_dict()
            (folder / STATE_FILE).write_text(json.dumps(state))
        super()._save_checkpoint(model, trial)

    def _save(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        super()._save(output_dir, *args, **kwargs)
        if self._data_tokenizer and self.args.should_save:
            self._data_tokenizer.save(Path(output_dir or self.args.output_dir), self.model, self._own_tokenizer)

    @property
    def _own_tokenizer(self) -> Any:
        """The tokenizer that the base class saves, if there is one. A processor or a collator may hold it."""
        holder = self.data_collator if self.processing_class is None else self.processing_class
        tokenizer = getattr(holder, "tokenizer", holder)
        return tokenizer if hasattr(tokenizer, "get_vocab") else None

    def _arguments_for_base_class(self, arguments: dict[str, Any], streamed: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments with a stand-in for each streamed dataset, which passes the base class's checks."""
        return arguments | {name: [None] for name in streamed}

    def _check_options(self, loader: TrainLoader) -> None:
        """Raise if the arguments ask for something that these batches don't have. This is for subclasses."""

    def _placed_state(self) -> SavedState | None:
        """Return the state of the StreamDataset that the user may have moved, if there is one."""
        if self._train_loader is not None and not self._train_loader.was_read:
            return self._train_loader.stream.state_dict()
        if isinstance(self._train_source, StreamDataset):
            return self._train_source.state_dict()
        return None

    def _checkpoint_state(self) -> SavedState | None:
        """Return the stream's state in the checkpoint that is being resumed, if there is one."""
        if self._checkpoint is None:
            return None
        path = self._checkpoint / STATE_FILE
        if not path.exists():
            raise UsageError(
                f"{path} is missing, so it is unknown which samples were trained on. Restore it, or set "
                "ignore_data_skip=True and choose where to go on with trainer.train_dataset.seek(step)."
            )
        state: SavedState = json.loads(path.read_text())
        return state

    def _make_inputs(self, catalogs: list[Catalog]) -> Inputs:
        """Return what the model needs from these datasets. Raise if this trainer can't use them."""
        if self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise UsageError(
                "this trainer shares samples out among all processes, which is wrong with tensor, context or sequence "
                "parallelism. Use a StreamDataset with its data-parallel group in a loop of your own."
            )
        check_arguments(self.args)
        for catalog in catalogs:
            check_tokenizer(self._own_tokenizer, catalog)
        return self._inputs_for(catalogs)

    def _inputs_for(self, catalogs: list[Catalog]) -> Inputs:
        return ModelInputs(self.model, catalogs, self._given_collator, self.label_names)

    def _eval_loader(self, source: Any) -> EvalLoader:
        key = (source, self.args.eval_batch_size)
        if key not in self._eval_loaders:
            seq_len = self._seq_len if self._train_loader is None else self._train_loader.seq_len
            self._eval_loaders[key] = EvalLoader(source, self.args, seq_len=seq_len, make_inputs=self._make_inputs)
        return self._eval_loaders[key]

    def _names_eval_dataset(self, value: Any) -> bool:
        """Return whether this is a key of the trainer's dict of evaluation datasets, and so is no URL."""
        return isinstance(value, str) and isinstance(self.eval_dataset, dict) and value in self.eval_dataset

    def _has_joined_documents(self, model: Any, inputs: Any) -> bool:
        """Return whether this is a stream's batch of packed or joined rows, for one of transformers' models."""
        is_training_on_stream = self._train_loader is not None and model.training
        if self._eval_losses is None and not is_training_on_stream:
            return False
        return POSITION_IDS in inputs and ATTENTION_MASK not in inputs and hasattr(self.model, "config")


class Trainer(StreamingTrainer):
    """`transformers.Trainer`, whose datasets may also be a URL, a Dataset, a Mix or a StreamDataset.

    With `seq_len`, documents are joined and cut into sequences of that length.
    """
