"""What a local worker's process runs first, in place of the main script."""

import gc
import signal

signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends Ctrl-C to us too, and it is the flow that stops us
gc.disable()  # imports make many lasting objects, and searching them for cycles only slows the start

import shardmill.flows.worker  # noqa: E402, F401

gc.freeze()
gc.enable()
