"""A record's way from a source file to a Parquet row. `stages/__init__.py` lists the stages in order."""
