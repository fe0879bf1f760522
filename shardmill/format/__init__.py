"""The stored format: all that the writer and the reader share. docs/format.md describes it."""
