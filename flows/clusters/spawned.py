"""A local Dask worker's process runs this module first, in place of the main script of whoever started it."""

import gc
import signal

# A terminal sends Ctrl-C to the workers too, but it is the flow that must stop them.
signal.signal(signal.SIGINT, signal.SIG_IGN)

# Imports make many lasting objects, and searching them for cycles only slows the start.
gc.disable()

import shardmill.flows.worker  # noqa: E402, F401

gc.freeze()
gc.set_threshold(50_000)  # A batch of parsed records is many objects too, and has no cycles.
gc.enable()
