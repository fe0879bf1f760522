"""The rule of --language, on CLD2."""

import difflib
import re
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from shardmill.curate.documents import Documents
from shardmill.curate.rule import Rule
from shardmill.errors import UsageError, import_extra
from shardmill.format.arrays import Array, byte_values, offsets

_PIECE, _PIECES = 400, 3  # bytes, from the middle of each third of a longer text, since pages open and end with menus
_UNKNOWN = "unknown"
_USUAL_CODES = {"iw": "he", "jw": "jv", "zh-Hant": "zh", "un": _UNKNOWN, "xxx": _UNKNOWN}  # for CLD2's own
_OTHER_CODES = {"nb": "no", "fil": "tl", "iw": "he", "jw": "jv"}
_REFUSED = re.compile(
    "[\x00-\x08\x0b\x0e-\x1f\x7f-\x9f\ufdd0-\ufdef"
    + "".join(chr(plane << 16 | last) for plane in range(17) for last in (0xFFFE, 0xFFFF))
    + "]"
)


def _detector() -> Any:
    return import_extra("pycld2", "curate", "--language uses CLD2")


@cache
def _codes_by_name() -> dict[str, str]:
    return {name.lower(): _USUAL_CODES.get(code, code) for name, code in _detector().LANGUAGES}


def language_code(given: str) -> str:
    """For a code such as en or pt-BR, or an English name."""
    detected = {name.lower() for name in _detector().DETECTED_LANGUAGES}
    codes = {name: code for name, code in _codes_by_name().items() if name in detected} | {_UNKNOWN: _UNKNOWN}
    first = re.split("[-_]", given.lower())[0]
    if (code := codes.get(given.lower(), _OTHER_CODES.get(first, first))) in codes.values():
        return code
    close = "".join(f" {name.title()} is {codes[name]}." for name in difflib.get_close_matches(first, codes, 1))
    raise UsageError(
        f'--language "{given}" is none that the detector knows. Give ISO 639-1 codes, such as en,de,ja,zh.{close}'
    )


class Language(Rule):
    def __init__(self, wanted: list[str]) -> None:
        super().__init__("language", sorted({_UNKNOWN, *_codes_by_name().values()}))
        self._numbers = {code: 0 if code in wanted else number for number, code in enumerate(self.reasons, 1)}

    def judge(self, documents: Documents) -> tuple[Array, Documents]:
        data, edges = byte_values(documents.bodies).data, offsets(documents.bodies)
        detect, spans = _detector().detect, pairwise((edges - edges[0]).tolist())
        codes = (_identify(detect, _sample(data[start:end])) for start, end in spans)
        return np.fromiter((self._numbers[code] for code in codes), np.uint16, len(documents)), documents


def _sample(text: memoryview) -> str:
    if len(text) <= _PIECE * _PIECES:
        return str(text, "utf-8", "ignore")
    starts = (len(text) * (2 * piece + 1) // (2 * _PIECES) - _PIECE // 2 for piece in range(_PIECES))
    return " ".join(str(text[start : start + _PIECE], "utf-8", "ignore") for start in starts)


def _identify(detect: Any, sample: str) -> str:
    try:
        code: str = detect(sample, isPlainText=True, bestEffort=True)[2][0][1]
    except _detector().error:  # searching every sample for these takes longer than detecting
        code = detect(_REFUSED.sub(" ", sample), isPlainText=True, bestEffort=True)[2][0][1]
    return _USUAL_CODES.get(code, code)
