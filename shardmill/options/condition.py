"""The value of --where: a column, an operator and one value. It is only ever parsed, and never run as code."""

import math
import operator
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import cached_property
from typing import Any

from shardmill.common.text import inert
from shardmill.errors import UsageError

_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}
_OTHER_SPELLINGS = {"=": "==", "<>": "!=", "≥": ">=", "≤": "<=", "≠": "!="}
_CONDITION = re.compile(r"(?P<column>[^<>=!≥≤≠]+)(?P<operator>[<>=!≥≤≠]+)(?P<value>.*)", re.DOTALL)
_QUOTED = re.compile(r"'([^']*)'|\"([^\"]*)\"|`([^`]*)`|‘([^’]*)’|“([^”]*)”")
_BARE_WORD = re.compile(r"[\w./:@+-]+")
_INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_DATE = re.compile(r"\d{4}-\d\d(-\d\d(T[\d:.+Z-]+)?)?")
_CONSTANTS = {"true": True, "false": False, "null": None}
_TRUTH_OF_TEXT = {"true": True, "false": False, "1": True, "0": False}

Value = bool | int | float | str | None


class Incomparable(Exception):
    """A record's value is of another kind than the condition's. The argument says what it should be."""


@dataclass(frozen=True)
class Condition:
    """A comparison of each record's value in one column with a fixed value."""

    column: str
    operator: str
    value: Value
    written: str  # the value as the user wrote it

    def __str__(self) -> str:
        return f"{self.column} {self.operator} {self.written}"

    @property
    def is_numeric(self) -> bool:
        return isinstance(self.value, int | float) and not isinstance(self.value, bool)

    def holds(self, found: Any) -> bool:
        """Return whether a record with this value is kept. As in SQL, a missing value meets no comparison."""
        compare = _OPERATORS[self.operator]
        is_blank = isinstance(found, str) and not found.strip()
        if isinstance(found, list | dict | bytes) and self.value is not None:
            raise Incomparable("a single text or number")
        is_missing = found is None or (isinstance(found, float) and math.isnan(found))
        if self.value is None:
            return compare(is_missing or is_blank, True)  # CSV has only the empty cell for a null.
        if is_missing or (is_blank and not isinstance(self.value, str)):
            return False
        if isinstance(self.value, bool):
            return compare(_as_truth(found), self.value)
        if isinstance(self.value, str):
            return compare(*self._as_texts_or_times(found))
        number = _as_number(found)
        if number is None and self.operator in ("==", "!=") and isinstance(found, str):
            return self.operator == "!="
        if number is None:
            raise Incomparable("a number")
        return compare(self.value if number == self._as_float32 else number, self.value)

    @cached_property
    def _as_float32(self) -> float | None:
        """What a float32 column makes of the value. A score of 0.7 is a little less than that there."""
        if not isinstance(self.value, float) or abs(self.value) > 1e38:
            return None
        rounded: float = struct.unpack("f", struct.pack("f", self.value))[0]
        return rounded

    def _as_texts_or_times(self, found: Any) -> tuple[Any, Any]:
        """Return a record's value and the condition's text in a form in which they compare."""
        assert isinstance(self.value, str)
        if isinstance(found, str):
            return found, self.value
        with suppress(ValueError):
            if isinstance(found, date):
                return _as_time(found.isoformat()), _as_time(self.value)
            if (number := _as_number(self.value)) is not None and not isinstance(found, bool):
                return float(found), float(number)
        raise Incomparable("text")


def parse_condition(text: str) -> Condition:
    found = _CONDITION.fullmatch(text.strip())
    symbol = _OTHER_SPELLINGS.get(found["operator"], found["operator"]) if found else None
    if not found or symbol not in _OPERATORS or not found["column"].strip():
        raise UsageError(
            f"--where {inert(text)} is not COLUMN OP VALUE, with one of {' '.join(_OPERATORS)}. Write it like "
            "'quality>=0.5', with the quotes: a shell takes > and < for its own."
        )
    column = found["column"].strip()
    written = found["value"].strip()
    condition = Condition(_unquoted(column) or column, symbol, _parse_value(written, text), written)
    has_order = condition.is_numeric or _unquoted(written) is not None or _DATE.fullmatch(written)
    if symbol not in ("==", "!=") and not has_order:
        raise UsageError(f"--where {inert(text)} needs a number such as 0.5, a date, or a text in quotes.")
    return condition


def _parse_value(written: str, condition: str) -> Value:
    if (text := _unquoted(written)) is not None:
        return text
    if written == "None":
        return None
    if written.lower() in _CONSTANTS:
        return _CONSTANTS[written.lower()]
    if (number := _as_number(written)) is not None:
        return number
    if _BARE_WORD.fullmatch(written):
        return written
    raise UsageError(
        f"--where {inert(condition)} must end in one value: a number such as 0.5, a word, or a text in quotes. For "
        "several conditions, give --where once for each."
    )


def _unquoted(text: str) -> str | None:
    quoted = _QUOTED.fullmatch(text)
    return quoted[quoted.lastindex] if quoted and quoted.lastindex else None


def _as_number(value: Any) -> int | float | None:
    if isinstance(value, int | float):
        return value
    text = str(value).strip() if isinstance(value, str | Decimal) else ""
    if _INTEGER.fullmatch(text):
        return int(text)  # A float would round a long id.
    return float(text) if _NUMBER.fullmatch(text) else None


def _as_truth(value: Any) -> bool:
    truth = _TRUTH_OF_TEXT.get(str(value).strip().lower())
    if truth is None:
        raise Incomparable("true or false")
    return truth


def _as_time(text: str) -> datetime:
    """Return a date or a time. One with no zone is taken for UTC."""
    time = datetime.fromisoformat(text)
    return time if time.tzinfo else time.replace(tzinfo=UTC)
