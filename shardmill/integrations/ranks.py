"""What the PyTorch adapters ask of torch.distributed.

A *replica* is one copy of the model, which tensor, context or pipeline parallelism may spread over several processes.
All of those need the same batches, so a stream's rank is the number of the replica.
"""

import re
from typing import Any, NamedTuple

import torch.distributed

from shardmill.errors import UsageError

_DATA_DIMENSION = re.compile(r"(dp|data|data_parallel)(_replicate|_shard)?|ddp|batch|replicate|shard")
_MODEL_DIMENSION = re.compile(r"tp|cp|sp|pp|(tensor|context|sequence|pipeline|model)(_parallel)?")


class Replica(NamedTuple):
    """This process's place among the replicas."""

    rank: int
    world_size: int
    groups: list[Any]  # The process groups within which all must have opened the same data.


def is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def replica_in(group: Any) -> Replica:
    """Return this process's replica by a data-parallel process group or a device mesh. None means all processes."""
    if not hasattr(group, "mesh_dim_names"):
        rank = torch.distributed.get_rank(group)
        if rank < 0:
            raise UsageError("this process is not in the group. Pass each process its own data-parallel group.")
        return Replica(rank, torch.distributed.get_world_size(group), [group])

    rank = 0
    world_size = 1
    for dimension in _data_dimensions(group):
        rank = rank * group.size(dimension) + group.get_local_rank(dimension)
        world_size *= group.size(dimension)
    return Replica(rank, world_size, group.get_all_groups())


def _data_dimensions(mesh: Any) -> list[int]:
    """Return the dimensions of a mesh along which processes get different batches."""
    if mesh.mesh_dim_names is None and mesh.ndim == 1:
        return [0]
    names = [name.lower() for name in mesh.mesh_dim_names or ()]
    data = [number for number, name in enumerate(names) if _DATA_DIMENSION.fullmatch(name)]
    model = [name for name in names if _MODEL_DIMENSION.fullmatch(name)]
    if len(data) + len(model) < mesh.ndim:  # A name such as "fsdp" may take in context parallelism.
        raise UsageError(
            f"it is unclear which dimensions of this mesh, {mesh.mesh_dim_names}, are data-parallel. Name them dp, "
            'dp_replicate or dp_shard, and the others tp, cp, sp or pp. Or pass the group, as mesh["NAME"].get_group().'
        )
    return data


def check_ranks_agree(own_state: dict[str, Any], group: Any) -> None:
    """Raise unless a group's ranks have opened the same data with the same settings. Each of them must call this."""
    states: list[Any] = [None] * torch.distributed.get_world_size(group)
    torch.distributed.all_gather_object(states, (torch.distributed.get_rank(), own_state), group=group)
    first_rank, first = states[0]
    for rank, state in states:
        if state["data"] != first["data"] or state.get("legs") != first.get("legs"):
            raise UsageError(
                f"ranks {first_rank} and {rank} opened different data: versions {_versions(first)} and "
                f"{_versions(state)}. Give every rank the same, with Dataset(url, version=N)."
            )
        if state["settings"] != first["settings"]:
            raise UsageError(
                f"ranks {first_rank} and {rank} have different settings: {first['settings']} and {state['settings']}. "
                "Give every rank the same; the stream does the dividing."
            )


def _versions(state: dict[str, Any]) -> str:
    return ", ".join(str(part["version"]) for leg in state.get("legs", [state]) for part in leg["data"])
