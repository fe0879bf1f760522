"""One numbering for the row groups of several datasets, so that a window of a Mix can name each by an integer."""

from bisect import bisect_right
from itertools import accumulate

from shardmill.reader.order.part import Part


class NumberedGroups:
    """The row groups of some parts of a stream, numbered as one series: first those of one part, then the next's."""

    def __init__(self, parts: list[Part]) -> None:
        self.parts = parts
        counts = [len(part.catalog.sizes) for part in parts]
        self._first_numbers = list(accumulate(counts, initial=0))

    def numbers_of(self, part_index: int) -> range:
        """Return the numbers that one part's row groups have in the series."""
        return range(self._first_numbers[part_index], self._first_numbers[part_index + 1])

    def locate(self, number: int) -> tuple[Part, int]:
        """Return the part that a row group belongs to, and the group's number within that part."""
        part_index = bisect_right(self._first_numbers, number) - 1
        return self.parts[part_index], number - self._first_numbers[part_index]

    def decoded_bytes(self, number: int) -> int:
        part, group = self.locate(number)
        return int(part.catalog.sizes[group])

    def least_memory(self, number: int) -> int:
        """Return the bytes of the memory limit that a row group takes when it decides how long a window can be."""
        part, group = self.locate(number)
        return int(part.least_memory[group])

    def full_memory(self, number: int) -> int:
        """Return the bytes that a row group and the index of its rows take together. This limits reading ahead."""
        part, group = self.locate(number)
        return int(part.catalog.sizes[group] + part.catalog.rows[group] * part.row_overhead)
