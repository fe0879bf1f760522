"""Keep only the documents in the languages that --language names."""

from functools import cached_property
from typing import Any

import numpy as np

from shardmill.curate.language import all_codes, detect_languages, language_code, language_name
from shardmill.pipeline.curation import Batch, CurationStage, Judgement
from shardmill.pipeline.stage import Context


class Language(CurationStage):
    """The reason for a drop is the code of the language that was found."""

    flag = "--language"
    advice = "Check the codes against the languages that it found."

    @cached_property
    def reasons(self) -> list[str]:  # type: ignore[override]
        return all_codes()

    def applies(self) -> bool:
        return bool(self.recipe.curate.language)

    def check_options(self) -> None:
        self._wanted_codes()

    def key(self) -> dict[str, Any]:
        return {"language": self._wanted_codes()}  # So "de,en" and "English,de" are the same recipe.

    def judge(self, batch: Batch, context: Context) -> Judgement:
        numbers = [self._reason_numbers[code] for code in detect_languages(batch.documents.bodies)]
        return Judgement(np.array(numbers, np.uint16))

    def meaning(self, reason: str) -> str:
        name = language_name(reason)
        found = f"It is mainly in {name}" if name else "Its language can't be told"
        return f"{found}, and --language keeps only {', '.join(self._wanted_codes())}."

    @cached_property
    def _reason_numbers(self) -> dict[str, int]:
        wanted = self._wanted_codes()
        return {code: 0 if code in wanted else number for number, code in enumerate(self.reasons, start=1)}

    def _wanted_codes(self) -> list[str]:
        return sorted({language_code(given) for given in self.recipe.curate.language})
