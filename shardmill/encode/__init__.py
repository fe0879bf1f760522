"""Text to tokens: tokenizer engines and chat templates."""
