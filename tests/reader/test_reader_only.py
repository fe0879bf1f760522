"""A training node has few packages. SHARDMILL_READER may name the Python of such an install."""

import os
import subprocess
import sys

import shardmill

SCRIPT = """
import sys
sys.modules.update(dict.fromkeys("click dask distributed jinja2 prefect psutil pydantic rich tokenizers yaml".split()))
import shardmill
stream = shardmill.Stream(shardmill.Mix({sys.argv[1]: 1}), 2, 8, columns=["input_ids", "labels"])
stream.continue_from(shardmill.Stream(sys.argv[1], 4, 8).state_dict())
print(sum(int(batch["input_ids"].sum()) for batch in stream))
import shardmill.flows
for needs_more in (lambda: shardmill.Dataset(sys.argv[1]).decode(0), lambda: shardmill.flows.build_dataset):
    try:
        needs_more()
    except shardmill.ShardmillError as error:
        print(str(error).rpartition(": ")[2])
"""


def test_reading_needs_nothing_of_building(make_dataset, s3, tmp_path):
    total = sum(int(batch["input_ids"].sum()) for batch in shardmill.Stream(make_dataset(40, output=s3), 2, 8))
    command = [os.environ.get("SHARDMILL_READER", sys.executable), "-c", SCRIPT, s3]
    lines = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert lines == [str(total), "pip install tokenizers", "pip install ."]
