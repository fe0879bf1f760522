"""A curated build on a real Prefect server and Dask cluster."""

import json
import signal
import sys

import fasttext
import pytest

from shardmill.storage import Location
from tests.support.building import ROOT, build, cli, column, rows, write
from tests.support.crawls import html, response
from tests.support.prose import ENGLISH, GERMAN, edited, page
from tests.support.servers import running, wait_for

PROSE = f"""{ENGLISH}
Further up the river stood a mill that had ground rye for three villages since before anyone could remember.
Its wheel turned slowly in summer, when little water came down from the hills, and much faster after autumn rain.
Children were sent there with sacks of grain. They usually came home late, white with flour and full of stories."""


@pytest.mark.slow
def test_it_resumes_after_a_kill_and_equals_one_in_a_single_shard(prefect_api, s3, tmp_path, gpt2):
    texts = [edited(page(n % 150), "ab"[n // 300]) if n % 7 else "Too short." for n in range(600)]
    source, evals = write(tmp_path / "in.jsonl", texts), write(tmp_path / "evals.txt", page(1))
    whole = build(source, tmp_path / "whole", gpt2, dedup="near", filter="gopher,c4", decontaminate=evals)
    flags = ["--dedup", "near", "--filter", "gopher,c4", "--decontaminate", evals, "--shard-size", "40kB", "--json"]
    arguments = ["build", source, "-o", f"{s3}/out", "--tokenizer", gpt2, "--workers", 2, *flags]
    env = {"PREFECT_API_URL": prefect_api}
    with running([sys.executable, "-P", "-m", "shardmill", *arguments], env=env) as process:
        wait_for(lambda: Location(f"{s3}/out/receipts").walk(), 120)
        process.send_signal(signal.SIGKILL)
    done = cli(*arguments, env=env)
    result = json.loads(done.stdout)
    assert column(f"{s3}/out") == column(tmp_path / "whole") and len(column(tmp_path / "whole")) == 149
    assert result["dropped"] == 451 and f"; {result['shards_built']} scanned" not in done.stderr
    assert whole.summary.split("\n\n")[1].partition("\nSee what")[0] in done.stderr
    assert done.stderr.count("Dask dashboard") == 1


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["fineweb", "dclm"])
def test_a_shipped_recipe_takes_a_crawl_to_clean_text(prefect_api, s3, tmp_path, recipe):
    good = f"{PROSE}\nLetters for the miller go to ada@mill.org, and they are answered within a week or so"
    pages = {"good.example/1": good, "good.example/2": edited(good), "www.bad.example": page(1), "de.example": GERMAN}
    crawl = write(
        tmp_path / "a.warc.gz", b"".join(response(html(text), f"https://{url}") for url, text in pages.items())
    )
    flags = ["--block-urls", write(tmp_path / "domains", "bad.example"), "--output", f"{s3}/out", "--workers", 1]
    if recipe == "dclm":
        examples = write(tmp_path / "train.txt", f"__label__hq {ENGLISH}\n__label__cc {GERMAN}\n")
        fasttext.train_supervised(str(examples), dim=4, thread=1, verbose=0).save_model(str(tmp_path / "model.bin"))
        flags += ["--score", f"quality={tmp_path}/model.bin:hq"]
    env = {"PREFECT_API_URL": prefect_api, "XDG_CACHE_HOME": str(tmp_path / "cache")}
    done = cli("build", "--config", ROOT / f"deployments/jobs/{recipe}.yaml", crawl, *flags, env=env)

    (row,) = rows(f"{s3}/out")
    assert row["url"] == "https://good.example/1" and "Imprint" not in row["text"]
    assert row["text"].endswith("a week or so") and ("ada@" in row["text"]) == (recipe == "dclm")
    assert all(f"\n  {reason} " in done.stdout for reason in ("blocked_host", "de", "near"))
