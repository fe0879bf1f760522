"""What a further shard costs the processes that hand it out, and how many workers one flow keeps busy."""

import json
import resource
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import psutil

from benchmarks.bench import GPT2, SCRIPTS
from benchmarks.measure import table, verdict
from benchmarks.sleeping import SHARD_SECONDS
from shardmill.flows.clusters import settings
from shardmill.options import RunOptions
from tests.support import servers

FEW, MANY = 500, 3500
SLOTS = 1000
SHARDS_FOR_EACH_SLOT = 40
LINE = b'{"text": "' + b"A small record. " * 63 + b'A line."}\n'
SHARD_SIZE = 64 * len(LINE)  # about 64 KiB
ENV = settings.as_variables(settings.of_cluster(RunOptions())) | {"PYTHONPATH": str(Path(__file__).parents[1])}


def run(bench):
    costs = [_cost_of_a_further_shard(bench) for _ in range(bench.repeat)]
    table(
        ("CPU for a further shard", "ms"),
        *((name, verdict(1000 * median(cost[name] for cost in costs), most=3)) for name in costs[0]),
    )
    receipt = next((bench.work / "output/receipts").glob("*.json"))
    rows = []
    for workers in (SLOTS // 20, SLOTS):
        runs = [_simulate(bench, receipt, workers) for _ in range(bench.repeat)]
        busy, *cpu = (median(column) for column in zip(*runs, strict=True))
        rows.append((f"{workers:,} x {SLOTS // workers}", verdict(busy, 0.9), *(f"{1000 * each:.2f}" for each in cpu)))
    table(("sleeping workers x threads", "share busy", "ms a shard: flow", "scheduler", "workers"), *rows)


def _cpu(*processes):
    return sum(sum(psutil.Process(process.pid).cpu_times()[:2]) for process in processes)


def _cost_of_a_further_shard(bench):
    """Return the difference in CPU seconds between two real builds, for each shard that the larger has more."""
    url = bench.prefect["PREFECT_API_URL"]
    port = url.rpartition(":")[2].partition("/")[0]
    (server,) = [child for child in psutil.Process().children() if port in child.cmdline()]
    with (
        servers.dask_scheduler(env=ENV, has_dashboard=True) as (scheduler, address),
        servers.dask_worker(address, "--nworkers", 2, env=ENV),
    ):

        def used():
            flows = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            return {"the flow": flows, "Prefect's server": _cpu(server), "Dask's scheduler": _cpu(scheduler)}

        def cost(shards):
            (source := bench.empty("small") / "in.jsonl").write_bytes(LINE * 64 * shards)
            before = used()
            built = bench.build(source.parent, "--shard-size", SHARD_SIZE, "--scheduler", address, tokenizer=GPT2)
            assert built.result["shards_built"] == shards
            return {name: seconds - before[name] for name, seconds in used().items()}

        few, many = cost(FEW), cost(MANY)
    return {name: (many[name] - few[name]) / (MANY - FEW) for name in many}


def _simulate(bench, receipt, workers):
    """Return the share of the slots' time that was spent in shards, and each side's CPU seconds for a shard."""
    shards = SLOTS * SHARDS_FOR_EACH_SLOT
    (source := bench.work / "sleeping.jsonl").write_bytes(LINE * shards)
    with ExitStack() as stack:
        scheduler, address = stack.enter_context(servers.dask_scheduler(env=ENV, has_dashboard=True))
        command = [sys.executable, SCRIPTS / "sleeping_workers.py", address, workers // 2, SLOTS // workers]
        hosts = [stack.enter_context(servers.running(command, env=ENV, stdout=subprocess.PIPE)) for _ in range(2)]
        assert all(host.stdout.readline() == b"ready\n" for host in hosts)
        before = _cpu(scheduler), _cpu(*hosts)
        command = [sys.executable, SCRIPTS / "sleeping_flow.py", source, len(LINE), receipt, address]
        with servers.running(command, env=ENV | bench.prefect, stdout=subprocess.PIPE) as flow:
            result = json.loads(flow.communicate()[0])
        cpu = result["cpu"], _cpu(scheduler) - before[0], _cpu(*hosts) - before[1]
    assert result["shards"] == shards
    return shards * SHARD_SECONDS / (SLOTS * result["seconds"]), *(seconds / shards for seconds in cpu)
