"""Score texts with a sequence classifier or a regressor of transformers. Planning reads only its config."""

import json
import tempfile
import threading
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from shardmill.common.text import MIB, inert, listed
from shardmill.common.watchdog import beat
from shardmill.curate.models import Scorer
from shardmill.curate.models.files import CONFIG
from shardmill.errors import UsageError, missing_extra

_MEMORY_OF_LIBRARIES = 640 * MIB  # PyTorch, transformers, and the activations of one text
_HALF_PRECISION = ("float16", "bfloat16")
_TEXTS_ON_GPU = 32
_USUAL_LENGTH = 512
_NO_LENGTH = 10**6  # A tokenizer that knows no limit gives a far larger one than this.
_CHARACTERS_PER_TOKEN = 100  # No text has more, so what lies beyond needn't be tokenized.


class Classifier(NamedTuple):
    """What planning learns of a model's files."""

    output: int  # the number of the output that is the score
    memory: int


def inspect_classifier(files: Mapping[str, Path], label: str | None) -> Classifier:
    try:
        config = json.loads(files[CONFIG].read_bytes())
    except ValueError as error:
        raise UsageError(f"its {CONFIG} is not valid JSON: {error}. Copy the model again.") from None
    architectures = config.get("architectures") or []
    if not any(name.endswith("ForSequenceClassification") for name in architectures):
        raise UsageError(
            f"it is no sequence classifier, but {listed(architectures) or 'of no stated architecture'}. To score with "
            "another kind of model, write a function, and name it as FILE.py:FN."
        )
    if not (find_spec("transformers") and find_spec("torch")):
        raise missing_extra("transformers", "this model is run by transformers")

    labels = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    outputs = {str(name).casefold(): int(number) for number, name in labels.items()}
    output = 0 if label is None and len(labels) == 1 else outputs.get((label or "").casefold())
    if output is None:
        raise UsageError(f"add one of the model's labels, after a colon. It has {listed(map(str, labels.values()))}.")
    stored = sum(path.stat().st_size for path in files.values())
    is_half = config.get("dtype", config.get("torch_dtype")) in _HALF_PRECISION
    weights = 3 * stored if is_half else stored  # They are converted to float32, beside the file.
    return Classifier(output, memory=_MEMORY_OF_LIBRARIES + weights)


def load_classifier(files: Mapping[str, Path], output: int) -> Scorer:
    import torch
    import transformers

    transformers.utils.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        for name, path in files.items():
            Path(folder, name).symlink_to(path)
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            model, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
                folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
        except MemoryError:
            raise
        except Exception as error:
            raise UsageError(f"transformers can't load it: {inert(str(error), 300)}") from None
    # In both cases transformers would go on, and every score would be noise.
    if loading["missing_keys"]:
        raise UsageError(
            f"it lacks the weights {listed(sorted(loading['missing_keys']), 3)}. Name a trained classifier."
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError("it has no tokenizer. Save that into the model's folder too.")
    return _Scorer(model.to("cuda" if torch.cuda.is_available() else "cpu").eval(), tokenizer, output)


class _Scorer:
    """Scores the start of each text, as far as the model reads."""

    def __init__(self, model: Any, tokenizer: Any, output: int) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._output = output
        self._lock = threading.Lock()  # A worker's threads share the model, and a tokenizer is for one at a time.
        positions = getattr(model.config, "max_position_embeddings", None)
        if tokenizer.model_max_length < _NO_LENGTH:
            self._length = min(tokenizer.model_max_length, positions or _NO_LENGTH)
        else:
            self._length = min(positions or _USUAL_LENGTH, _USUAL_LENGTH)
        # A CPU gains nothing by batches, and without padding a score doesn't depend on its neighbours.
        can_pad = tokenizer.pad_token_id is not None and model.config.pad_token_id is not None
        self._batch_size = _TEXTS_ON_GPU if model.device.type == "cuda" and can_pad else 1

    def __call__(self, texts: list[str]) -> list[float]:
        scores = []
        for start in range(0, len(texts), self._batch_size):
            with self._lock:
                scores += self._score(texts[start : start + self._batch_size])
            beat()
        return scores

    def _score(self, texts: list[str]) -> list[float]:
        import torch

        starts = [text[: self._length * _CHARACTERS_PER_TOKEN] for text in texts]
        inputs = self._tokenizer(
            starts, truncation=True, max_length=self._length, padding=len(texts) > 1, return_tensors="pt"
        )
        if not inputs["input_ids"].numel():  # Some tokenizers add nothing to an empty text.
            return [float("nan")] * len(texts)
        with torch.inference_mode():
            outputs = self._model(**inputs.to(self._model.device)).logits
        problem = self._model.config.problem_type
        if problem == "multi_label_classification":
            outputs = outputs.sigmoid()
        elif problem != "regression" and outputs.shape[1] > 1:
            outputs = outputs.softmax(dim=1)
        scores: list[float] = outputs[:, self._output].tolist()
        return scores
