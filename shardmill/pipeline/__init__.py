"""A record's way from its source to Parquet, as a row of stages. `stages/__init__.py` lists them in order."""
