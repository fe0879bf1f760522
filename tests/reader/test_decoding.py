"""A `StreamDataset`'s function for decoding, and its ranks under tensor parallelism."""

import json
import os
import random
from itertools import islice

import numpy as np
import pytest

import shardmill
from shardmill.errors import UsageError
from tests.support.building import write
from tests.support.launch import torchrun

torch = pytest.importorskip("torch")
StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

from shardmill.torch import StreamDataset  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def augment(batch):
    draws = [random.random(), np.random.random(), torch.rand(1).item()]
    return {"ids": batch["input_ids"].tolist(), "draws": draws, "process": os.getpid()}


def decoded(dataset, workers, **options):
    return StreamDataset(dataset, 8, 16, global_batch_size=16, decode=augment, num_workers=workers, **options)


def results(batches):
    return [(batch["ids"], batch["draws"]) for batch in batches]


def test_all_workers_decode_and_the_data_is_read_once(dataset):
    plain = shardmill.Stream(dataset, 8, 16, global_batch_size=16)
    source = decoded(dataset, 3)
    before = random.getstate(), torch.get_rng_state().tolist()
    batches = list(source)
    assert [batch["ids"] for batch in batches] == [batch["input_ids"].tolist() for batch in plain]
    assert len({batch["process"] for batch in batches} - {os.getpid()}) == 3
    assert source.stats()["bytes_read"] == plain.stats()["bytes_read"]
    assert len({tuple(batch["draws"]) for batch in batches}) == len(batches)
    assert results(decoded(dataset, 0)) == results(batches)
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resume_and_a_seek_are_exact_with_any_number_of_workers(dataset, workers):
    expected = results(islice(decoded(dataset, 0, epochs=None), 60))
    loader = StatefulDataLoader(decoded(dataset, 3, epochs=None), batch_size=None)
    assert results(islice(loader, 7)) == expected[:7]
    source = decoded(dataset, workers, epochs=None)
    resumed = StatefulDataLoader(source, batch_size=None)
    resumed.load_state_dict(loader.state_dict())
    batches = iter(resumed)
    assert results(islice(batches, 30)) == expected[7:37]
    source.seek(25)
    assert results(islice(batches, 10)) == expected[50:]


def test_a_loaders_own_workers_are_not_left_idle_in_silence(dataset):
    with pytest.raises(UsageError, match="pass num_workers=2 to the StreamDataset"):
        list(torch.utils.data.DataLoader(decoded(dataset, 0), batch_size=None, num_workers=2))
    with pytest.raises(UsageError, match="num_workers is for a decode function"):
        StreamDataset(dataset, num_workers=2)


@pytest.mark.slow
def test_an_error_of_the_function_reaches_the_loop(dataset):
    with pytest.raises(ZeroDivisionError):
        list(StreamDataset(dataset, decode=lambda batch: 1 / 0, num_workers=1))


ON_A_MESH = """
import json, sys
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from shardmill import ShardmillError
from shardmill.torch import StreamDataset

def ids(group):
    try:
        return [batch["input_ids"].tolist() for batch in StreamDataset(sys.argv[1], 2, 8, group=group)]
    except ShardmillError as error:
        return str(error)

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
groups = {"mesh": mesh, "dp": mesh["dp"], "group": mesh["dp"].get_group()}
for shape, names in (((2, 2), "cp dp_shard"), ((2, 2, 1), "dp_replicate dp_shard tp"), ((2, 2), "fsdp tp")):
    groups[names] = init_device_mesh("cpu", shape, mesh_dim_names=tuple(names.split()))
with open(f"{sys.argv[2]}/{dist.get_rank()}.json", "w") as file:
    json.dump({name: ids(group) for name, group in groups.items()}, file)
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_the_processes_of_one_replica_get_the_same_batches(make_dataset, tmp_path):
    dataset = make_dataset(60, output=tmp_path / "set")
    done = torchrun(4, write(tmp_path / "mesh.py", ON_A_MESH), tmp_path / "set", tmp_path)
    assert done.returncode == 0, done.stderr

    def share(rank, world_size):
        stream = shardmill.Stream(dataset, 2, 8, rank=rank, world_size=world_size)
        return [batch["input_ids"].tolist() for batch in stream]

    for rank in range(4):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert found["mesh"] == found["dp"] == found["group"] == share(rank // 2, 2)
        assert found["cp dp_shard"] == share(rank % 2, 2)
        assert found["dp_replicate dp_shard tp"] == share(rank, 4)
        assert "unclear which dimensions" in found["fsdp tp"]


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_function_that_raises_stop_iteration_fails_the_loop(dataset, workers):
    with pytest.raises(RuntimeError, match="decode raised StopIteration"):
        list(StreamDataset(dataset, 8, 16, decode=lambda batch: next(iter([])), num_workers=workers))
