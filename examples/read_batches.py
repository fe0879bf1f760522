"""Read a few batches, stop, and go on from a saved state.

python examples/read_batches.py demo-output
"""

import sys
from itertools import islice

import shardmill

dataset = shardmill.Dataset(sys.argv[1])
print(dataset)

stream = shardmill.Stream(dataset, batch_size=2, seq_len=32)
for batch in islice(stream, 3):
    print(batch["input_ids"].shape, batch["input_ids"][0, :8])

resumed = shardmill.Stream(dataset, batch_size=2, seq_len=32)
resumed.load_state_dict(stream.state_dict())
print(f"Resumed after 3 of {len(stream)} batches, and read the other {len(list(resumed))}.")
