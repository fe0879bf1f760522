"""What building, verifying and collecting garbage are, as plain functions with no Prefect or Dask in them."""
