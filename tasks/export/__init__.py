"""Export a version of a dataset to another trainer's files. `protocol.py` is the place to start."""
