"""The models that --score can use. `files.py` finds a model's files, and each other module knows one kind of model."""

from collections.abc import Callable

Scorer = Callable[[list[str]], list[float]]
"""A loaded model. It returns a score for each text."""
