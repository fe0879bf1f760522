"""Building chat data beside datasets' map with apply_chat_template, each with two processes."""

import json
from functools import partial

import shardmill
from benchmarks.bench import SCRIPTS, parquet_hash
from benchmarks.measure import in_turn, table, verdict, whole

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS = (150, 600) * 3  # the characters of each message


def run(bench):
    source = _conversations(bench)

    def theirs():
        command = [bench.peer("transformers"), SCRIPTS / "chat_with_datasets.py", SMOL, source, bench.empty("theirs")]
        return bench.run([*command, bench.work / "scratch"], {"HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}, [source])

    ours = partial(bench.build, source, "--messages-column", "messages", output=bench.work / "chat", tokenizer=SMOL)
    runs = in_turn(bench.repeat, shardmill=ours, datasets=theirs)
    dataset = shardmill.Dataset(bench.work / "chat")
    assert parquet_hash(dataset.files) == parquet_hash(sorted((bench.work / "theirs").iterdir()))
    times = {name: whole(each) for name, each in runs.items()}
    table(
        (f"{len(dataset):,} conversations, with the same ids", "the whole command"),
        *((name, f"{seconds:.1f} s") for name, seconds in times.items()),
        ("times as fast", verdict(times["datasets"] / times["shardmill"], 4)),
    )


def _conversations(bench):
    folder = bench.empty("conversations")
    for path in bench.files(1):
        with open(path) as lines, open(folder / path.name, "w") as out:
            for text in (json.loads(line)["text"] for line in lines):
                for at in range(0, len(text) - sum(TURNS), sum(TURNS)):
                    parts = (text[at + sum(TURNS[:n]) : at + sum(TURNS[: n + 1])] for n in range(len(TURNS)))
                    messages = [{"role": ("user", "assistant")[n % 2], "content": p} for n, p in enumerate(parts)]
                    out.write(json.dumps({"messages": messages}, ensure_ascii=False) + "\n")
    return folder
