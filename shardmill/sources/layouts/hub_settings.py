"""Honour or refuse each key of a card's config. Those keys are the parameters of one of `datasets`' readers."""

import codecs
import csv
import re
import shlex
from typing import Any

import msgspec

from shardmill.common.text import inert
from shardmill.errors import UsageError
from shardmill.options import ReadOptions
from shardmill.sources.declared_types import parse_features
from shardmill.sources.formats.row_filter import parse_filters
from shardmill.sources.layouts.hub_card import Config
from shardmill.sources.settings import FileSettings
from shardmill.storage import Location

_HARMLESS = {
    # These describe the config.
    *("description", "version", "citation", "homepage", "license", "language", "pretty_name", "tags"),
    # These tune a reader's speed.
    *("chunksize", "block_size", "batch_size", "use_threads", "engine", "memory_map", "verbose"),
    *("fragment_scan_options", "float_precision"),
    # These let `datasets` pass over what is damaged. shardmill counts or refuses that, whatever they say.
    *("on_bad_lines", "error_bad_lines", "warn_bad_lines", "on_bad_files"),
    # These say which values get a type of their own. shardmill keeps each as its file has it.
    *("keep_default_na", "na_filter", "on_mixed_types", "parse_agent_traces"),
}

_AS_WE_READ: dict[str, tuple[Any, ...]] = {
    "quotechar": ('"',),
    "doublequote": (True,),
    "skipinitialspace": (False,),
    "skip_blank_lines": (True,),
    "skiprows": (0, []),
    "skipfooter": (0,),
    "index_col": (False,),
    "decimal": (".",),
    "lineterminator": ("\n",),
    "mangle_dupe_cols": (True,),
    "dialect": ("excel",),
    "encoding_errors": ("strict",),
    "keep_linebreaks": (False,),
    "drop_metadata": (False,),
    "drop_labels": (True,),
}
"""The values of other keys that ask for what shardmill does anyway. So does a null, for any key but `header`."""

_USABLE_DELIMITER = re.compile(r'[^"\r\n\x80-\U0010ffff]')
_USUAL_DELIMITERS = (",", ";", "\t", "|")


def settings_of(config: Config, kinds: set[str | None], options: ReadOptions, root: Location) -> FileSettings | None:
    """Return how to read a config's files, which are of these `kinds`. An option that the job has comes first.

    Raise `UsageError` for a key that may change the records, and that shardmill can't follow.
    """
    settings = _SettingsReader(config, kinds, options, root).read()
    return None if settings == FileSettings() else settings


class _SettingsReader:
    """Each method takes the keys that it deals with out of the config's parameters. Any that is left is refused."""

    def __init__(self, config: Config, kinds: set[str | None], options: ReadOptions, root: Location) -> None:
        self._config = config
        self._kinds = kinds
        self._options = options
        self._root = root
        self._left = {key: value for key, value in config.parameters.items() if value is not None}

    def read(self) -> FileSettings:
        self._check_text_unit()
        self._check_header()
        settings = FileSettings(
            delimiter=self._delimiter(),
            no_quotes=self._no_quotes(),
            encoding=self._encoding(),
            field=self._field(),
            columns=self._columns(),
            filters=self._filters(),
            declared_types=self._declared_types(),
        )
        for key, value in self._left.items():
            if key not in _HARMLESS and value not in _AS_WE_READ.get(key, ()):
                raise self._refusal(key)
        return msgspec.structs.replace(settings, key=self._key(settings))

    def _key(self, settings: FileSettings) -> str:
        """Return the settings by which the same file and recipe can give other records, as text."""
        # A header shows a usual delimiter too, and with any other its columns would have other names.
        is_shown_by_header = settings.delimiter in _USUAL_DELIMITERS and not self._options.columns
        deciding = {
            "delimiter": None if is_shown_by_header else settings.delimiter,
            "no_quotes": settings.no_quotes,
            "encoding": settings.encoding,
            "field": settings.field,
            "filters": settings.filters,
            # Without a transform, the recipe names every column that is read.
            "columns": settings.columns if self._options.transform else None,
        }
        return " ".join(f"{name}={value!r}" for name, value in deciding.items() if value)

    def _refusal(self, key: str) -> UsageError:
        subset = inert(self._config.name)
        value = inert(repr(self._config.parameters[key]), 80)
        return UsageError(
            f'the card of {self._root} gives the subset "{subset}" the setting {inert(key)}: {value}, '
            "which shardmill can't follow. Load it with datasets, and build from what to_parquet writes. To read the "
            "files without the card, name them with a glob."
        )

    def _check_text_unit(self) -> None:
        sample_by = self._left.pop("sample_by", "line")
        if sample_by not in ("line", "paragraph", "document"):
            raise self._refusal("sample_by")
        text_unit = "file" if sample_by == "document" else sample_by
        if text_unit != "line" and self._options.text_unit == "line":
            raise UsageError(
                f"the card of {self._root} says that a record is a {sample_by}. Pass --text-unit {text_unit}."
            )

    def _check_header(self) -> None:
        key = "column_names" if "column_names" in self._left else "names"
        names = self._left.pop(key, None)
        self._left.pop("names", None)
        if names is not None and not isinstance(names, list):
            raise self._refusal(key)
        self._left.pop("header", None)
        header = self._config.parameters.get("header", "infer")
        # With both, the first row is a header whose names are replaced.
        if header not in ("infer", None, 0) or (header == 0 and names):
            raise self._refusal("header")
        if (names or header is None) and not self._options.columns:
            shown = shlex.quote(",".join(map(str, names))) if names else "A,B"
            raise UsageError(f"the card of {self._root} says that its files have no header. Pass --columns {shown}.")

    def _delimiter(self) -> str | None:
        key = "delimiter" if "delimiter" in self._left else "sep"
        delimiter = self._left.pop(key, None)
        self._left.pop("sep", None)
        if delimiter is None or self._options.delimiter or self._kinds.isdisjoint({"csv", "zip", None}):
            return None
        if delimiter == "\\t":  # pandas takes these two characters for an expression, and then ignores quotes.
            self._left["quoting"] = csv.QUOTE_NONE
            return "\t"
        if not isinstance(delimiter, str) or not _USABLE_DELIMITER.fullmatch(delimiter):
            raise self._refusal(key)
        return delimiter

    def _no_quotes(self) -> bool:
        quoting = self._left.pop("quoting", csv.QUOTE_MINIMAL)
        if quoting not in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONE):
            raise self._refusal("quoting")
        return quoting == csv.QUOTE_NONE and not self._options.no_quotes

    def _encoding(self) -> str | None:
        try:
            encoding = codecs.lookup(self._left.pop("encoding", "utf-8")).name
        except (LookupError, TypeError):
            raise self._refusal("encoding") from None
        return None if encoding in ("utf-8", "utf-8-sig") or self._options.encoding else encoding

    def _field(self) -> str | None:
        field = self._left.pop("field", None)
        if field is not None and (not isinstance(field, str) or not self._kinds <= {"json", "zip"}):
            raise self._refusal("field")
        return field

    def _columns(self) -> tuple[str, ...] | None:
        key = "usecols" if "csv" in self._kinds else "columns"
        columns = self._left.pop(key, None)
        if columns is None and "csv" in self._kinds and isinstance(self._left.get("features"), list):
            key = "features"  # They choose among a CSV file's columns.
            columns = [feature.get("name") for feature in self._left[key] if isinstance(feature, dict)]
        if columns is None:
            return None
        is_list_of_names = isinstance(columns, list) and all(isinstance(name, str) for name in columns)
        if not columns or not is_list_of_names or not self._kinds <= {"csv", "parquet"}:
            raise self._refusal(key)
        return tuple(columns)

    def _filters(self) -> tuple[Any, ...]:
        if "filters" not in self._left:
            return ()
        filters = parse_filters(self._left.pop("filters"))
        if filters is None or self._kinds != {"parquet"}:
            raise self._refusal("filters")
        return filters

    def _declared_types(self) -> tuple[Any, ...]:
        features = self._left.pop("features", None)
        if features is not None and not isinstance(features, list):
            raise self._refusal("features")
        return parse_features(features or self._config.features)
