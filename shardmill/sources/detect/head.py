"""The start of a text file, from which its format is guessed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TextHead:
    """Up to 64 KiB from the start of a text file, as UTF-8 with no BOM."""

    url: str
    data: bytes
    is_whole: bool  # Whether this is all of the file. If not, its last line may be cut off.

    @property
    def newline(self) -> bytes:
        """The byte that ends a line. It is CR only in a file that has CRs and no LF."""
        # A CR at the very end of a head that is cut off may be half of a CRLF.
        certain = self.data if self.is_whole else self.data[:-1]
        return b"\r" if b"\r" in certain and b"\n" not in self.data else b"\n"
