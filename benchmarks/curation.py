"""Filters and near-deduplication beside datatrove's, each with two processes. The corpus should be web text."""

import json
import random
import subprocess
from collections import Counter, defaultdict
from functools import partial
from itertools import combinations

import matplotlib.figure
import numpy as np
import pyarrow.parquet as pq
import regex

import shardmill
from benchmarks.bench import SCRIPTS
from benchmarks.measure import MIB, folder_size, in_turn, mib, reported, table, verdict, whole
from benchmarks.synthetic import short_documents, unrepeated
from shardmill.format.manifest import read_manifest
from shardmill.storage import Location

FILTERS = ("gopher", "fineweb", "c4")
UNCONFIRMED = "243237c"
LARGE, SMALL = 2000 * MIB, 8 * MIB


def run(bench):
    texts = [json.loads(line)["text"] for path in bench.files(1) for line in path.read_bytes().splitlines()]
    texts = random.Random(0).sample(texts, min(len(texts), 3000))
    _check_verdicts(bench, texts)
    _check_duplicates(bench, texts)
    _race(bench, texts)
    _grow(bench, texts)


def _write(folder, texts, files=2):
    for file in range(files):
        rows = list(enumerate(texts))[file * len(texts) // files : (file + 1) * len(texts) // files]
        (folder / f"{file}.jsonl").write_text("".join(json.dumps({"id": str(n), "text": t}) + "\n" for n, t in rows))
    return folder


def _kept(bench, source, *flags):
    bench.build(source, *flags, output=(output := bench.empty("kept")), tokenizer=None)
    rows = pq.read_table(shardmill.Dataset(output).files).to_pylist()
    return {int(row["id"]): row["text"] for row in rows}


def _datatrove(bench, source, *what):
    command = [bench.peer("curation"), SCRIPTS / "curate_with_datatrove.py", source, bench.empty("theirs")]
    return bench.run([*command, bench.work / "scratch", *what], inputs=[source])


def _check_verdicts(bench, texts):
    source, rows = _write(bench.empty("pages"), texts), []
    for name in FILTERS:
        _datatrove(bench, source, name)
        lines = [line for path in (bench.work / "theirs").iterdir() for line in path.read_bytes().splitlines()]
        theirs, ours = {int(r["id"]): r["text"] for r in map(json.loads, lines)}, _kept(bench, source, "--filter", name)
        same = sum(theirs.get(number) == ours.get(number) for number in range(len(texts)))
        rows.append((name, len(ours), verdict(same / len(texts), 0.98, digits=4)))
    table((f"of {len(texts):,} texts", "kept", "with datatrove's verdict and text"), *rows)


def _check_duplicates(bench, texts):
    """Each pair is built with a mark of its own in every word, so that no third text can take the credit."""
    assert list(_kept(bench, _write(bench.empty("pages"), texts), "--dedup", "exact").values()) == [
        *dict.fromkeys(texts)
    ]
    texts = [text for text in dict.fromkeys(texts) if " the " in text]
    words = [regex.findall(r"\w+", text.lower()) for text in texts]
    shingles = [set(zip(*(w[start:] for start in range(5)), strict=False)) for w in words]
    having = defaultdict(list)
    for number, own in enumerate(shingles):
        for shingle in sorted(own)[::16]:
            having[shingle].append(number)
    pairs = sorted({pair for numbers in having.values() if len(numbers) < 30 for pair in combinations(numbers, 2)})
    similar = {(a, b): len(shingles[a] & shingles[b]) / len(shingles[a] | shingles[b]) for a, b in pairs}
    high, low = ([pair for pair in pairs if a < similar[pair] < b] for a, b in ((0.85, 2), (0.1, 0.4)))
    chosen = [*random.Random(0).sample(high, min(len(high), 2000)), *low[:2000]]
    marked = [regex.sub(r"\w+", rf"\g<0>x{n}", texts[one]) for n, pair in enumerate(chosen) for one in pair]
    kept = _kept(bench, _write(bench.empty("pages"), marked), "--dedup", "near")
    taken = Counter((similar[pair] > 0.85, 2 * n + 1 not in kept) for n, pair in enumerate(chosen))
    counts = [taken[kind, True] + taken[kind, False] for kind in (True, False)]
    table(
        ("Jaccard similarity", "pairs", "share taken for duplicates"),
        ("over 0.85", counts[0], verdict(taken[True, True] / counts[0], 0.98, digits=4)),
        ("0.1 to 0.4", counts[1], verdict(taken[False, True] / counts[1], most=0.01, digits=4)),
    )


def _race(bench, texts):
    texts = list(_kept(bench, _write(bench.empty("pages"), texts), "--dedup", "near").values())
    large, small = (unrepeated(bench.empty(f"web-{size}"), texts, size) for size in (LARGE, SMALL))
    first = [json.loads(line)["text"] for line in (large / "000.jsonl").read_bytes().splitlines()[::150]]
    evals = _write(bench.empty("evals"), [" ".join(text.split()[50:90]) for text in first], 1)
    filters = ["--filter", ",".join(FILTERS)]
    every = [*filters, "--dedup", "near", "--language", "en", "--decontaminate", evals]
    tiny = _write(bench.empty("tiny"), texts[:40])
    runs = in_turn(
        bench.repeat,
        start_up=partial(bench.build, tiny, *filters, "--shard-size", "64KiB", tokenizer=None),
        filters=partial(bench.build, large, *filters, tokenizer=None),
        their_filters=partial(_datatrove, bench, small, *FILTERS),
        near=partial(bench.build, large, "--dedup", "near", tokenizer=None),
        their_near=partial(_datatrove, bench, small, "near"),
        plain=partial(bench.build, large),
        every=partial(bench.build, large, *every, output=bench.work / "curated"),
    )
    size = {name: folder_size(small if "their" in name else tiny if name == "start_up" else large) for name in runs}
    rate = {name: size[name] / whole(each) / 1e6 for name, each in runs.items()}
    table(
        ("the whole command", "input", "seconds", "MB/s", "largest process"),
        *(
            (n, mib(size[n]), f"{whole(r):.1f}", f"{rate[n]:.3f}", mib(max(x.largest for x in r)))
            for n, r in runs.items()
        ),
    )
    table(
        ("ratio of rates", "measured"),
        ("filters, over datatrove's", verdict(rate["filters"] / rate["their_filters"], 50)),
        ("near-deduplication, over datatrove's", verdict(rate["near"] / rate["their_near"], 50)),
        ("all flags, over a plain build", verdict(rate["every"] / rate["plain"], 0.25)),
    )
    draw_funnel(read_manifest(Location(bench.work / "curated")).funnel, bench.work / "funnel.png")


def _grow(bench, texts):
    sources = {count: short_documents(bench.empty(f"short-{count}"), texts, count) for count in (10**6, 10**7)}
    build = partial(bench.build, tokenizer=None, output=bench.work / "short")
    runs = in_turn(bench.repeat, **{f"{n:,}": partial(build, s, "--dedup", "near") for n, s in sources.items()})
    table(
        ("short documents", "dropped", "the whole command", "without start-up", "a worker's peak"),
        *(
            (
                n,
                r[0].result["dropped"],
                f"{whole(r):.1f} s",
                f"{reported(r):.1f} s",
                mib(reported(r, "peak_worker_memory")),
            )
            for n, r in runs.items()
        ),
    )
    few, many = runs.values()
    table(
        ("at ten times the documents", "measured"),
        ("times as long", verdict(whole(many) / whole(few), most=12)),
        ("the same without start-up", verdict(reported(many) / reported(few), most=12)),
        ("sidecar bytes a document", f"{folder_size(bench.work / 'short/curation') / 10**7:.0f}"),
    )
    _compare_with_unconfirmed(bench, partial(build, sources[10**7], "--dedup", "near"), sources[10**6])


def _compare_with_unconfirmed(bench, build, small_source):
    """The release of format 2 took one shared band for proof. It is taken from this repository's history."""
    earlier = bench.empty("earlier")
    archive = subprocess.check_output(["git", "archive", UNCONFIRMED], cwd=SCRIPTS.parents[1])
    subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
    env = {"PYTHONPATH": str(earlier)}
    bench.build(small_source, "--dedup", "near", tokenizer=None, env=env)  # This compiles its loops.
    runs = in_turn(bench.repeat, confirmed=build, unconfirmed=partial(build, env=env))
    seconds = {name: whole(each) for name, each in runs.items()}
    table(
        ("confirmed", "unconfirmed", "ratio of rates"),
        (*(f"{one:.1f} s" for one in seconds.values()), verdict(seconds["unconfirmed"] / seconds["confirmed"], 0.7)),
    )


def draw_funnel(funnel, path):
    figure = matplotlib.figure.Figure(figsize=(7, 3), layout="constrained")
    axes, names = figure.subplots(), ["read", *(f"after {stage.stage}" for stage in funnel)]
    counts = np.array([funnel[0].documents_in, *(stage.documents_out for stage in funnel)])
    axes.bar_label(axes.barh(names, counts), [f"{n:,}" for n in counts], label_type="center", color="white")
    lost = axes.barh(names[1:], -np.diff(counts), left=counts[1:], color="lightgrey")
    axes.bar_label(lost, [f" mostly {s.dropped[0].reason}" if s.dropped else "" for s in funnel], fontsize=8)
    axes.set(xlim=(0, 1.7 * counts[0]), xticks=[], title="Documents left after each stage")
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=110)
    print(f"The funnel: {path}")
