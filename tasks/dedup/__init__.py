"""The steps that find a plan's duplicates before its shards are built. `protocol.py` is the place to start."""
