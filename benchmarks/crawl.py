"""From a crawl to clean text, beside datatrove's FineWeb pipeline. It needs --pages."""

import json
import re
import string
from collections import Counter
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

import shardmill
from benchmarks.bench import SCRIPTS
from benchmarks.measure import in_turn, mib, table, verdict, whole
from tests.support.crawls import response

COPIES = 20
FINEWEB = ["--filter", "gopher,c4,fineweb", "--threshold", "no_terminal_punct=off", "--dedup", "near", "--mask-pii"]


def run(bench):
    if not bench.pages:
        print("Skipped: pass --pages, a file of JSON Lines with each page's html and its main text.")
        return
    pages = [json.loads(line) for line in pa.input_stream(str(bench.pages)).read().splitlines()]
    _check_main_text(bench, pages)
    _race(bench, pages)


def _crawl(folder, htmls, files):
    for file in range(files):
        responses = (response(html, f"https://example.org/{n}") for n, html in enumerate(htmls) if n % files == file)
        (folder / f"{file}.warc.gz").write_bytes(b"".join(responses))
    return folder


def _f1(text, truth):
    found, wanted = (Counter(re.findall(r"\w+", one.lower())) for one in (text, truth))
    return 2 * (found & wanted).total() / max(found.total() + wanted.total(), 1)


def _check_main_text(bench, pages):
    source = _crawl(bench.empty("pages"), [page["html"] for page in pages], files=2)
    rows = []
    for library in ("resiliparse", "trafilatura"):
        bench.build(source, "--extract", library, output=(output := bench.empty("kept")), tokenizer=None)
        stored = pq.read_table(shardmill.Dataset(output).files).to_pylist()
        texts = {int(row["url"].rpartition("/")[2]): row["text"] for row in stored}
        mean = sum(_f1(texts.get(number, ""), page["main"]) for number, page in enumerate(pages)) / len(pages)
        rows.append((library, verdict(mean, 0.8, digits=3) if library == "resiliparse" else f"{mean:.3f}"))
    table((f"on {len(pages):,} pages", "mean word F1"), *rows)


def _marked(html, letter):
    """Return a page with a letter added to each longer word of its text, so that it is no duplicate."""
    return re.sub(r">[^<{]+<", lambda text: re.sub(r"(?<= )[a-z]{5,}(?= )", rf"\g<0>{letter}", text[0]), html)


def _race(bench, pages):
    htmls = [_marked(page["html"], letter) for letter in string.ascii_lowercase[:COPIES] for page in pages]
    source = _crawl(bench.empty("crawl"), htmls, files=4)
    theirs = [bench.peer("fineweb"), SCRIPTS / "fineweb_with_datatrove.py", source, bench.empty("theirs")]
    ours = partial(bench.build, source, *FINEWEB, tokenizer=None)
    runs = in_turn(bench.repeat, resiliparse=ours)
    runs |= in_turn(
        1,
        trafilatura=partial(ours, "--extract", "trafilatura"),
        datatrove=partial(bench.run, [*theirs, bench.work / "scratch"], inputs=[source]),
    )
    kept = {name: each[0].result.get("rows") for name, each in runs.items()}
    kept["datatrove"] = sum(len(path.read_bytes().splitlines()) for path in (bench.work / "theirs").iterdir())
    table(
        (f"{len(htmls):,} pages", "kept", "seconds", "pages/s", "largest process"),
        *(
            (name, kept[name], f"{whole(each):.1f}", f"{len(htmls) / whole(each):.1f}", mib(each[0].largest))
            for name, each in runs.items()
        ),
    )
    table(
        ("times datatrove's rate", "measured"),
        ("with resiliparse", verdict(whole(runs["datatrove"]) / whole(runs["resiliparse"]), 10)),
        ("with trafilatura on both sides", f"{whole(runs['datatrove']) / whole(runs['trafilatura']):.2f}"),
    )
