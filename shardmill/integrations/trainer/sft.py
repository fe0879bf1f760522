"""`SFTTrainer`, for TRL. Each of its options is followed, or checked against what the build has done."""

import copy
from pathlib import Path
from typing import Any

import transformers
import trl

from shardmill.errors import UsageError
from shardmill.integrations.trainer.inputs import Inputs, ModelInputs
from shardmill.integrations.trainer.train_loader import TrainLoader
from shardmill.integrations.trainer.trl_base import StreamingTrlTrainer, longest_record_at_least
from shardmill.reader.io.catalog import Catalog

_LOSS_MASK_OPTIONS = ("assistant_only_loss", "completion_only_loss")


class SFTTrainer(StreamingTrlTrainer, trl.SFTTrainer):  # type: ignore[misc]
    """`trl.SFTTrainer`, whose datasets may also be a URL, a Dataset, a Mix or a StreamDataset.

    With `seq_len`, documents are joined and cut into sequences of that length.
    """

    def _arguments_for_base_class(self, arguments: dict[str, Any], streamed: dict[str, Any]) -> dict[str, Any]:
        config: Any = arguments.get("args")
        self._needs_loss_mask = any(getattr(config, name, False) for name in _LOSS_MASK_OPTIONS)
        if streamed and arguments.get("formatting_func"):
            raise UsageError("formatting_func works on text, and this dataset has tokens. Make it a --transform.")
        arguments = super()._arguments_for_base_class(arguments, streamed)
        if "train_dataset" in streamed and getattr(config, "assistant_only_loss", False):
            config = copy.copy(config)
            config.assistant_only_loss = False  # TRL would look for conversations in the stand-in.
            arguments["args"] = config
        return arguments

    def _inputs_for(self, catalogs: list[Catalog]) -> Inputs:
        inputs = ModelInputs(self.model, catalogs, self._given_collator, self.label_names, self._width())
        for catalog in catalogs:
            self._check_recipe(catalog)
        return inputs

    def _check_options(self, loader: TrainLoader) -> None:
        inputs = loader.inputs
        assert isinstance(inputs, ModelInputs)
        root = inputs.catalogs[0].root
        if self._needs_loss_mask and not inputs.has_loss_mask:
            raise UsageError(
                f"{root} has no loss mask, so all of it would be trained on. Build it with --messages-column, or with "
                "--prompt-column and --completion-column."
            )
        if self.args.packing and not (inputs.is_packed or loader.seq_len):
            raise UsageError(
                f"packing is done by the build, and {root} isn't packed. Build it with --pack {self.args.max_length}."
            )
        most = self._width().most
        if most and loader.seq_len and loader.seq_len > most:
            raise UsageError(f"max_length is {most}, and seq_len is {loader.seq_len}. Make them agree.")
        fixed_length = inputs.catalogs[0].pack or loader.seq_len
        self._check_max_length(inputs.catalogs, fixed_length or longest_record_at_least(inputs.catalogs))
        self._check_template_and_end_token()

    def _check_recipe(self, catalog: Catalog) -> None:
        """Raise if an option asks for other text or another mask than a dataset was built with."""
        recipe = catalog.manifest.recipe if catalog.manifest else {}
        masks_prompts = "prompt_column" in recipe or "completion_mask" in catalog.columns
        if self.args.completion_only_loss is False and masks_prompts:
            raise UsageError(
                f"completion_only_loss is False, and the mask of {catalog.root} leaves out the prompts. Leave the "
                "option out, or build the dataset from whole texts."
            )
        field = self.args.dataset_text_field
        has_own_text = "tokenizer" in recipe and "loss_mask" not in catalog.columns and "transform" not in recipe
        if has_own_text and field not in (trl.SFTConfig.dataset_text_field, recipe.get("text_column")):
            raise UsageError(
                f'dataset_text_field is "{field}", and {catalog.root} has the tokens of another column. Build it with '
                f"--text-column {field}, or leave the option out."
            )

    def _check_template_and_end_token(self) -> None:
        data = self._data_tokenizer
        if data is None:
            return
        path = self.args.chat_template_path
        if path and data.template and _read_template(path) != data.template["source"]:
            raise UsageError(
                f"chat_template_path is {path}, and the dataset was built with another template. Build it with that "
                "one, by --chat-template or --tokenizer, or leave the option out."
            )
        token = self.args.eos_token
        if token and self._own_tokenizer.convert_tokens_to_ids(token) not in data.stop_ids:
            raise UsageError(
                f"eos_token is {token}, and the dataset's records don't end with that. Build it with --eos, or leave "
                "the option out."
            )


def _read_template(path: str) -> Any:
    """Return the template that TRL takes from a Jinja file, or else from the tokenizer of that name."""
    if Path(path).is_file():
        return Path(path).read_text(encoding="utf-8-sig")
    template = transformers.AutoTokenizer.from_pretrained(path).chat_template
    return template.get("default") if isinstance(template, dict) else template
