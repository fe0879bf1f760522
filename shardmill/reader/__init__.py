"""Read a published dataset, or any Parquet files, into training. This loads no Prefect, Dask or tokenizer.

`Dataset`, `Mix` and `Stream` are the public faces. Behind them, `order` says which samples a rank gets at each step,
`io` fetches and decodes their row groups, and `batch` puts them into arrays.
"""
