"""Text to tokens: fetching a tokenizer, the engines that run it, and the checks on their ids."""
