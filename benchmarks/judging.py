"""Scoring beside a bare loop, and decontamination beside Ai2's decon. The corpus should be web text."""

import json
import shutil
import sys
from functools import partial

import fasttext

from benchmarks.bench import SCRIPTS
from benchmarks.measure import MIB, in_turn, mib, reported, table, verdict, whole
from benchmarks.synthetic import unrepeated

SIZE = 1000 * MIB
TEST_ITEMS = 20_000


def run(bench):
    texts = [json.loads(line)["text"] for path in bench.files(1) for line in path.read_bytes().splitlines()]
    source = unrepeated(bench.empty("web"), texts, SIZE)
    _score(bench, texts, source)
    _decontaminate(bench, source)


def _compare(title, runs, least):
    ours, theirs = runs.values()
    table(
        (f"{title}, {mib(SIZE)}", "seconds", "MB/s", "largest process"),
        *((name, f"{whole(r):.1f}", f"{SIZE / whole(r) / 1e6:.1f}", mib(r[0].largest)) for name, r in runs.items()),
    )
    table(
        ("ratio of rates", "measured"),
        ("the whole command", verdict(whole(theirs) / whole(ours), least)),
        ("without shardmill's start-up", verdict(whole(theirs) / reported(ours), least)),
    )


def _score(bench, texts, source):
    """The model has word bigrams, at fastText's default size. Its labels mean nothing."""
    examples, model = bench.work / "examples.txt", bench.work / "model.bin"
    examples.write_text("".join(f"__label__{n % 2} {' '.join(text.split())}\n" for n, text in enumerate(texts)))
    fasttext.train_supervised(str(examples), wordNgrams=2, epoch=1, thread=1, verbose=0).save_model(str(model))
    runs = in_turn(
        bench.repeat,
        shardmill=partial(bench.build, source, "--score", f"q={model}:1", "--worker-memory", "2GiB", tokenizer=None),
        bare=partial(bench.run, [sys.executable, SCRIPTS / "score_with_fasttext.py", source, model], inputs=[source]),
    )
    _compare("fastText", runs, least=0.9)


def _decontaminate(bench, source):
    python = sys.executable if sys.version_info >= (3, 12) else shutil.which("python3.12")
    if python is None:
        print("Skipped decon, which needs Python 3.12.")
        return
    # Most items are runs of the corpus's words backwards, which it doesn't have. One in a hundred is copied from it.
    documents = [json.loads(line)["text"].split() for line in (source / "000.jsonl").read_bytes().splitlines()]
    runs_of_words = [words[start : start + 40] for words in documents for start in range(0, len(words) - 40, 200)]
    evals = bench.empty("evals")
    with open(evals / "test.jsonl", "w") as file:
        for number, words in enumerate(runs_of_words[:TEST_ITEMS]):
            fields = {"eval_key": "test", "eval_instance_index": number, "doc_id": number, "fingerprint": str(number)}
            print(json.dumps({"question": " ".join(words[::-1] if number % 100 else words)} | fields), file=file)
    theirs = [
        bench.peer("decon", python),
        SCRIPTS / "find_with_decon.py",
        source,
        evals,
        bench.work / "scratch/reports",
    ]
    runs = in_turn(
        bench.repeat,
        shardmill=partial(bench.build, source, "--decontaminate", evals, tokenizer=None),
        decon=partial(bench.run, theirs, inputs=[source]),
    )
    _compare("decontamination", runs, least=1)
