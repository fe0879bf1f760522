"""What the PyTorch adapters ask of torch.distributed."""

from typing import Any

import torch.distributed

from shardmill.errors import UsageError


def is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def check_ranks_agree(own_state: dict[str, Any]) -> None:
    """Raise unless all ranks have opened the same data with the same settings. Every rank must call this."""
    states: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(states, own_state)
    first = states[0]
    for rank, state in enumerate(states):
        if state["data"] != first["data"]:
            raise UsageError(
                f"ranks 0 and {rank} opened different data: versions {_versions(first)} and {_versions(state)}. "
                "Give every rank the same, with Dataset(url, version=N)."
            )
        if state["settings"] != first["settings"]:
            raise UsageError(
                f"ranks 0 and {rank} have different settings: {first['settings']} and {state['settings']}. "
                "Give every rank the same; the stream does the dividing."
            )


def _versions(state: dict[str, Any]) -> str:
    return ", ".join(str(part["version"]) for part in state["data"])
