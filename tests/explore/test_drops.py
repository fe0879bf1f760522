"""What is stored of dropped documents, and what the commands make of it."""

import gzip
import json
import re
import shutil
from collections import Counter
from unittest.mock import patch

import pyarrow as pa
import pytest

from shardmill.curate.rule_meanings import rule_meaning
from shardmill.errors import DatasetError, UsageError
from shardmill.options.thresholds import THRESHOLDS
from shardmill.sources.formats import jsonl
from shardmill.storage import Location
from shardmill.tasks.gc import collect_garbage
from shardmill.tasks.verify import verify
from tests.support.building import ROOT, build, column, write
from tests.support.building import jsonl as as_jsonl
from tests.support.crawls import html, response
from tests.support.files import parquet
from tests.support.looking import asked, examples, shown
from tests.support.prose import ENGLISH, GERMAN, page, sentence

REPEATED = "Sign up for our weekly letter and never miss a thing."


def record(name, text, host="a.example"):
    return {"id": name, "url": f"https://www.{host}/{name}", "text": text}


@pytest.fixture(scope="module")
def web(tmp_path_factory, gpt2):
    """A tokenized dataset that keeps neither `url` nor `id`. Every page of b.jsonl is too short."""
    folder = tmp_path_factory.mktemp("web")
    good = [record(f"good{n}", page(n)) for n in range(6)]
    bad = [
        record("repeats", f"{page(10, 30)}\n{REPEATED}\n{REPEATED}"),
        record("tested", f"{page(11)}\nAs they say: {ENGLISH}"),
        record("near", page(0).replace(sentence("0 7"), sentence("0 7").replace("the", "one"))),
        record("copy", page(1)),
        record("blocked", page(12), "ads.spam.example"),
    ]
    write(folder / "in/a.jsonl", as_jsonl(good + bad) + b"{broken\n" + as_jsonl([""]))
    write(folder / "in/b.jsonl", [record(f"short{n}", sentence(n), "b.example") for n in range(4)])
    write(folder / "evals.jsonl", [{"question": GERMAN}, {"question": f"Finish this. {ENGLISH.upper()}"}])
    options = {
        "block_urls": str(write(folder / "hosts.txt", "spam.example")),
        "decontaminate": str(folder / "evals.jsonl"),
        "thresholds": {"gopher_short_doc": 20},
    }
    built = build(folder / "in", folder / "out", gpt2, filter="gopher,fineweb", dedup="near", max_rejected=1, **options)
    write(folder / "report.md", built.report)
    shutil.rmtree(folder / "in")  # A colleague has only the dataset.
    (folder / "evals.jsonl").unlink()
    return folder / "out"


def test_each_example_has_its_evidence(web):
    found = {example["id"]: example for example in examples(web)}
    assert found["short0"]["evidence"] == {"summary": "12, under the threshold of 20", "value": 12, "threshold": 20}
    assert found["short0"]["url"] == "https://www.b.example/short0"
    repeats = found["repeats"]["evidence"]
    assert repeats["value"] == len(REPEATED) / len(page(10, 30).replace("\n", "") + 2 * REPEATED)
    assert (repeats["threshold"], repeats["passage"]) == (0.01, f"2 times: {REPEATED}")
    assert found["tested"]["test_item"] == f"Finish this. {ENGLISH.upper()}"
    assert found["tested"]["evidence"]["passage"] == ENGLISH
    (difference,) = found["near"]["repeats"]["differences"]
    assert (difference["in_duplicate"], difference["in_original"]) == ("one", "the")
    assert (found["copy"]["repeats"]["position"], found["copy"]["repeats"]["content"]) == ("line 2", page(1))
    assert found["blocked"]["evidence"]["value"] == "spam.example"


def test_the_report_says_what_each_rule_means_within_its_width(web):
    report = (web.parent / "report.md").read_text()
    for text in ("It has fewer than 20 words.", "Repeated lines make up over 1% of its length.", "test item: Finish"):
        assert text in report and text in shown("inspect", web, "--dropped")
    assert f"shardmill inspect {web}@1 --dropped" in report
    assert re.search(r"b\.jsonl +4 +0 +0%\n  most often dropped as gopher_short_doc 4", report)
    assert max(len(line) for line in report.splitlines() if "shardmill" not in line and "|" not in line) <= 63


def test_every_rule_has_a_meaning():
    settings = {"short_line_length", "min_words_per_line", "max_word_length", "no_terminal_punct"}
    for limits in THRESHOLDS.values():
        assert all(rule_meaning(rule, limits).endswith(".") for rule in limits.keys() - settings)


@pytest.mark.parametrize(
    ("rule", "text", "evidence"),
    [
        ("too_few_sentences", page(0, 3), {"summary": "3, under the threshold of 5", "value": 3, "threshold": 5}),
        (
            "curly_bracket",
            f"{page(0)}\nThen write if (a) {{ b }} there.",
            {"passage": "Then write if (a) { b } there."},
        ),
    ],
)
def test_the_evidence_of_c4(tmp_path, rule, text, evidence):
    build(write(tmp_path / "a.jsonl", [page(1), text]), tmp_path / "out", filter="c4", dedup="exact")
    assert [(one["reason"], one["evidence"]) for one in examples(tmp_path / "out")] == [(rule, evidence)]


@pytest.mark.parametrize(("by", "wiped_out"), [("source", "b.jsonl"), ("file", "b.jsonl"), ("host", "b.example")])
def test_the_funnel_by_source_shows_what_was_wiped_out(web, by, wiped_out):
    groups = {group["name"].rpartition("/")[2]: group for group in asked("inspect", web, "--by", by)}
    assert groups[wiped_out]["dropped"] == [{"stage": "gopher", "reason": "gopher_short_doc", "documents": 4}]
    assert groups[wiped_out]["kept"] == 0
    assert [sum(group[name] for group in groups.values()) for name in ("kept", "documents")] == [6, 15]


def test_sources_are_those_that_the_job_names(tmp_path):
    for name, values in (("books/x/1", [1, 1]), ("books/y/2", [0]), ("news-1", [0, 0]), ("news-2", [1])):
        write(tmp_path / f"{name}.jsonl", [{"text": "a", "good": value} for value in values])
    build([tmp_path / "books", tmp_path / "news-*"], tmp_path / "out", where="good == 1")
    groups = asked("inspect", tmp_path / "out", "--by", "source")
    assert [(one["name"], one["documents"], one["kept"]) for one in groups] == [
        (f"{tmp_path}/books", 3, 2),
        (f"{tmp_path}/news-*", 3, 1),
    ]
    with pytest.raises(UsageError, match="no counts by host"):
        shown("inspect", tmp_path / "out", "--by", "host")


def test_a_shard_with_many_hosts_counts_the_commonest_and_says_so(tmp_path):
    records = [record(n, f"{n}", f"{n if n % 2 else 'common'}.example") for n in range(40)]
    with patch("shardmill.tasks.build.host_counter.HOSTS_OF_A_SHARD", 5):
        build(write(tmp_path / "a.jsonl", records), tmp_path / "out", dedup="exact")
    groups = asked("inspect", tmp_path / "out", "--by", "host")
    assert (len(groups), groups[0]["name"], groups[0]["kept"]) == (5, "common.example", 20)
    assert "commonest hosts" in shown("inspect", tmp_path / "out", "--by", "host")


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        (["--url", "https://www.a.example/good2"], {"outcome": "kept", "rows": [{"split": "train", "row": 2}]}),
        (
            ["--url", " www.b.example/short1/"],
            {"outcome": "dropped", "reason": "gopher_short_doc", "position": "line 2"},
        ),
        (["--id", "copy"], {"outcome": "dropped", "reason": "exact", "content": page(1)[:600]}),
        (["--line", "a.jsonl:8"], {"outcome": "dropped", "reason": "evals.jsonl", "id": "tested"}),
        (["--line", "in/a.jsonl:1"], {"outcome": "kept", "rows": [{"split": "train", "row": 0}]}),
        (["--line", "a.jsonl:12"], {"outcome": "rejected"}),
    ],
)
def test_a_user_can_ask_what_became_of_a_record(web, question, expected):
    (finding,) = asked("fate", web, *question)
    assert {name: finding[name] for name in expected} == expected
    assert expected["outcome"] in shown("fate", web, *question)


def test_a_record_that_is_not_found_gets_no_wrong_answer(web):
    assert asked("fate", web, "--id", "good") == asked("fate", web, "--line", "n/a.jsonl:1") == []
    assert "skipped blank records" in shown("fate", web, "--line", "a.jsonl:13")
    with pytest.raises(UsageError, match="FILE:NUMBER"):
        shown("fate", web, "--line", "a.jsonl")


def test_an_uncurated_dataset_answers_from_a_kept_column_or_says_why_not(tmp_path, numbers):
    source = write(tmp_path / "a.jsonl", [record(n, "1") for n in range(5)])
    build(source, tmp_path / "out", numbers, keep="id")
    assert [one["position"] for one in asked("fate", tmp_path / "out", "--id", "3")] == ["line 4"]
    assert 'the column "url"' in shown("fate", tmp_path / "out", "--url", "https://www.a.example/3")


@pytest.mark.parametrize("shard_size", ["1GiB", "20KiB"])
def test_the_sample_is_even_and_every_drop_has_its_line(tmp_path, place, shard_size):
    """The second reason lies only at the end."""
    records = [{"text": "a", "n": n, "common": n % 2, "late": n >= 5600} for n in range(6000)]
    conditions = ["common == 0", "late == false"]
    build(write(tmp_path / "a.jsonl", records), place, where=conditions, shard_size=shard_size)
    sample = examples(place)
    sizes = Counter(one["reason"] for one in sample)
    assert sizes["not common == 0"] == 100 and 50 <= sizes["not late == false"] <= 100
    assert all(one["position"] == f"line {one['columns']['n'] + 1}" for one in sample)
    numbers = [one["columns"]["n"] for one in examples(place, "--reason", "not common == 0")]
    assert len(set(numbers)) == 100
    assert all(15 <= count <= 35 for count in Counter(n // 1500 for n in numbers).values())
    lines = [int(one["position"].split()[1]) for one in examples(place, "--all")]
    assert lines == [n + 1 for n in range(6000) if n % 2 or n >= 5600]
    assert [one["outcome"] for n in (4001, 4002) for one in asked("fate", place, "--line", f"a.jsonl:{n}")] == [
        "kept",
        "dropped",
    ]


def test_keep_dropped_stores_each_in_full_also_from_a_second_pass(tmp_path):
    long = page(0, 300)
    texts = [page(1), *(f"{long}\nCall {{ ada{n}@mill.org }} today." for n in range(3)), page(1)]
    source = write(tmp_path / "a.warc.gz", b"".join(response(html(text)) for text in texts))
    with patch("shardmill.tasks.build.example_sample.EXAMPLES", 1):
        build(source, tmp_path / "out", filter="c4", dedup="exact", mask_pii=True, keep_dropped=True)
    stored = examples(tmp_path / "out", "--all")
    assert [one["content"].split() for one in stored] == [
        *[f"{long} Call {{ email@example.com }} today.".split()] * 3,
        page(1).split(),
    ]
    assert {one["columns"]["status"] for one in stored} == {200}
    for path in (tmp_path / "out").glob("curation/*.jsonl.gz"):
        assert b"mill.org" not in gzip.decompress(path.read_bytes())


def test_keep_dropped_stores_whole_conversations(tmp_path):
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
    source = write(tmp_path / "a.jsonl", [{"messages": messages, "image": n} for n in range(2)])
    build(source, tmp_path / "out", messages_column="messages", dedup="exact", keep_dropped=True)
    assert [one["columns"] for one in examples(tmp_path / "out", "--all")] == [{"messages": messages, "image": 1}]


def test_odd_urls_and_ids_cost_no_record(tmp_path, numbers):
    odd = [{"id": 7}, {"id": {"a": [1]}, "url": None}, {"url": 1.5}, {"url": "http://"}, {"URL": "https://x.example"}]
    lines = as_jsonl([{"text": f"{n + 1}", **values} for n, values in enumerate(odd)])
    write(tmp_path / "in/a.jsonl", lines + b'{"text": "6", "url": "caf\xe9"}\n')
    write(tmp_path / "in/b.csv", "text,id,id\n7,a,b\n")
    write(tmp_path / "in/c.parquet", parquet(pa.table({"text": ["8"], "id": [b"\xff"], "url": [[1]]})))
    build(tmp_path / "in", tmp_path / "out", numbers, dedup="exact", max_rejected=0)
    assert column(tmp_path / "out") == [[n, 0] for n in range(1, 9)]
    assert [one["position"] for one in asked("fate", tmp_path / "out", "--id", "7")] == ["line 1"]
    assert [one["position"] for one in asked("fate", tmp_path / "out", "--url", "x.example")] == ["line 5"]


@pytest.mark.parametrize("extra", [{}, {"id": 1}, {"id": "a", "url": None}])
def test_urls_and_ids_keep_json_on_its_fast_path(tmp_path, numbers, extra):
    source = write(tmp_path / "a.jsonl", [{"text": "1", **extra}])
    with patch.object(
        jsonl._LineParser, "parse_block", autospec=True, side_effect=jsonl._LineParser.parse_block
    ) as slow:
        build(source, tmp_path / "out", numbers, dedup="exact")
    assert all(call.args[0]._request.sampling for call in slow.call_args_list)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".fates.parquet", ".hosts.json.gz", ".all.jsonl.gz", "[0-9a-f].jsonl.gz", "items"])
def test_verify_repair_and_gc_cover_each_file(tmp_path, suffix):
    output, evals = tmp_path / "out", str(write(tmp_path / "evals.jsonl", [ENGLISH, GERMAN]))
    for text in (GERMAN, ENGLISH):
        source = write(tmp_path / "a.jsonl", [record("a", page(0)), record("b", text)])
        built = build(source, output, decontaminate=evals, keep_dropped=True)
    pattern = "curation/*[0-9a-f].json.gz" if suffix == "items" else f"curation/*{suffix}"
    assert len(list(output.glob(pattern))) == 2
    collect_garbage(Location(output), 1, delete=True)
    (path,) = output.glob(pattern)
    before = examples(output), examples(output, "--all"), asked("inspect", output, "--by", "host")

    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(DatasetError, match=f"{path.name} has the wrong checksum"):
        verify(Location(output))
    assert (
        build(source, output, decontaminate=evals, keep_dropped=True, repair=True).manifest.funnel
        == built.manifest.funnel
    )
    verify(Location(output))
    assert (examples(output), examples(output, "--all"), asked("inspect", output, "--by", "host")) == before


def test_a_released_dataset_shows_what_it_has():
    url = ROOT / "tests/format/format_2/curated"
    assert "An earlier document has the same text." in shown("inspect", url, "--dropped")
    assert "Not listed: 3 drops" in shown("inspect", url, "--dropped", "--all")
    assert sum(group["documents"] for group in asked("inspect", url, "--by", "source")) == 7
    file = asked("trace", url, "--row", 0)[0]["documents"][0]["files"][0]
    assert [one["outcome"] for n in (1, 3) for one in asked("fate", url, "--line", f"{file}:{n}")] == [
        "kept",
        "dropped",
    ]
    assert json.dumps(asked("inspect", url)[0]["lineage"]["job"]["curate"]) == '{"dedup": "near"}'


def test_a_reject_in_a_later_range_has_its_line(tmp_path, numbers):
    lines = as_jsonl(["1 2"] * 500) + b"{broken\n" + as_jsonl([{"text": [1]}, "3"])
    build(write(tmp_path / "a.jsonl", lines), tmp_path / "out", numbers, shard_size=2000, max_rejected=1)
    assert sorted(one["position"] for one in asked("inspect", tmp_path / "out", "--rejects")) == [
        "line 501",
        "line 502",
    ]
    assert [one["outcome"] for one in asked("fate", tmp_path / "out", "--line", "a.jsonl:502")] == ["rejected"]


def test_passages_count_as_their_document(tmp_path, numbers):
    source = write(tmp_path / "a.jsonl", [{"text": "1 2 3 4 5 6 7 8 9", "id": n} for n in range(3)])
    build(source, tmp_path / "out", numbers, max_length=4, stride=1, keep="id")
    assert [one["documents"] for one in asked("inspect", tmp_path / "out", "--by", "file")] == [3]
    (finding,) = asked("fate", tmp_path / "out", "--id", 1)
    assert [one["row"] for one in finding["rows"]] == [
        n for n, id in enumerate(column(tmp_path / "out", "id")) if id == 1
    ]
