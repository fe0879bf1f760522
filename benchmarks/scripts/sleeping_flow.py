"""Run the step that builds a job's shards as a flow, with work that only sleeps: SOURCE SHARD_SIZE RECEIPT ADDRESS."""

import json
import sys
import time
from functools import partial
from pathlib import Path

import msgspec

from benchmarks.bench import GPT2
from benchmarks.sleeping import sleep_through
from shardmill.flows.definitions import build_dataset
from shardmill.flows.executor import DaskExecutor
from shardmill.flows.runs import run_as
from shardmill.format.receipt import Receipt
from shardmill.options import make_job
from shardmill.tasks.build.steps import BuildShards
from shardmill.tasks.plan.planner import make_plan
from shardmill.tasks.run.executor import Requirements
from shardmill.tasks.run.reporter import Reporter
from shardmill.tasks.run.step import Stats, run_step

source, shard_size, receipt_file, address = sys.argv[1:]
receipt = msgspec.json.decode(Path(receipt_file).read_bytes(), type=Receipt)
options = {"read": {"shard_size": shard_size}, "run": {"scheduler": address}}
job = make_job({"sources": [source], "output": f"{source}.unused", "tokenizer": GPT2, **options})


class SleepThroughShards(BuildShards):
    def work(self, unit):
        return partial(sleep_through, super().work(unit), receipt)


def body(reporter):
    step, stats = SleepThroughShards(make_plan(job), Requirements(reads=[]), reporter), Stats()
    cpu_before = time.process_time()
    run_step(step, DaskExecutor(job.run, reporter), stats)
    return {"shards": len(stats.keys), "seconds": stats.seconds, "cpu": time.process_time() - cpu_before}


print(json.dumps(run_as(build_dataset, dict(job), Reporter(), body)))
