"""Connect to a Dask scheduler that someone else runs, by its address or by its scheduler file."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from distributed import Client

from shardmill.errors import MissingError, ShardmillError, UsageError
from shardmill.flows.clusters.base import Cluster
from shardmill.options import RunOptions
from shardmill.storage import Location

_CONNECT_SECONDS = 15
_CLOSE_SECONDS = 2
_FILE_SECONDS = 60  # A script may start the scheduler and the build together.
_POLL_SECONDS = 0.2


@contextmanager
def join(run: RunOptions) -> Iterator[Cluster]:
    address = run.scheduler or _read_address(Location(str(run.scheduler_file)), min(run.stall_timeout, _FILE_SECONDS))
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise ShardmillError(
            f"can't connect to the Dask scheduler at {address}: {error}. Check the address, and Dask's TLS settings."
        ) from None
    try:
        yield Cluster(client)
    finally:
        with suppress(TimeoutError, OSError):
            client.close(timeout=_CLOSE_SECONDS)


def _read_address(file: Location, seconds: float) -> str:
    """Return the address in a scheduler file. Dask's own client would wait for ever for one that isn't there."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return str(json.loads(file.read())["address"])
        except MissingError:
            problem = "doesn't exist"
        except (ValueError, KeyError, TypeError):  # The scheduler may be writing it.
            problem = "has no address"
        if time.monotonic() > deadline:
            raise UsageError(f"the scheduler file {file} {problem}. Give the path that the scheduler was started with.")
        time.sleep(_POLL_SECONDS)
