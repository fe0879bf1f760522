"""Building a plan's shards and publishing them as a version. `protocol.py` is the place to start."""
