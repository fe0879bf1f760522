"""The options that say which documents to drop."""

import difflib
from typing import Annotated, Any, Literal, Self

from pydantic import WithJsonSchema, field_validator, model_validator

from shardmill.common.text import listed
from shardmill.errors import UsageError
from shardmill.options.condition import parse_condition
from shardmill.options.declare import Names, Options, Paths, option
from shardmill.options.score_rule import score_rules
from shardmill.options.thresholds import FILTER_OF_RULE, THRESHOLDS, takes_share

_LARGEST_THRESHOLD = 1e18

# Prefect's server checks a form against the schema before we see it, so that must allow the word `off`.
_Threshold = Annotated[
    float | None, WithJsonSchema({"anyOf": [{"type": "number"}, {"type": "string"}, {"type": "null"}]})
]


class CurateOptions(Options):
    """Which documents to drop, and how to score and clean the others."""

    extract: Literal["auto", "resiliparse", "trafilatura", "none"] = option(
        "auto",
        "The library that takes the main text of web pages. If named, it also takes that of a text column with HTML.",
        in_key=False,
    )
    block_urls: Paths = option([], "Drop documents whose host or URL is in this list.", "FILE", in_key=False)
    url_column: str = option("url", "The column of URLs, for blocking them and for the funnel by host.", "NAME")
    language: Names = option([], "Keep only documents in these languages, by ISO 639-1 code.", "en,de")
    filter: Names = option([], "Rules of quality to apply, in this order: gopher, fineweb or c4.", "A,B")
    thresholds: dict[str, _Threshold] = option({}, "Another number for a filter's rule, or off.", "RULE=VALUE")
    decontaminate: Paths = option(
        [], "Drop documents that share 13 words in a row with a text in this file.", "FILE", in_key=False
    )
    dedup: Literal["none", "exact", "near"] = option("none", "Drop documents that repeat an earlier one.")
    score: Names = option(
        [],
        "Add a column of scores from a fastText file, a classifier on the Hub, or FILE.py:FN.",
        "NAME=MODEL[:LABEL]",
        in_key=False,
    )
    where: Names = option(
        [], "Keep only the records that meet this condition on a score or a column.", "'COLUMN OP VALUE'", in_key=False
    )
    mask_pii: bool = option(False, "Replace e-mail addresses and public IP addresses in the texts.")
    keep_dropped: bool = option(False, "Store every dropped document in full, and not only examples.")

    @field_validator("score", mode="before")
    @classmethod
    def _read_scores(cls, value: Any) -> Any:
        """Take a mapping of names to models too, as a job file may have it."""
        return [f"{name}={model}" for name, model in value.items()] if isinstance(value, dict) else value

    @field_validator("language", "filter", mode="before")
    @classmethod
    def _split_names(cls, value: Any) -> Any:
        """Take one name or several, with commas or spaces between them, in any case."""
        items = value if isinstance(value, list | tuple) else [value]
        items = ["no" if item is False else item for item in items]  # YAML reads Norwegian's code as False.
        if not all(isinstance(item, str) for item in items):
            return value  # pydantic refuses it
        names = " ".join(items).lower().replace(",", " ").split()
        return list(dict.fromkeys(names))

    @field_validator("thresholds", mode="before")
    @classmethod
    def _read_thresholds(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {rule: _as_threshold(rule, given) for rule, given in value.items()}

    @field_validator("dedup", "extract", mode="before")
    @classmethod
    def _read_off_as_none(cls, value: Any) -> Any:
        return "none" if _is_off(value) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in self.filter:
            if name not in THRESHOLDS:
                raise UsageError(f'--filter has no rules named "{listed([name])}". Choose from {listed(THRESHOLDS)}.')
        for rule, threshold in self.thresholds.items():
            self._check_rule_is_used(rule)
            if threshold is not None:
                _check_range(rule, threshold)
        score_rules(self.score)
        for condition in self.where:
            parse_condition(condition)
        return self

    def _check_rule_is_used(self, rule: str) -> None:
        if rule not in FILTER_OF_RULE:
            close = difflib.get_close_matches(rule, FILTER_OF_RULE, 3)
            in_use = [other for other, name in FILTER_OF_RULE.items() if name in self.filter]
            suggested = close or in_use or list(FILTER_OF_RULE)
            raise UsageError(f'--threshold has no rule "{rule}". Try {listed(suggested, len(suggested))}.')
        name = FILTER_OF_RULE[rule]
        if name not in self.filter:
            raise UsageError(f"{rule} is a rule of {name}. Add that to --filter, or drop the threshold.")


def is_curated(options: CurateOptions) -> bool:
    """Return whether any option is set that has the records' texts judged or edited."""
    given = options.model_dump(exclude_defaults=True, exclude={"where", "block_urls", "url_column", "keep_dropped"})
    return any(item != ("extract", "none") for item in given.items())


def _is_off(value: Any) -> bool:
    return value is False or value == "off"  # YAML reads a bare off as False.


def _as_threshold(rule: str, given: Any) -> float | None:
    if given is None or _is_off(given):
        return None
    try:
        return float(given)
    except (TypeError, ValueError):
        raise UsageError(f'{rule} takes a number such as 0.2, or off, and not "{given}".') from None


def _check_range(rule: str, threshold: float) -> None:
    if takes_share(rule):
        if not 0 <= threshold <= 1:
            raise UsageError(f"{rule} takes a share from 0 to 1, or off.")
    elif not 0 <= threshold <= _LARGEST_THRESHOLD:
        raise UsageError(f"{rule} takes 0 or more, or off.")
