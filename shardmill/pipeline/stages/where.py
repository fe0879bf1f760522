"""Keep only the records that meet the conditions of --where."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardmill.common.text import inert
from shardmill.errors import SourceError, UsageError
from shardmill.format.dropped import Evidence
from shardmill.options.condition import Condition, Incomparable, parse_condition
from shardmill.options.score_rule import score_rules
from shardmill.pipeline.curation import Batch, CurationStage, Judgement
from shardmill.pipeline.drop_log import Case
from shardmill.pipeline.recipe import Recipe
from shardmill.pipeline.stage import Context, Stage
from shardmill.records.batch import as_list
from shardmill.sources.columns import ColumnRequest, match_name

_VALUE_SHOWN = 80


class Where(CurationStage):
    """The conditions on the sources' columns, or those on one score. A drop's reason is the first that it fails."""

    flag = "--where"
    advice = "Check the value against the column's. For a score, preview shows its percentiles."
    reads_texts = False

    def __init__(self, recipe: Recipe, score: str | None = None) -> None:
        super().__init__(recipe)
        self._score = score
        scores = [rule.name for rule in score_rules(recipe.curate.score)]
        self._all_conditions = list(dict.fromkeys(map(parse_condition, recipe.curate.where)))
        self._conditions = [one for one in self._all_conditions if match_name(one.column, scores) == score]
        self.reasons = [f"not {condition}" for condition in self._conditions]

    @classmethod
    def after_score(cls, recipe: Recipe, score: str) -> Sequence[Stage]:
        stage = cls(recipe, score)
        return [stage] if stage.applies() else []

    @property
    def name(self) -> str:
        return f"where {self._score}" if self._score else "where"

    def applies(self) -> bool:
        return bool(self._conditions)

    def check_options(self) -> None:
        for condition in self._conditions:
            if self._score and not condition.is_numeric and condition.value is not None:
                raise UsageError(f"--where {inert(str(condition))} needs a number, since {self._score} is a score.")

    def needs(self) -> list[ColumnRequest]:
        if self._score:
            return []
        texts = {column.name: column for column in self.recipe.text_columns.values()}
        names = [self._input_of(condition) for condition in self._conditions]
        return [texts.get(name) or ColumnRequest(name, flag="", must_be_seen=True) for name in names]

    def key(self) -> dict[str, Any]:
        return {"where": [str(condition) for condition in self._all_conditions]}

    def judge(self, batch: Batch, context: Context) -> Judgement:
        reasons = np.zeros(len(batch.records), np.uint16)
        for number, condition in enumerate(self._conditions, start=1):
            values = as_list(batch.records.inputs[self._input_of(condition)])
            for row in np.flatnonzero(reasons == 0).tolist():
                try:
                    reasons[row] = 0 if condition.holds(values[row]) else number
                except Incomparable as wanted:
                    origins = batch.records.origins
                    cause = (
                        f"has {_shown(values[row])} at {origins.place(row)}, and --where {inert(str(condition))} needs "
                        f"{wanted}. Mend the condition, or the values in a --transform."
                    )
                    raise SourceError({origins.url(row): cause}) from None
        return Judgement(reasons)

    def meaning(self, reason: str) -> str:
        return f"It doesn't meet the condition {reason.removeprefix('not ')}."

    def explain(self, case: Case, context: Context) -> Evidence:
        condition = self._conditions[self.reasons.index(case.reason)]
        value = case.inputs[self._input_of(condition)]
        is_number = isinstance(value, int | float)
        summary = f"{condition.column} is {'missing' if value is None else _shown(value)}"
        return Evidence(summary, value=value if is_number else None, threshold=condition.value)

    def _input_of(self, condition: Condition) -> str:
        """Return the name under which a condition's column is among the records' inputs."""
        return self._score or match_name(condition.column, self.recipe.shape.texts.values()) or condition.column


def _shown(value: Any) -> str:
    return inert(repr(value) if isinstance(value, str) else str(value), _VALUE_SHOWN)
