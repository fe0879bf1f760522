"""The Dask cluster that a run works on. `lazy.py` picks one of three kinds, and `base.py` says what they share.

- `local.py` starts workers on the run's own machine.
- `joined.py` connects to a scheduler that someone else runs.
- `named.py` starts the cluster class that `run.cluster` names, with `batch_jobs.py` and `job_guard.py` for Slurm and
  the like.
"""
