"""How duplicates are recognised. `tasks/dedup/` spreads that work over the workers."""
