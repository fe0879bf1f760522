"""The value of --score, which is written NAME=MODEL or NAME=MODEL:LABEL."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from shardmill.common.text import inert
from shardmill.errors import UsageError
from shardmill.options.secrets import refuse_secrets

FASTTEXT_SUFFIXES = (".bin", ".ftz")

_NAME = re.compile(r"[^\W\d][\w-]*")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?")


@dataclass(frozen=True)
class ScoreRule:
    """A new column, and the model that fills it."""

    name: str
    model: str
    label: str | None  # the class whose probability is the score, or the name of a function

    def __str__(self) -> str:
        return f"{self.name}={self.model}:{self.label}" if self.label else f"{self.name}={self.model}"

    @property
    def is_function(self) -> bool:
        return self.model.endswith(".py")

    @property
    def may_be_on_hub(self) -> bool:
        """Whether the model is written as the name of a repository would be."""
        return bool(_HUB_NAME.fullmatch(self.model)) and not self.model.endswith((".py", *FASTTEXT_SUFFIXES))


def parse_score_rule(text: str) -> ScoreRule:
    name, _, target = (part.strip() for part in text.partition("="))
    model, colon, label = target.rpartition(":")
    if not colon or "/" in label:  # Any colon belongs to a URL.
        model, label = target, ""
    refuse_secrets(model)
    if not _NAME.fullmatch(name) or not model:
        raise UsageError(
            f"--score {inert(text)} is not NAME=MODEL[:LABEL]. Write it like quality=model.bin:hq, where the name of "
            "the new column is one word."
        )
    rule = ScoreRule(name, model.strip(), label.strip() or None)
    if rule.is_function and not rule.label:
        raise UsageError(f"--score {inert(text)} names no function. Write it like {name}={inert(model)}:score.")
    return rule


def score_rules(texts: Iterable[str]) -> list[ScoreRule]:
    rules = [parse_score_rule(text) for text in texts]
    for name, count in Counter(rule.name for rule in rules).items():
        if count > 1:
            raise UsageError(f'--score makes the column "{name}" twice. Give each score its own name.')
    return rules
