"""What a local worker's process runs first, in place of the main script."""

import gc

gc.disable()  # imports make many lasting objects, and searching them for cycles only slows the start

import shardmill.flows.worker  # noqa: E402, F401

gc.freeze()
gc.enable()
