"""--score with fastText and with a function, and the options that use a score."""

import json
import shutil
from unittest.mock import patch

import fasttext
import numpy as np
import pytest

from shardmill.common.cache import worker_cache
from shardmill.errors import ShardmillError, UsageError
from shardmill.format import scores as stored_scores
from shardmill.options.job_file import load_job_file, refuse_relative_paths
from shardmill.storage import Location
from shardmill.tasks.gc import collect_garbage
from shardmill.tasks.verify import verify
from tests.support.building import build, cli, column, counting, rows, write
from tests.support.crawls import funnel_of
from tests.support.prose import WORDS, page, sentence

TEXTS = [page(n, 2) for n in range(40)] + ["", "  "]
COUNTING_WORDS = """
def words(texts):
    with open(__file__ + ".log", "a") as log:
        log.writelines(f"{text}\\n" for text in texts)
    return [len(text.split()) for text in texts]
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    lines = [f"__label__{'hq' if word < 'm' else 'cc'} {word} {sentence(word)}\n" for word in WORDS]
    options = {"input": str(write(folder / "train.txt", "".join(lines))), "dim": 8, "thread": 1, "verbose": 0}
    model = fasttext.train_supervised(**options, wordNgrams=2, bucket=5000, lr=1)
    model.save_model(str(folder / "model.bin"))
    model.quantize(qnorm=True, cutoff=1000)
    model.save_model(str(folder / "model.ftz"))
    return folder


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in.jsonl", TEXTS)


def own_scores(path, texts):
    model = fasttext.load_model(str(path))
    return [dict(zip(*model.predict(text.replace("\n", " "), k=2), strict=True))["__label__hq"] for text in texts]


@pytest.mark.parametrize(("name", "label"), [("model.bin", "hq"), ("model.ftz", "__label__hq")])
def test_scores_are_fasttexts_own(tmp_path, source, models, name, label):
    built = build(source, tmp_path / "out", score=f"quality={models / name}:{label}", shard_size=2000)
    expected = own_scores(models / name, TEXTS)
    assert column(tmp_path / "out", "quality") == expected and len(set(expected)) > 30
    summary = built.manifest.scores["quality"]
    points = [int(point) for point in summary.percentiles]
    assert list(summary.percentiles.values()) == np.percentile(expected, points, method="inverted_cdf").tolist()
    assert summary.documents == len(TEXTS) and "50%" in built.summary


@pytest.mark.s3
def test_a_model_is_pinned_fetched_once_and_loaded_once(tmp_path, s3, source, models, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    s3 = Location(s3)
    model, out = shutil.copy(models / "model.bin", tmp_path), s3 / "out"
    reads, read_range = [], Location.read_range

    def run(**options):
        worker_cache.keep_only([])
        reads.clear()
        with (
            patch.object(fasttext, "load_model", wraps=fasttext.load_model) as load,
            patch.object(Location, "read_range", lambda at, *span: reads.append(at.url) or read_range(at, *span)),
            patch("shardmill.tasks.build.publish._LARGE_ASSET", 0),
        ):
            built = build(source, out, **{"score": f"q={model}:hq", "shard_size": 2000} | options)
        return built.built > 1, load.call_count, sum("/assets/" in url for url in reads)

    assert run() == (True, 1, 1)
    assert run() == (False, 0, 0)
    assert run(score=f"q={write(s3 / 'moved.bin', (models / 'model.bin').read_bytes())}:hq") == (False, 0, 0)
    assert run(where="q>0") == (True, 1, 0)
    shutil.copy(models / "model.ftz", model)
    assert run() == (True, 1, 1)
    collect_garbage(out, 1, delete=True)
    assert len((out / "assets").walk()) == 1 and verify(out)


def test_each_survivor_is_scored_once_and_another_cut_scores_nothing(tmp_path, numbers):
    texts = counting([1, 2, 3, 4, 5, 6])
    source, log = write(tmp_path / "in.jsonl", texts * 3), tmp_path / "f.py.log"
    options = {"score": f"n={write(tmp_path / 'f.py', COUNTING_WORDS)}:words", "dedup": "exact", "shard_size": 200}
    built = build(source, tmp_path / "out", numbers, where="n>=2", **options)
    assert list(funnel_of(built).items())[1:] == [("score n", (6, 6, {})), ("where n", (6, 5, {"not n >= 2": 1}))]
    assert built.manifest.scores["n"].percentiles["0"] == 1
    assert not build(source, tmp_path / "out", numbers, where="n>=2", **options).is_new

    build(tmp_path / "out", tmp_path / "cut", no_tokenize=False, where="n>4")
    assert rows(tmp_path / "cut") == rows(tmp_path / "out")[3:]
    assert column(tmp_path / "cut", "n") == [5, 6]
    assert sorted(log.read_text().splitlines()) == sorted(texts)


def test_a_score_may_choose_the_split_or_the_documents_to_pack(tmp_path, numbers):
    source = write(tmp_path / "in.jsonl", counting([1, 2, 3, 4]))
    score = f"n={write(tmp_path / 'f.py', COUNTING_WORDS)}:words"
    build(source, tmp_path / "split", numbers, score=score, split_by="n:3")
    assert column(tmp_path / "split", "n", split="train_from_3") == [3, 4]
    build(source, tmp_path / "packed", numbers, score=score, where="n<3", pack=8)
    assert rows(tmp_path / "packed") == [{"input_ids": [1, 0, 2, 3, 0], "doc_lengths": [2, 3]}]
    with pytest.raises(UsageError, match="Use the score in a --where"):
        build(source, tmp_path / "out", numbers, score=score, pack=8)


def test_a_job_files_models_are_found_from_its_folder_and_previewed(tmp_path, source, models):
    shutil.copy(models / "model.bin", tmp_path)
    write(tmp_path / "f.py", COUNTING_WORDS)
    lines = "sources: in.jsonl\ncurate:\n  score: {q: 'model.bin:hq', n: 'f.py:words'}\n  where: n > 0\n"
    done = cli("preview", "--config", write(tmp_path / "job.yaml", lines), "--no-tokenize", "--json", "--rows", 1)
    assert json.loads(done.stdout) == {"q": own_scores(models / "model.bin", TEXTS[:1])[0], "n": 24, "text": TEXTS[0]}
    assert ["n", "42", "0", "24"] in [line.split()[:4] for line in done.stderr.splitlines()]

    on_hub = write(tmp_path / "hub.yaml", "curate: {score: ['q=some/model:hq']}")
    assert load_job_file(on_hub).parameters["curate"]["score"] == ["q=some/model:hq"]
    with pytest.raises(UsageError, match="relative path"):
        refuse_relative_paths({"curate": {"score": ["q=model.bin:hq"]}})


@pytest.mark.parametrize(
    ("score", "message"),
    [
        ("{models}/model.bin", "is not NAME=MODEL"),
        ("q={models}/model.bin", "It has cc, hq"),
        ("q={models}/model.bin:good", "It has cc, hq"),
        ("q={models}/absent.bin:hq", "no such file"),
        ("q={models}/train.txt:hq", "no fastText model"),
        ("q={models}:hq", "several models"),
        ("q=f.py", "names no function"),
        ("text={models}/model.bin:hq", 'a column "text" already'),
    ],
)
def test_mistakes_are_named(tmp_path, source, models, score, message):
    with pytest.raises(UsageError, match=message):
        build(source, tmp_path / "out", score=score.format(models=models))


@pytest.mark.parametrize("name", ["model.bin", "model.ftz"])
def test_a_model_that_is_cut_off_or_too_large_is_refused(tmp_path, source, models, name):
    whole = (models / name).read_bytes()
    for size in (6, 100, 5000, len(whole) // 2, len(whole) - 1):
        with pytest.raises(UsageError, match="cut off"):
            build(source, tmp_path / "out", score=f"q={write(tmp_path / name, whole[:size])}:hq")
    with pytest.raises(UsageError, match=r"a worker needs 3\d\d.* Pass --worker-memory 0.5GiB"):
        build(source, tmp_path / "out", score=f"q={models / name}:hq", worker_memory="360MiB")


@pytest.mark.parametrize(
    ("result", "message"),
    [("[1]", "a number for each"), ("texts", "a number for each"), ("1 / 0", r"(?s)line 1 on.*ZeroDivisionError")],
)
def test_a_function_that_gives_no_scores_fails_the_build(tmp_path, source, result, message):
    with pytest.raises(ShardmillError, match=message):
        build(source, tmp_path / "out", score=f"q={write(tmp_path / 'f.py', f'f = lambda texts: {result}')}:f")


def test_percentiles_of_many_uneven_shards_are_near_the_true_ones(monkeypatch):
    monkeypatch.setattr(stored_scores, "_MOST_POINTS_HELD", 5000)
    monkeypatch.setattr(stored_scores, "_POINTS_WHEN_CONDENSED", 2000)
    rng = np.random.default_rng(0)
    shards = [rng.lognormal(rng.normal(), size=rng.integers(1, 5000)) for _ in range(100)]
    summary = stored_scores.summarize_scores("model", (stored_scores.sample_scores([one]) for one in shards))
    everything = np.concatenate(shards)
    for point, value in summary.percentiles.items():
        assert 100 * (everything <= value).mean() == pytest.approx(int(point), abs=0.25)
