"""Tell from its start whether a file of a repository is text that may be published."""

import codecs
import re

BINARY = "they are binary"

_CONTROL_BYTE = re.compile(rb"[\x01-\x08\x0e-\x19\x1c-\x1f]")
_PDF_MAGIC = b"%PDF-"
# The key follows on the next line, or in JSON after an escaped line end. Code that only names the header has none.
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY( BLOCK)?-----(\s|\\[rn])+(Proc-Type:|[A-Za-z0-9+/]{40})")


def why_passed_over(text: bytes) -> str | None:
    """Return why a file that starts with this UTF-8 is no record, or None if it is one.

    Text in a legacy encoding is not binary. It will be rejected, with a reason that names --encoding.
    """
    if b"\0" in text or text.startswith(_PDF_MAGIC) or (_CONTROL_BYTE.search(text) and not _is_utf8(text)):
        return BINARY
    if _PRIVATE_KEY.search(text):
        return "they hold private keys"
    return None


def _is_utf8(start: bytes) -> bool:
    """Return whether these bytes are UTF-8, but for a last character that may be cut off."""
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return False
    return True
