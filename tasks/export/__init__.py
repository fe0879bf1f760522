"""Exporting a version to another trainer's files. `protocol.py` is the place to start."""
