"""The batch of records that readers give and stages pass on, with its tokens and its identity."""
