"""What a Hub dataset's card says of how its files are read. Unlike the job's options, it holds for one source alone."""

import msgspec

Condition = tuple[str, str, object]
"""A column, an operator such as "==" or "in", and a value."""
Filters = tuple[tuple[Condition, ...], ...]
"""A row is a record if it meets all the conditions of any one group."""
DeclaredTypes = tuple[tuple[tuple[str, ...], str], ...]
"""The path of each column or nested field, and the family of its type, such as "number"."""


class FileSettings(msgspec.Struct, frozen=True, gc=False):
    """The first three take the place of the options of the same names."""

    delimiter: str | None = None
    no_quotes: bool = False
    encoding: str | None = None
    field: str | None = None  # The key of a JSON object under which the records lie.
    columns: tuple[str, ...] | None = None  # The only columns that the dataset has.
    filters: Filters = ()
    declared_types: DeclaredTypes = ()
    key: str = ""  # What of this goes into a shard's key. It is empty if the records are the same without it.
