"""Bytes to records: one module for each format, and what they share."""
