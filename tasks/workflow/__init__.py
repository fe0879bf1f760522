"""Check and run a workflow: several builds and exports that feed each other. `protocol.py` is the place to start."""
