"""Drop documents by the rules of quality that --filter names."""

from typing import Self

from shardmill.curate.filters import apply_filter
from shardmill.curate.rule_meanings import rule_evidence, rule_meaning
from shardmill.format.arrays import string_array
from shardmill.format.dropped import Evidence
from shardmill.options.thresholds import THRESHOLDS, limits_of
from shardmill.pipeline.curation import Batch, CurationStage, Judgement
from shardmill.pipeline.drop_log import Case
from shardmill.pipeline.recipe import Recipe
from shardmill.pipeline.stage import Context


class QualityFilter(CurationStage):
    """One set of rules: gopher, fineweb or c4. The reason for a drop is the first rule that the document fails."""

    uses_compiler = True
    advice = (
        "Its rules are for prose with spaces between words, and some are for English. They don't suit Chinese, "
        "Japanese, code or short texts. Leave it out, or change its rules with --threshold."
    )

    def __init__(self, recipe: Recipe, name: str) -> None:
        super().__init__(recipe)
        self._name = name
        self.flag = f"--filter {name}"
        self.reasons = list(THRESHOLDS[name])
        self.edits = name == "c4"
        self._limits = dict(zip(THRESHOLDS[name], limits_of(name, recipe.curate.thresholds), strict=True))

    @classmethod
    def for_recipe(cls, recipe: Recipe) -> list[Self]:
        return [cls(recipe, name) for name in recipe.curate.filter]

    @property
    def name(self) -> str:
        return self._name

    def judge(self, batch: Batch, context: Context) -> Judgement:
        verdicts = apply_filter(self.name, self.recipe.curate.thresholds, batch.documents.bodies)
        return Judgement(verdicts.reasons, texts=verdicts.edited)

    def meaning(self, reason: str) -> str:
        return rule_meaning(reason, self._limits)

    def explain(self, case: Case, context: Context) -> Evidence:
        (value,) = apply_filter(self.name, self.recipe.curate.thresholds, string_array([case.text])).values.tolist()
        return rule_evidence(case.reason, case.text, value=value, limit=self._limits[case.reason])
