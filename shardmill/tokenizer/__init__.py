"""Text to tokens: fetching a tokenizer, the engines that run it, and the checks on their ids.

Planning calls `fetch` and then `resolve`, once, which gives a `TokenizerSpec`. Workers encode with `encoder`, or with
`masked` where only some tokens are trained on. An *engine* is a library that runs a tokenizer.json: `reference` wraps
`tokenizers`, which defines the right ids, and `fast` wraps the faster ones.
"""
