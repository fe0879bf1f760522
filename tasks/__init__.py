"""The steps of a build as plain functions, with no Prefect or Dask in them."""
