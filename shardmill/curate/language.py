"""Detect the language of texts, with CLD2."""

import difflib
import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any

import pyarrow as pa

from shardmill.errors import UsageError, import_extra
from shardmill.format.arrays import byte_values, offsets

_UNKNOWN = "unknown"

# A long text is judged by the middle of each of its thirds, since pages open and end with menus.
_EXCERPTS = 3
_EXCERPT_BYTES = 400

_OURS_FOR_CLD2_CODE = {"iw": "he", "jw": "jv", "zh-Hant": "zh", "un": _UNKNOWN, "xxx": _UNKNOWN}
"""The codes that we use in place of CLD2's own."""
_OURS_FOR_USER_CODE = {"nb": "no", "fil": "tl", "iw": "he", "jw": "jv"}
"""The codes that we use in place of others that a user may give."""

_NONCHARACTERS = "".join(chr(plane * 0x10000 + last) for plane in range(17) for last in (0xFFFE, 0xFFFF))
_REFUSED_BY_CLD2 = re.compile(f"[\x00-\x08\x0b\x0e-\x1f\x7f-\x9f\ufdd0-\ufdef{_NONCHARACTERS}]")


def language_code(given: str) -> str:
    """Return our code for a language that a user gave as a code, such as en or pt-BR, or by its English name."""
    detectable = {name.lower() for name in _cld2().DETECTED_LANGUAGES}
    codes = {name: code for name, code in _codes_by_name().items() if name in detectable}
    codes[_UNKNOWN] = _UNKNOWN
    without_region = re.split("[-_]", given.lower())[0]
    code = codes.get(given.lower()) or _OURS_FOR_USER_CODE.get(without_region, without_region)
    if code in codes.values():
        return code
    close = difflib.get_close_matches(without_region, codes, 1)
    hint = f" {close[0].title()} is {codes[close[0]]}." if close else ""
    raise UsageError(
        f'--language "{given}" is none that the detector knows. Give ISO 639-1 codes, such as en,de,ja,zh.{hint}'
    )


def language_name(code: str) -> str | None:
    """Return the English name of a language that was detected, or None for `unknown`."""
    names = [name for name, its_code in _codes_by_name().items() if its_code == code and code != _UNKNOWN]
    return min(names, key=len).replace("_", " ").title() if names else None


def all_codes() -> list[str]:
    """Return every code that `detect_languages` can give, in order."""
    return sorted({_UNKNOWN, *_codes_by_name().values()})


def detect_languages(texts: pa.Array) -> Iterator[str]:
    """Yield the code of each text's language."""
    cld2 = _cld2()
    data = byte_values(texts).data
    edges = offsets(texts)
    for start, end in pairwise((edges - edges[0]).tolist()):
        sample = _sample(data[start:end])
        try:
            code = _likeliest(cld2, sample)
        except cld2.error:  # Searching every sample for refused characters would take longer than detecting does.
            code = _likeliest(cld2, _REFUSED_BY_CLD2.sub(" ", sample))
        yield _OURS_FOR_CLD2_CODE.get(code, code)


def _likeliest(cld2: Any, sample: str) -> str:
    _, _, languages = cld2.detect(sample, isPlainText=True, bestEffort=True)
    _name, code, _percent, _score = languages[0]
    return str(code)


def _sample(text: memoryview) -> str:
    """Return a short text whole, or excerpts of a long one. A character that a cut divides is left out."""
    if len(text) <= _EXCERPT_BYTES * _EXCERPTS:
        return str(text, "utf-8", "ignore")
    excerpts = []
    for number in range(_EXCERPTS):
        middle = len(text) * (2 * number + 1) // (2 * _EXCERPTS)
        start = middle - _EXCERPT_BYTES // 2
        excerpts.append(str(text[start : start + _EXCERPT_BYTES], "utf-8", "ignore"))
    return " ".join(excerpts)


def _cld2() -> Any:
    return import_extra("pycld2", "curate", "--language uses CLD2")


@cache
def _codes_by_name() -> dict[str, str]:
    return {name.lower(): _OURS_FOR_CLD2_CODE.get(code, code) for name, code in _cld2().LANGUAGES}
