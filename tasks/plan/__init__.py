"""Planning turns a job into a recipe and a list of shards. It writes nothing. `planner.py` is the place to start."""
