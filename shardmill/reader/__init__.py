"""Read a published dataset, or any Parquet files, into training. Loads no Prefect, Dask or tokenizer."""
