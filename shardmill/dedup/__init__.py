"""How duplicates are recognised. `tasks/dedup/` spreads this work over the workers.

A *scan* of each shard notes the *keys* of its documents. All keys are then sorted. A document whose whole text is
repeated becomes a *drop*. One that shares a band of MinHashes is a *candidate*, and becomes a drop if the two
documents' *sketches* are alike. Each shard is then built with its list of drops.
"""
