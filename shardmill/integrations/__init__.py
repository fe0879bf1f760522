"""The adapters that give streams to training frameworks. Each module needs its own framework installed.

`torch` and `tensorflow` wrap a `Stream`, through its public methods and its `StreamCore`. `lightning` and `trainer`
(for Hugging Face) build on `torch`. `guards` refuses the ways of training that would need an adapter and have none.
"""
