"""How duplicates are recognised. `tasks/dedup/` spreads this work over the workers.

A *scan* of each shard notes the *keys* of its documents. All keys are then sorted, and each document that isn't the
first with one of its keys becomes a *drop*. Each shard is then built with its list of drops.
"""
