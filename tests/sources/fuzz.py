"""A fuzzer for the CSV and JSON cutters: `python -m tests.sources.fuzz ROUNDS FIRST_SEED`.

A sound file is damaged at random. Whatever it has become, any shards and any chunks must give the rows and as many
rejects as one uncut read does, or fail if that does.
"""

import csv
import io
import json
import random
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from shardmill.errors import ShardmillError
from shardmill.records.batch import Records, as_list
from shardmill.sources import content
from shardmill.sources.read import read_range
from shardmill.tasks.plan.planner import make_plan
from tests.support.building import job, ready_shards, write

_PARTS = ["a", " ", ",", '"', "\n", "\r\n", "\r", "\\", "{", "}", "[", "]", ":", "é", "\ufeff", "x" * 40]
_INSERTED = [part.encode() for part in _PARTS] + [b"\xff", b'""', b'","']


def _csv(texts, chance):
    out = io.StringIO()
    csv.writer(out, lineterminator=chance.choice(["\n", "\r\n"])).writerows(enumerate(texts))
    return "id,text\n", out.getvalue()


FORMATS = {
    # name: a start that is left alone, and the rest
    "a.csv": _csv,
    "a.jsonl": lambda texts, _: (
        '{"text": ""}\n',
        "\n".join(json.dumps({"text": t}, ensure_ascii=False) for t in texts),
    ),
    "a.json": lambda texts, chance: (
        '[{"text": ""},',
        json.dumps([{"text": t} for t in texts], indent=chance.choice([None, 1]))[1:],
    ),
}


def _read(source, shard_size, chunk, limit):
    texts, rejects = [], 0
    options = {"keep": ["text:string"], "delimiter": ",", "shard_size": shard_size, "max_record_size": limit}
    try:
        with patch.object(content, "CHUNK", chunk):
            plan = make_plan(job(source, source.parent / "out", **options))
            for (span,) in (shard.ranges for shard in ready_shards(plan)):
                for item in read_range(plan.open(span.file), span, plan.recipe.request):
                    texts += as_list(item.columns["text"]) if isinstance(item, Records) else []
                    rejects += not isinstance(item, Records)
    except ShardmillError:
        return None
    return texts, rejects


def check(name, seed):
    chance = random.Random(seed)
    texts = ["".join(chance.choices(_PARTS, k=chance.randrange(8))) for _ in range(chance.randint(1, 12))]
    start, rest = FORMATS[name](texts, chance)
    data = bytearray(rest.encode())
    for _ in range(chance.randrange(4)):
        at = chance.randrange(len(data) + 1)
        data[at : at + chance.choice([0, 0, 1, 5])] = chance.choice([b"", *_INSERTED])
    limit = chance.choice([60, 10_000])
    with tempfile.TemporaryDirectory() as folder:
        source = write(Path(folder, name), start.encode() + data)
        whole = _read(source, 10**6, 10**6, limit)
        for _ in range(2):
            shard_size, chunk = chance.randint(20, 200), chance.randint(1, 90)
            assert _read(source, shard_size, chunk, limit) == whole, (name, seed, shard_size, chunk, limit, bytes(data))


if __name__ == "__main__":
    rounds, first = map(int, sys.argv[1:])
    for seed in range(first, first + rounds):
        for name in FORMATS:
            check(name, seed)
    print(f"{rounds:,} files of each of {len(FORMATS)} formats read the same in parts.")
