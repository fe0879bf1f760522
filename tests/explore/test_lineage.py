"""URL@VERSION, lineage, job files, and following a row upstream."""

import re
import shutil

import pytest
import yaml

import shardmill
from shardmill.errors import UsageError
from shardmill.format.versions import split_version
from shardmill.options import make_job
from shardmill.options.job_file import load_job_file
from shardmill.storage import Location
from shardmill.tasks.gc import collect_garbage
from shardmill.tasks.plan.planner import make_plan
from shardmill.tasks.verify import verify
from tests.support.building import ROOT, build, column, counting, rows, write
from tests.support.exporting import export
from tests.support.looking import asked, shown
from tests.support.prose import ENGLISH, GERMAN

TEXTS = counting([3, 1, 20, 2, 5, 4] * 5)


def test_a_version_can_be_named_wherever_a_dataset_is(place, tmp_path, numbers):
    for texts in (["1"], ["1", "2"]):
        build(write(tmp_path / "a.jsonl", texts), place, numbers)
    first = f"{place}@1"
    assert [len(shardmill.Dataset(url)) for url in (first, f"{place}/@1/", place.url)] == [1, 1, 2]
    assert [batch["input_ids"].tolist() for batch in shardmill.Stream(first, 1)] == [[[1, 0]]]
    assert asked("inspect", first)[0]["version"] == verify(Location(first)).version == 1
    assert export(first, tmp_path / "bin", "bin").tokens == 2
    build(first, tmp_path / "copy", no_tokenize=False)
    assert column(tmp_path / "copy") == [[1, 0]]
    for call, message in [
        (lambda: shardmill.Dataset(first, version=2), "names version 1, and version 2"),
        (lambda: shardmill.Dataset(f"{place}@3"), "has no version 3. Its versions: 1, 2"),
        (lambda: build(f"{place}@3", tmp_path / "other"), "has no version 3"),
        (lambda: build(tmp_path / "a.jsonl", first, numbers), "give --output the dataset alone"),
        (lambda: collect_garbage(Location(first)), "Name the dataset alone"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()


def test_a_folder_of_that_very_name_comes_first(tmp_path):
    build(write(tmp_path / "in@1/a.jsonl", ["literal"]), tmp_path / "run@1")
    build(write(tmp_path / "b.jsonl", ["other"]), tmp_path / "run")
    build(tmp_path / "run@1", tmp_path / "copy")
    assert column(tmp_path / "run@1", "text") == column(tmp_path / "copy", "text") == ["literal"]
    assert shardmill.Dataset(tmp_path / "run@1@1")[0] == {"text": "literal"}


@pytest.mark.parametrize(
    ("url", "version"),
    [("hf://datasets/a/b@123", None), ("hf://datasets/a/b@main@2", 2), ("hf://datasets/a/b/sets/web@2", 2)],
)
def test_after_a_repository_it_names_a_revision(url, version):
    assert split_version(Location(url))[1] == version


def test_a_version_can_be_a_test_set(tmp_path):
    for text in (ENGLISH, GERMAN):
        build(write(tmp_path / "evals.jsonl", [text]), tmp_path / "evals")
    build(write(tmp_path / "a.jsonl", [ENGLISH, GERMAN]), tmp_path / "out", decontaminate=f"{tmp_path}/evals@1")
    assert column(tmp_path / "out", "text") == [GERMAN]


@pytest.fixture
def chain(tmp_path, numbers):
    """raw.jsonl → clean → tokens, which is packed → repacked"""
    records = [{"text": text, "id": n} for n, text in enumerate([TEXTS[0], *TEXTS])]
    build(write(tmp_path / "raw.jsonl", records), tmp_path / "clean", dedup="exact", shard_size=400)
    build(tmp_path / "clean", tmp_path / "tokens", numbers, pack=16, validation_fraction=0.3)
    build(tmp_path / "tokens", tmp_path / "repacked", no_tokenize=False, pack=12)
    return tmp_path


def test_a_row_is_followed_to_its_raw_line(chain):
    line_of = {int(word): n + 2 if n else 1 for n, text in enumerate(TEXTS) for word in text.split()}
    for split in ("train", "validation"):
        for row in range(len(rows(chain / "repacked", split))):
            (traced,) = asked("trace", chain / "repacked", "--row", row, "--split", split)
            for document in traced["documents"]:
                if first_id := document["values"]["input_ids"][0]:
                    assert (document["files"], document["place"]) == (
                        [f"{chain}/raw.jsonl"],
                        f"line {line_of[first_id]}",
                    )
                    assert [step["dataset"] for step in document["through"]] == [f"{chain}/tokens", f"{chain}/clean"]


def test_a_record_is_followed_down_to_its_rows(chain):
    findings = asked("fate", chain / "repacked", "--id", "5")
    assert [one["dataset"] for one in findings] == [f"{chain}/{name}" for name in ("clean", "tokens", "repacked")]
    (address,) = findings[-1]["rows"]
    assert int(TEXTS[4].split()[0]) in rows(chain / "repacked", address["split"])[address["row"]]["input_ids"]
    (finding,) = asked("fate", chain / "repacked", "--line", "raw.jsonl:2")
    assert (finding["dataset"], finding["reason"]) == (f"{chain}/clean", "exact")


def test_inspect_says_whether_an_upstream_dataset_has_moved_on_or_is_gone(chain):
    def upstream():
        return [
            (one["version"], one["has_moved_on"])
            for one in asked("inspect", chain / "repacked")[0]["lineage"]["upstream"]
        ]

    assert upstream() == [(1, False), (1, False)]
    build(write(chain / "raw.jsonl", [{"text": text, "id": 0} for text in TEXTS]), chain / "clean")
    assert upstream() == [(1, False), (1, True)]
    assert f"{chain}/clean@1, which has moved on to version 2" in shown("inspect", chain / "repacked")
    assert "raw.jsonl" in shown("trace", chain / "repacked", "--row", 0)

    shutil.rmtree(chain / "clean")
    described = shown("inspect", chain / "repacked")
    assert "can't be reached" in described and "dedup: exact" in described and "exact   " in described
    assert "can't be followed further" in shown("trace", chain / "repacked", "--row", 0)


def built_from_printed_job(dataset, folder):
    parameters = load_job_file(write(folder / "elsewhere/job.yaml", shown("inspect", dataset, "--job"))).parameters
    return build(plan=make_plan(make_job(parameters | {"output": str(folder / "again")})))


def test_the_printed_job_builds_the_same_from_any_folder(tmp_path, monkeypatch, numbers):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "in/a.jsonl", [{"body": text, "n": n} for n, text in enumerate(TEXTS)])
    write(tmp_path / "in/skip.jsonl", [{"body": "9"}])
    write(tmp_path / "held.jsonl", [{"body": "7 7", "n": 1}])
    write(tmp_path / "code.py", "def same(batch): return batch\ndef size(texts): return list(map(len, texts))")
    options = {
        "transform": "code.py:same",
        "score": "size=code.py:size",
        "where": "size < 40",
        "exclude": "in/skip.jsonl",
    }
    built = build(
        "in", "out", numbers, text_column="body", keep="n", splits={"test": "held.jsonl"}, workers=3, **options
    )
    described = shown("inspect", "out")
    for text in ("where: size < 40", "transform: same (", "score size: ", f"{tmp_path}/held.jsonl, for test"):
        assert text in described
    assert "workers" not in described

    monkeypatch.chdir("/")
    assert built_from_printed_job(tmp_path / "out", tmp_path).manifest.splits == built.manifest.splits


def test_the_printed_job_stays_at_the_version_that_was_read(chain):
    build(write(chain / "raw.jsonl", TEXTS[::-1]), chain / "clean", replace=True)
    built_from_printed_job(chain / "tokens", chain)
    assert rows(chain / "again") == rows(chain / "tokens")


@pytest.mark.parametrize(
    "manifests", sorted(ROOT.glob("tests/format/*/*/manifests")), ids=lambda path: path.parent.name
)
def test_released_datasets_open_in_every_command(manifests, tmp_path):
    url = f"{manifests.parent}@1"
    assert "How it was made" in shown("inspect", url)
    job = shown("inspect", url, "--job")
    assert make_job(yaml.safe_load(re.sub(r"(?m)^warning: .*", "", job))).sources
    assert asked("inspect", url, "--by", "file") and asked("trace", url, "--row", 0)
    assert asked("search", url, "1")[0]["row"] == 0
    assert asked("diff", url, url)[0]["added"] == 0
    assert asked("fate", url, "--id", "none") == []
    exported = export(url, tmp_path, "parquet")
    assert exported.parts_written and bool(exported.tokens) == (manifests.parent.name != "clean")  # That one is text.


@pytest.mark.parametrize(
    ("body", "kept"),
    [
        ("{k: [v for v, n in zip(batch[k], batch['n']) if n] for k in batch}", "bc"),
        ("{k: values[::-1] for k, values in batch.items()}", "cba"),
        ("{'id': batch['id'][1:], 'text': [text.upper() for text in batch['text'][1:]]}", "bc"),
        ("pyarrow.table(batch).take([2, 1]).to_pydict()", "cb"),
    ],
)
def test_a_transform_that_filters_or_sorts_keeps_each_line(tmp_path, body, kept):
    records = [
        {"id": f"doc {name}", "n": n, "text": "other" if name == "c" else "same"} for n, name in enumerate("abc")
    ]
    code = write(tmp_path / "code.py", f"import pyarrow\ndef edit(batch): return {body}")
    build(write(tmp_path / "a.jsonl", records), tmp_path / "out", transform=f"{code}:edit")
    for line, name in enumerate("abc", start=1):
        (finding,) = asked("fate", tmp_path / "out", "--line", f"a.jsonl:{line}")
        assert finding.get("rows") == ([{"split": "train", "row": kept.index(name)}] if name in kept else None)
        assert asked("fate", tmp_path / "out", "--id", f"doc {name}") == [finding]


def test_a_transform_that_cuts_records_up_claims_no_line(tmp_path):
    code = write(tmp_path / "code.py", "def edit(batch): return {k: values * 2 for k, values in batch.items()}")
    build(write(tmp_path / "a.jsonl", ["one", "two"]), tmp_path / "out", transform=f"{code}:edit")
    assert asked("trace", tmp_path / "out", "--row", 1)[0]["documents"][0]["place"] == "transformed batch from line 1"
    assert asked("fate", tmp_path / "out", "--line", "a.jsonl:1") == []


def test_a_record_that_a_later_build_left_out_does_not_end_as_kept(chain):
    build(chain / "clean", chain / "some", sample=0.5, where="id != 7")
    kept = set(column(chain / "some", "id"))
    for record_id in range(2, 12):
        first, last = asked("fate", chain / "some", "--id", record_id)
        assert (last["outcome"] == "kept") == (record_id in kept)
        assert (last["dataset"], last["position"]) == (f"{chain}/some", first["position"])
        if last["outcome"] == "not found":
            assert "--sample" in last["explanation"]


def test_the_printed_job_warns_of_an_upstream_that_was_made_anew(chain):
    assert "warning" not in shown("inspect", chain / "tokens", "--job")
    shutil.rmtree(chain / "clean")
    build(write(chain / "raw.jsonl", ["1"]), chain / "clean")
    assert "# This job can't build the same rows" in shown("inspect", chain / "tokens", "--job")
    assert "replaced by other data" in shown("inspect", chain / "tokens")
