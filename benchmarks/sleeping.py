"""Shards that only sleep. The flow sends a real shard's work for each, and gets a real receipt back."""

import time

import msgspec

from shardmill.format.receipt import Receipt
from shardmill.tasks.build.shard import BuildShard
from shardmill.tasks.run.task import Outcome

SHARD_SECONDS = 2.5  # as long as a default shard takes a core with GPT-2


def sleep_through(work: BuildShard, receipt: Receipt, budget, on_progress):
    time.sleep(SHARD_SECONDS)
    on_progress(work.shard.size, 0)
    return Outcome(msgspec.structs.replace(receipt, key=work.shard.key))
