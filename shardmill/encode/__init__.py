"""Records to token rows: tokenizer engines, chat templates and packing."""
