"""On one core: export a dataset, or only decode its Parquet with pyarrow."""

import json
import os
import sys
import time

import pyarrow.parquet as pq

import shardmill
from shardmill.options import ExportJob, RunOptions
from shardmill.tasks.export.plan import plan_export
from shardmill.tasks.export.protocol import export
from shardmill.tasks.run.executor import Executor
from shardmill.tasks.run.reporter import Reporter

what, url, output = sys.argv[1:]
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
dataset, start = shardmill.Dataset(url), time.perf_counter()
if what == "decode":
    for file in map(pq.ParquetFile, dataset.files):
        for group in range(file.num_row_groups):
            file.read_row_group(group, use_threads=False)
else:
    plan = plan_export(ExportJob(dataset=url, output=output, to=what))
    export(plan, Executor(RunOptions()), Reporter())
print(json.dumps({"rate": dataset.num_tokens / (time.perf_counter() - start)}))
