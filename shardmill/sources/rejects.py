"""The kinds of rejected record that a caller can tell apart, so that none has to read a reject's reason."""

from shardmill.format.receipt import Reject


class MissingField(Reject, kw_only=True):
    """A record lacks a field that every record must have."""

    column: str  # the name that was asked for


class NotUtf8(Reject):
    """A record's bytes are not valid UTF-8."""
