"""Give each document a number from a model or a function, for --score."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from shardmill.common.cache import Slot, worker_cache
from shardmill.common.text import inert
from shardmill.common.watchdog import beat
from shardmill.curate.models import Scorer
from shardmill.curate.models.classifier import inspect_classifier, load_classifier
from shardmill.curate.models.fasttext import inspect_fasttext, load_fasttext
from shardmill.curate.models.files import FASTTEXT_FILE, find_model_files
from shardmill.errors import ShardmillError, UsageError
from shardmill.format.arrays import from_numpy
from shardmill.format.columns import RESERVED
from shardmill.format.manifest import StoredColumn
from shardmill.options.score_rule import ScoreRule, score_rules
from shardmill.options.split_rule import parse_split_rule
from shardmill.pipeline.assets import Asset, NewAsset, Planning
from shardmill.pipeline.curation import Batch, CurationStage, Judgement
from shardmill.pipeline.recipe import Recipe
from shardmill.pipeline.stage import Context, Stage
from shardmill.pipeline.stages.where import Where
from shardmill.pipeline.user_function import Purpose, UserFunction, load_named_function
from shardmill.sources.columns import match_name

_FUNCTION = "function"
_TEXTS_FOR_A_FUNCTION = 256
_SAMPLE_FOR_A_FUNCTION = 1024
_SAMPLE_FOR_A_CLASSIFIER = 128


@dataclass(frozen=True)
class _Details:
    """How a model is used. Each of its assets has this, and one field of it is set."""

    function: UserFunction | None = None
    fasttext_label: str | None = None
    classifier_output: int | None = None


class Score(CurationStage):
    """One --score. It drops nothing, and is followed by the --where conditions on its column."""

    flag = "--score"

    def __init__(self, recipe: Recipe, rule: ScoreRule) -> None:
        super().__init__(recipe)
        self._rule = rule

    @classmethod
    def for_recipe(cls, recipe: Recipe) -> Sequence[Stage]:
        stages: list[Stage] = []
        for rule in score_rules(recipe.curate.score):
            stages += [cls(recipe, rule), *Where.after_score(recipe, rule.name)]
        return stages

    @property
    def name(self) -> str:
        return f"score {self._rule.name}"

    def check_options(self) -> None:
        name = self._rule.name
        split_by = self.recipe.read.split_by
        is_used = Where.after_score(self.recipe, name) or (split_by and parse_split_rule(split_by).column == name)
        if self.recipe.encode.pack and not is_used:
            raise UsageError(
                f'--pack joins documents into rows, so they can\'t have the column "{name}". Use the score in a '
                "--where or a --split-by, or drop one of the two."
            )

    def check_columns(self) -> None:
        taken = [*self.recipe.kept_names, *self.recipe.shape.columns.values(), *RESERVED]
        if other := match_name(self._rule.name, taken):
            raise UsageError(f'--score {self._rule}: there is a column "{other}" already. Give the score another name.')

    def computes(self) -> list[StoredColumn]:
        return [StoredColumn(self._rule.name, "double")]

    def adds(self) -> list[StoredColumn]:
        return [] if self.recipe.encode.pack else self.computes()

    def make_assets(self, planning: Planning) -> dict[str, NewAsset]:
        if self._rule.is_function:
            return {_FUNCTION: self._function_as_asset(planning)}
        with self._errors_named():
            files = find_model_files(self._rule, planning.job.source_options)
            if FASTTEXT_FILE in files:
                label, memory = inspect_fasttext(files[FASTTEXT_FILE], self._rule.label)
                details = _Details(fasttext_label=label)
            else:
                output, memory = inspect_classifier(files, self._rule.label)
                details = _Details(classifier_output=output)
        return {name: NewAsset(path, memory=memory // len(files), details=details) for name, path in files.items()}

    def key(self) -> dict[str, Any]:
        """The hashes of the assets are in the key too, and stand for the model."""
        details = self._details
        uses = details.function.function if details.function else details.fasttext_label or details.classifier_output
        place = [rule.name for rule in score_rules(self.recipe.curate.score)].index(self._rule.name)
        return {self.name: {"uses": uses, "place": place}}

    def most_in_sample(self) -> int | None:
        if self._details.fasttext_label:
            return None
        return _SAMPLE_FOR_A_FUNCTION if self._details.function else _SAMPLE_FOR_A_CLASSIFIER

    def judge(self, batch: Batch, context: Context) -> Judgement:
        scores = np.array(self._scores(batch, context), np.float64)
        context.ledger.scores.setdefault(self._rule.name, []).append(scores)
        return Judgement(np.zeros(len(scores), np.uint16), columns={self._rule.name: from_numpy(scores)})

    def _scores(self, batch: Batch, context: Context) -> list[float]:
        texts = batch.texts
        if not texts:  # The model needn't be loaded for a shard of which nothing is left.
            return []
        function = self._details.function
        if function is None:
            version = (self._details, *(asset.file.sha256 for asset in self._assets.values()))
            return worker_cache.shared(Slot(self.name, "model"), version, partial(self._load_model, context))(texts)
        origins = batch.records.origins
        scores = []
        for start in range(0, len(texts), _TEXTS_FOR_A_FUNCTION):
            where = f"{origins.url(start)}, from {origins.place(start)} on"
            work = partial(_call, function, texts[start : start + _TEXTS_FOR_A_FUNCTION], where)
            scores += context.call_user_code(work, function.title)
            beat()
        return scores

    def _load_model(self, context: Context) -> Scorer:
        files = {name: context.fetch_asset(asset.file) for name, asset in self._assets.items()}
        details = self._details
        with self._errors_named():
            if details.classifier_output is not None:
                return load_classifier(files, details.classifier_output)
            assert details.fasttext_label
            return load_fasttext(files[FASTTEXT_FILE], details.fasttext_label)

    def _function_as_asset(self, planning: Planning) -> NewAsset:
        """The function goes to the workers as a transform does. Only its hash is stored: code may hold secrets."""
        purpose = Purpose(stage=self.name, flag=self.flag, title=f"the function of --score {self._rule.name}")
        name = f"{self._rule.model}:{self._rule.label}"
        load = partial(load_named_function, name, self.recipe.read.transform_version, purpose)
        function = planning.call_user_code(load, purpose.title)
        return NewAsset(function.sha256.encode(), details=_Details(function=function))

    @property
    def _assets(self) -> dict[str, Asset]:
        return {slot.name: asset for slot, asset in self.recipe.assets.items() if slot.stage == self.name}

    @property
    def _details(self) -> _Details:
        details: _Details = next(iter(self._assets.values())).details
        return details

    @contextmanager
    def _errors_named(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise UsageError(f"--score {inert(str(self._rule))}: {error}") from None


def _call(function: UserFunction, texts: list[str], where: str) -> list[float]:
    """Return the function's scores. It may give a list or an array, and None for a text that it has no score for."""
    result = function.run(list(texts), where)
    scores = result.tolist() if hasattr(result, "tolist") else result
    is_list = isinstance(scores, list | tuple) and len(scores) == len(texts)
    if not is_list or not all(isinstance(score, Real | np.bool_ | None) for score in scores):
        raise ShardmillError(
            f"{function.title} must return a number for each of its {len(texts):,} texts, and returned "
            f"{inert(repr(result), 100)}, on {where}."
        )
    return [math.nan if score is None else float(score) for score in scores]
