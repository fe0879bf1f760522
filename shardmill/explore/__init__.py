"""Look into a published dataset: how it was made, what it dropped, what it holds, and how its versions differ.

Nothing here writes to a dataset or prints. The commands and the browser's pages both show what these modules return.
"""

from collections.abc import Callable

OnProgress = Callable[[int, int], None]
"""Long work calls this with the stored bytes that it has gone through, and the total. It may raise to stop the work."""


def no_progress(done: int, total: int) -> None:
    pass
